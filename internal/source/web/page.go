package web

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"mime"
	"net/http"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/webpage"
)

func mediaType(resp *http.Response) string {
	parsed, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	return parsed
}

func labelledAsPage(resp *http.Response) bool {
	return mediaType(resp) == "text/html" || mediaType(resp) == "application/xhtml+xml"
}

// refusesPages is false if the item may be a page, or if we do not know its name.
func (f *file) refusesPages() bool { return f.expected.Name != "" && !webpage.Named(f.expected.Name) }

// holdsHead reports whether a response has the file's first webpage.HeadSize bytes, or all of a shorter file.
func holdsHead(resp *http.Response) bool {
	if resp.StatusCode != http.StatusPartialContent {
		return resp.StatusCode == http.StatusOK
	}
	start, total, ok := source.ContentRange(resp.Header)
	return ok && start == 0 && (resp.ContentLength < 0 || resp.ContentLength >= webpage.HeadSize || resp.ContentLength == total)
}

// peek returns up to n first bytes of the body, and leaves them to be read. A failure is left for that read too.
func peek(resp *http.Response, n int) []byte {
	reader := bufio.NewReaderSize(resp.Body, n)
	head, _ := reader.Peek(n)
	resp.Body = readCloser{reader, resp.Body}
	return head
}

// mayBePage looks at one byte of a response from the file's start, so that most files cost no more.
func mayBePage(resp *http.Response) bool {
	if labelledAsPage(resp) {
		return true
	}
	first := peek(resp, 1)
	return len(first) > 0 && webpage.MayBeginWith(first[0])
}

// refusePage returns a refusal if a response that holds the file's head is an unwanted web page.
func (f *file) refusePage(resp *http.Response) error {
	if !mayBePage(resp) {
		return nil
	}
	sample := webpage.Sample{
		Head: peek(resp, webpage.HeadSize), Labelled: labelledAsPage(resp),
		Asked: f.origin.url.Path, Reached: resp.Request.URL.Path,
	}
	if sample.Labelled && resp.Header.Get("Content-Encoding") == "gzip" {
		if inflated, err := gzip.NewReader(bytes.NewReader(sample.Head)); err == nil {
			sample.Head, _ = io.ReadAll(io.LimitReader(inflated, webpage.HeadSize)) // The stream is cut short.
		}
	}
	if !sample.Unwanted(f.expected.Name) {
		if sample.Labelled {
			f.mislabelled.Store(true)
		}
		return nil
	}
	reason, came := fault.AccessDenied, "an HTML web page"
	if f.expected.Archive {
		reason = fault.BadArchive
	}
	if sample.Labelled {
		came += " (" + mediaType(resp) + ")"
	}
	if targetOf(resp).redirects > 0 {
		came += " after a redirect"
	}
	// Some servers send a page to all but the download tools that they know.
	return &rejection{error: fault.New(reason, "%s sent %s, not the file: %s", resp.Request.URL.Host, came, webpage.Remedy)}
}

// askIfPage is refusePage with a request of its own, for when a response did not hold the file's head.
func (f *file) askIfPage(ctx context.Context) (refusal, err error) {
	head := request{to: f.origin, byteRange: fmt.Sprintf("bytes=0-%d", webpage.HeadSize-1)}
	err = f.withFallback(ctx, head, false, func(r request) error {
		resp, err := f.get(ctx, r)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent {
			return f.refusal(resp)
		}
		refusal = f.refusePage(resp)
		return nil
	})
	return refusal, err
}

// checkNotPage fails if a response to a read of a file of that size is an unwanted web page, or a part of one.
func (f *file) checkNotPage(ctx context.Context, resp *http.Response, size int64) error {
	otherSize := size >= 0 && sizeOf(resp) >= 0 && sizeOf(resp) != size
	switch {
	case !f.refusesPages(), f.expected.Checksummed && !otherSize:
		return nil
	case holdsHead(resp):
		return f.refusePage(resp)
	case labelledAsPage(resp) && (otherSize || !f.mislabelled.Load()):
		refusal, err := f.askIfPage(ctx)
		return cmp.Or(err, refusal)
	}
	return nil
}

// sizeOf returns the size of the whole file, which is negative if the response does not say.
func sizeOf(resp *http.Response) int64 {
	if _, total, ranged := source.ContentRange(resp.Header); ranged && resp.StatusCode == http.StatusPartialContent {
		return total
	}
	return resp.ContentLength
}
