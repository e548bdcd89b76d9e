package web

import (
	"bufio"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxSlowMisses bounds the search for the pinned version at a server that builds the file for each request.
const maxSlowMisses = 2

var (
	errOtherValidators = source.Changed(
		"its ETag or Last-Modified differs; if only its servers disagree on those, set the item's sha256")
	errOtherTarget = source.Changed("it redirects to another file; if that has the same bytes, set the item's sha256")
)

// versionMismatch is a response of another version than the pinned one.
type versionMismatch struct {
	error
	validators validators
	reached    target
}

func (m *versionMismatch) Unwrap() error { return m.error }

// Open compares each response with the pin itself, as servers ignore If-Match or misjudge it.
// It returns once the first byte has come.
func (f *httpSource) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	f.requests.assumeRecentCheck()
	want := source.Range{Size: blob.Size, Offset: offset, Length: length}
	if link := f.links.reusable(); link != nil && blob.Version != "" {
		direct := request{to: link.target, byteRange: want.Header(), curlHeaders: f.needsCurlHeaders.Load()}
		body, err := f.read(ctx, direct, blob, want)
		if err == nil {
			link.worked.Store(true)
			return body, nil
		}
		if ctx.Err() != nil || isThrottling(err) {
			return nil, err
		}
		f.links.failed(link)
	}
	body, err := f.findVersion(ctx, blob, want)
	return body, source.GoneIsChanged(err)
}

func isThrottling(err error) bool {
	return fault.ReasonOf(err) == fault.SourceUnavailable && !isRejection(err)
}

// findVersion never accepts another version, but looks for a replica that has the pinned one.
func (f *httpSource) findVersion(ctx context.Context, blob content.Blob, want source.Range) (io.ReadCloser, error) {
	next := request{to: f.origin, byteRange: want.Header()}
	for slowMisses := 0; ; {
		var body io.ReadCloser
		began := time.Now()
		err := f.withFallback(ctx, next, want.Offset > 0, func(r request) (err error) {
			body, err = f.read(ctx, r, blob, want)
			return err
		})
		other, missed := errors.AsType[*versionMismatch](err)
		if !missed && isRejection(err) && next.to.redirects > 0 && ctx.Err() == nil {
			next.to = f.origin // The link was good for one request.
			continue
		}
		if !missed {
			return body, err
		}
		if time.Since(began) > slowResponse {
			slowMisses++
		}
		if slowMisses == maxSlowMisses {
			return nil, err
		}
		if err := f.search.miss(other.validators, err); fault.ReasonOf(err) == fault.SourceChanged {
			return f.readAsCurl(ctx, blob, want, err)
		} else if err != nil {
			return nil, err
		}
		next = request{to: f.nextReplica(other.reached), byteRange: want.Header()}
		// The pin came from a ranged response, and some servers give a whole one other validators.
		if next.byteRange == "" && blob.Size > 0 {
			next.byteRange = "bytes=0-"
		}
		// This spares the other replicas sending a body. Some tries go without, in case the right one misjudges it.
		strongETag := strings.HasPrefix(blob.Version, `"`)
		if f.search.replicated.Load() && !f.expected.Checksummed && strongETag && rand.N(4) != 0 {
			next.ifMatch = blob.Version
		}
	}
}

// readAsCurl is the last try before the error changed is returned. The pin may have come from a plain GET, to which
// the server gives other validators.
func (f *httpSource) readAsCurl(
	ctx context.Context, blob content.Blob, want source.Range, changed error,
) (io.ReadCloser, error) {
	body, err := f.read(ctx, request{to: f.origin, curlHeaders: true}, blob, want)
	if err != nil && !errors.Is(err, source.ErrNoRanges) {
		return nil, changed
	}
	return body, err
}

// read makes one request, and returns the wanted bytes if they are the blob's.
func (f *httpSource) read(ctx context.Context, r request, blob content.Blob, want source.Range) (io.ReadCloser, error) {
	resp, err := f.get(ctx, r)
	if err != nil {
		return nil, err
	}
	if err := f.checkResponse(ctx, r, resp, blob, want); err != nil {
		discard(resp)
		return nil, err
	}
	if resp.StatusCode == http.StatusPartialContent && resp.ContentLength < 0 && want.Offset > 0 && !f.rangesVerified.Load() {
		discard(resp)
		if err := f.verifyRanges(ctx, max(blob.Size, sizeOf(resp)), r.curlHeaders); err != nil {
			return nil, err
		}
		return f.read(ctx, r, blob, want)
	}
	body, err := want.Body(resp)
	if err != nil {
		return nil, err
	}
	if body, err = awaitFirstByte(body); err != nil {
		return nil, err
	}
	if r.to.redirects == 0 {
		f.links.found(targetOf(resp), blob)
	}
	return f.search.hit(body), nil
}

// checkResponse returns nil if a response is of the pinned version, and is either the whole file or starts at the offset.
func (f *httpSource) checkResponse(
	ctx context.Context, r request, resp *http.Response, blob content.Blob, want source.Range,
) error {
	got, partial := validatorsOf(resp.Header), resp.StatusCode == http.StatusPartialContent
	other := func(cause error) error {
		return &versionMismatch{error: cause, validators: got, reached: targetOf(resp)}
	}
	switch {
	case resp.StatusCode == http.StatusPreconditionFailed && r.ifMatch != "":
		return other(errOtherValidators)
	case resp.StatusCode != http.StatusOK && !partial:
		return f.statusError(resp)
	}
	if err := f.checkNotPage(ctx, resp, blob.Size); err != nil {
		return err
	}
	ranged, size, length := r.byteRange != "", sizeOf(resp), want.Length
	if length < 0 {
		length = blob.Size - want.Offset
	}
	otherSize := size >= 0 && blob.Size >= 0 && size != blob.Size
	otherValidators := !f.expected.Checksummed && !got.match(blob)
	switch {
	case ranged && otherSize && !otherValidators, ranged && otherValidators && got == (validators{}):
		return errBadRange // Only the whole can show whether the file has changed.
	case otherSize:
		return other(source.Changed("it has %d bytes, not %d", size, blob.Size))
	case otherValidators:
		return other(errOtherValidators)
	case !f.expected.Checksummed && !got.isHash(size) && !leadsToPinned(targetOf(resp), blob):
		return other(errOtherTarget)
	case !partial && ranged && resp.Header.Get("Content-Range") != "":
		return errBadRange // Is it a part or the whole? The status and the header disagree.
	case !partial:
		resp.Header.Del("Content-Range") // It means nothing in answer to a request for the whole.
	case ranged && !isValidPart(resp, want.Offset, length):
		return errBadRange
	}
	return nil
}

// verifyRanges tests that the server honours offsets. A part with no Content-Length needs that, because its bytes
// would be used before its length could show that they are the wrong ones.
func (f *httpSource) verifyRanges(ctx context.Context, size int64, curlHeaders bool) error {
	if size < 2 {
		return errBadRange
	}
	proven, err := f.endsAt(ctx, size, curlHeaders)
	if err != nil {
		return err
	}
	if !proven {
		return errBadRange
	}
	f.rangesVerified.Store(true)
	return nil
}

// awaitFirstByte waits for the body to begin, and closes it on failure. Some servers send the headers at once, and
// only then build the file or hang up.
func awaitFirstByte(body io.ReadCloser) (io.ReadCloser, error) {
	reader := bufio.NewReaderSize(body, 1)
	if _, err := reader.Peek(1); err != nil && err != io.EOF { // An error that only wraps io.EOF is a broken connection.
		_ = body.Close()
		return nil, &rejection{error: err}
	}
	return readCloser{reader, body}, nil
}

type readCloser struct {
	io.Reader
	io.Closer
}
