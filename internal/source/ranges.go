package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// Range is the part of a blob that one Open asks for. Sources that speak HTTP use it to build and check requests.
type Range struct {
	// Size is the blob's pinned size, or content.UnknownSize.
	Size int64
	// Length is negative for all the rest.
	Offset, Length int64
}

// Header is the value of the Range header, or "" if the request needs none.
func (r Range) Header() string {
	switch {
	case r.Length == 0, r.Offset == 0 && (r.Length < 0 || r.Length == r.Size):
		return ""
	case r.Length < 0:
		return fmt.Sprintf("bytes=%d-", r.Offset)
	}
	return fmt.Sprintf("bytes=%d-%d", r.Offset, r.Offset+r.Length-1)
}

// Body checks the status, offset and total size of the response to a request that carried Header, and
// returns the bytes asked for. Comparing versions is up to the caller. It closes the body if it fails:
// with ErrNoRanges, fault.SourceChanged (also for 404), or what StatusFault gives.
func (r Range) Body(resp *http.Response) (io.ReadCloser, error) {
	body, err := r.body(resp)
	if err != nil {
		_ = resp.Body.Close()
	}
	return body, err
}

func (r Range) body(resp *http.Response) (io.ReadCloser, error) {
	start, total := int64(0), resp.ContentLength
	switch resp.StatusCode {
	case http.StatusOK:
		if r.Header() != "" && resp.Header.Get("Content-Range") != "" {
			return nil, ErrNoRanges // Is it a part or the whole? The status and the header disagree.
		}
	case http.StatusPartialContent:
		var ok bool
		start, total, ok = ContentRange(resp.Header)
		if !ok {
			return nil, ErrNoRanges
		}
	default:
		return nil, GoneIsChanged(StatusFault(resp))
	}
	if total >= 0 && r.Size >= 0 && total != r.Size {
		return nil, Changed("it has %d bytes, not %d", total, r.Size)
	}
	if start != r.Offset && r.Length != 0 {
		return nil, ErrNoRanges
	}
	total = max(total, r.Size)
	if total < 0 && r.Length < 0 && resp.StatusCode == http.StatusPartialContent {
		return nil, ErrNoRanges // Nothing would show that the part reaches the end.
	}
	ctx := context.Background()
	if resp.Request != nil {
		ctx = resp.Request.Context()
	}
	if r.Length >= 0 && (total < 0 || r.Offset+r.Length < total) {
		return &exactBody{ctx: ctx, body: resp.Body, left: r.Length, prefix: true}, nil
	}
	if total < 0 {
		return &exactBody{ctx: ctx, body: resp.Body, left: content.UnknownSize}, nil
	}
	return &exactBody{ctx: ctx, body: resp.Body, left: max(total-r.Offset, 0)}, nil
}

var contentRange = regexp.MustCompile(`^(?i:bytes)[ =](\d{1,18})-\d+/(\d{1,18}|\*)$`)

// ContentRange reads a 206 response's first offset, and the size of the whole, which may be content.UnknownSize.
func ContentRange(header http.Header) (start, total int64, ok bool) {
	parts := contentRange.FindStringSubmatch(header.Get("Content-Range"))
	if parts == nil {
		return 0, 0, false
	}
	start, _ = strconv.ParseInt(parts[1], 10, 64)
	total, err := strconv.ParseInt(parts[2], 10, 64)
	if err != nil {
		total = content.UnknownSize
	}
	return start, total, true
}

// exactBody returns io.EOF only after exactly left bytes, or at a clean end if that is negative.
// Fewer bytes or a failed read is fault.SourceUnavailable, and more is fault.SourceChanged.
type exactBody struct {
	// ctx is checked before each read, because net/http notices a cancellation only some time later.
	ctx  context.Context
	body io.ReadCloser
	left int64
	// prefix is true if the body may go on after the bytes wanted.
	prefix bool
	err    error
}

func (b *exactBody) Read(p []byte) (int, error) {
	if b.err == nil {
		b.err = TransportFault(context.Cause(b.ctx))
	}
	if b.err != nil {
		return 0, b.err
	}
	if b.left == 0 {
		b.err = b.end()
		return 0, b.err
	}
	if b.left > 0 {
		p = p[:min(int64(len(p)), b.left)]
	}
	n, err := b.body.Read(p)
	if b.left > 0 {
		b.left -= int64(n)
	}
	switch {
	case b.left > 0 && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)):
		b.err = fault.New(fault.SourceUnavailable,
			"the source stopped sending %d bytes early: check the server, and any proxy before it", b.left)
	case err == io.EOF:
		b.err = io.EOF
	default:
		b.err = TransportFault(err)
	}
	return n, b.err
}

func (b *exactBody) end() error {
	if b.prefix {
		return io.EOF
	}
	switch n, err := io.ReadFull(b.body, make([]byte, 1)); {
	case n > 0:
		return Changed("it has grown")
	case errors.Is(err, io.EOF):
		return io.EOF
	default:
		return TransportFault(err)
	}
}

func (b *exactBody) Close() error { return b.body.Close() }
