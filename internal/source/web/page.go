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

func hasHTMLType(resp *http.Response) bool {
	return mediaType(resp) == "text/html" || mediaType(resp) == "application/xhtml+xml"
}

// refusesPages is false if the item may be a page, or if we do not know its name.
func (f *httpSource) refusesPages() bool {
	return f.expected.Name != "" && !webpage.Named(f.expected.Name)
}

// includesHead reports whether a response has the file's first webpage.HeadSize bytes, or all of a shorter file.
func includesHead(resp *http.Response) bool {
	if resp.StatusCode != http.StatusPartialContent {
		return resp.StatusCode == http.StatusOK
	}
	start, total, ok := source.ContentRange(resp.Header)
	longEnough := resp.ContentLength < 0 || resp.ContentLength >= webpage.HeadSize || resp.ContentLength == total
	return ok && start == 0 && longEnough
}

// peek returns up to n first bytes of the body, and leaves them to be read. A failure is left for that read too.
func peek(resp *http.Response, n int) []byte {
	reader := bufio.NewReaderSize(resp.Body, n)
	head, _ := reader.Peek(n)
	resp.Body = readCloser{reader, resp.Body}
	return head
}

// mayBePage looks only at the Content-Type and the file's first byte, which is enough to rule out most files.
func mayBePage(resp *http.Response) bool {
	if hasHTMLType(resp) {
		return true
	}
	first := peek(resp, 1)
	return len(first) > 0 && webpage.MayBeginWith(first[0])
}

// pageError returns an error if a response is an unwanted web page. The response must include the file's head.
func (f *httpSource) pageError(resp *http.Response) error {
	if !mayBePage(resp) {
		return nil
	}
	sample := webpage.Sample{
		Head: peek(resp, webpage.HeadSize), Labelled: hasHTMLType(resp),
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

// probeForPage is pageError with a request of its own, for when a response did not hold the file's head.
func (f *httpSource) probeForPage(ctx context.Context) (page, err error) {
	head := request{to: f.origin, byteRange: fmt.Sprintf("bytes=0-%d", webpage.HeadSize-1)}
	err = f.withFallback(ctx, head, false, func(r request) error {
		resp, err := f.get(ctx, r)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPartialContent {
			return f.statusError(resp)
		}
		page = f.pageError(resp)
		return nil
	})
	return page, err
}

// checkNotPage fails if a response to a read of a file of that size is an unwanted web page, or a part of one.
func (f *httpSource) checkNotPage(ctx context.Context, resp *http.Response, size int64) error {
	otherSize := size >= 0 && sizeOf(resp) >= 0 && sizeOf(resp) != size
	switch {
	case !f.refusesPages(), f.expected.Checksummed && !otherSize:
		return nil
	case includesHead(resp):
		return f.pageError(resp)
	case hasHTMLType(resp) && (otherSize || !f.mislabelled.Load()):
		page, err := f.probeForPage(ctx)
		return cmp.Or(err, page)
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
