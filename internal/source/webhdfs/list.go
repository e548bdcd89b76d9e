package webhdfs

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

// maxValueBytes bounds one file's status, and any other value in a listing.
const maxValueBytes = 1 << 20

func (p *protocol) List(ctx context.Context, nameNode, dir string, visit func(hadoop.Status) error) error {
	for after := ""; ; {
		previous := after
		more, err := p.listBatch(ctx, nameNode, dir, after, func(child fileStatus) error {
			status, err := child.status(nameNode)
			if err != nil {
				return err
			}
			after = child.PathSuffix
			return visit(status)
		})
		if err != nil || !more {
			return err
		}
		if after == previous {
			return fault.New(fault.SourceUnavailable,
				"%s does not get past %q in the listing of %q: check any proxy before it", nameNode, after, dir)
		}
	}
}

func (p *protocol) listBatch(
	ctx context.Context, nameNode, dir, after string, visit func(fileStatus) error,
) (more bool, err error) {
	if after != "" || !p.noBatches.Load() {
		query := url.Values{"op": {"LISTSTATUS_BATCH"}}
		if after != "" {
			query.Set("startAfter", after)
		}
		more, err = p.stream(ctx, nameNode, dir, query, visit)
		if after != "" || !errors.Is(err, errBadRequest) {
			return more, err
		}
		p.noBatches.Store(true)
	}
	return p.stream(ctx, nameNode, dir, url.Values{"op": {"LISTSTATUS"}}, visit)
}

// stream decodes a listing as it arrives, since a server with no batches sends a whole directory in one answer.
func (p *protocol) stream(
	ctx context.Context, nameNode, dir string, query url.Values, visit func(fileStatus) error,
) (more bool, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stall := time.AfterFunc(requestTimeout, func() { cancel(context.DeadlineExceeded) })
	defer stall.Stop()
	resp, err := p.send(ctx, http.MethodGet, nameNode, dir, query)
	if err != nil {
		return false, err
	}
	defer resp.Body.Close()
	body := &io.LimitedReader{R: resp.Body, N: maxValueBytes}
	var visitErr error
	parser := listingParser{Decoder: json.NewDecoder(body), visit: func(child fileStatus) error {
		body.N = maxValueBytes
		stall.Reset(requestTimeout)
		visitErr = visit(child)
		return visitErr
	}}
	err = parser.object(0)
	_, badSyntax := errors.AsType[*json.SyntaxError](err)
	_, badType := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case visitErr != nil:
		return false, visitErr
	case badSyntax || badType || errors.Is(err, errNoListing) || body.N == 0 || err == nil && !parser.found:
		return false, notWebHDFSError(nameNode)
	case err != nil:
		return false, source.TransportFault(err)
	}
	_, _ = io.Copy(io.Discard, body) // The connection can then be used again.
	return parser.remaining > 0, nil
}

var errNoListing = errors.New("the answer is not a listing")

// listingParser reads {"FileStatuses": {"FileStatus": [...]}}, alone or within the answer to LISTSTATUS_BATCH.
type listingParser struct {
	*json.Decoder
	visit     func(fileStatus) error
	found     bool
	remaining int
}

func (p *listingParser) object(depth int) error {
	const maxDepth = 3
	if depth > maxDepth {
		return errNoListing
	}
	return p.elements('{', func() error {
		key, err := p.Token()
		if err != nil {
			return err
		}
		switch key {
		case "DirectoryListing", "partialListing", "FileStatuses":
			return p.object(depth + 1)
		case "FileStatus":
			p.found = true
			return p.elements('[', p.status)
		case "remainingEntries":
			return p.Decode(&p.remaining)
		}
		return p.Decode(new(json.RawMessage))
	})
}

func (p *listingParser) status() error {
	var child fileStatus
	if err := p.Decode(&child); err != nil {
		return err
	}
	return p.visit(child)
}

// elements calls read for each element of an object or an array.
func (p *listingParser) elements(opening json.Delim, read func() error) error {
	if token, err := p.Token(); err != nil {
		return err
	} else if token != opening {
		return errNoListing
	}
	for p.More() {
		if err := read(); err != nil {
			return err
		}
	}
	_, err := p.Token()
	return err
}
