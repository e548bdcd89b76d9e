package s3

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// An object is served as it is stored. GCS inflates one with Content-Encoding: gzip unless the request accepts gzip,
// while a proxy may compress any object if the request does. This file tells the two apart.

const (
	acceptGzip     = "gzip"
	acceptIdentity = "identity"
)

func isGzip(header http.Header) bool {
	return strings.EqualFold(header.Get("Content-Encoding"), "gzip")
}

// storedAsGzip reports whether GCS says that it stores the object as gzip, whichever form it has sent.
func storedAsGzip(header http.Header) bool {
	return strings.EqualFold(header.Get("X-Goog-Stored-Content-Encoding"), "gzip")
}

// statStored describes the stored form of the URI's object. For all but a gzip answer, that takes one request.
func (s *bucketSource) statStored(ctx context.Context) (objectInfo, error) {
	gzipped, err := s.stat(ctx, s.key, s.versionID, acceptGzip)
	if err != nil || !isGzip(gzipped.header) || storedAsGzip(gzipped.header) {
		return gzipped, err
	}
	plain, err := s.stat(ctx, s.key, s.versionID, acceptIdentity)
	if err != nil || isGzip(plain.header) || gzipped.size == content.UnknownSize || gzipped.size == plain.size {
		return plain, err
	}
	// A listing has the stored size. Without one, go by the range: a proxy that compresses sends the whole.
	listed, found, err := s.firstWithPrefix(ctx, s.key)
	if fault.ReasonOf(err) == fault.SourceUnavailable {
		return objectInfo{}, err
	}
	isStored := gzipped.status == http.StatusPartialContent && (plain.etag == "" || plain.etag == gzipped.etag)
	if found && listed.Key == s.key && s.versionID == "" {
		isStored = listed.Size == gzipped.size
	}
	if isStored {
		return gzipped, nil
	}
	return plain, nil
}

// getStored is get for a pinned object. It accepts gzip only if the plain answer may have been inflated, and
// takes that second answer only if it has the pinned size.
func (s *bucketSource) getStored(
	ctx context.Context, key string, query url.Values, header http.Header, span source.Range,
) (*http.Response, error) {
	plain, plainErr := s.get(ctx, key, query, header)
	if span.Size == content.UnknownSize || !mayBeInflated(plain, plainErr, span.Size) {
		return plain, plainErr
	}
	header.Set("Accept-Encoding", acceptGzip)
	gzipped, err := s.get(ctx, key, query, header)
	plainIsWrong := plainErr != nil || totalSize(plain) != content.UnknownSize || storedAsGzip(plain.Header)
	if err == nil && isPinnedGzip(gzipped, span, plainIsWrong) ||
		plainIsWrong && fault.ReasonOf(err) == fault.SourceUnavailable {
		closeBody(plain)
		return gzipped, err
	}
	closeBody(gzipped)
	return plain, plainErr
}

func mayBeInflated(plain *http.Response, err error, size int64) bool {
	if err != nil { // The inflated form has a weak ETag, and may be the shorter one.
		return hasStatus(err, http.StatusPreconditionFailed) || hasStatus(err, http.StatusRequestedRangeNotSatisfiable)
	}
	return !isGzip(plain.Header) && totalSize(plain) != size
}

// isPinnedGzip reports whether an answer is gzip of the pinned size. One that states no length will do only if
// there is no other, and reading it then checks its size.
func isPinnedGzip(gzipped *http.Response, span source.Range, noOther bool) bool {
	if !isGzip(gzipped.Header) {
		return false
	}
	if gzipped.StatusCode == http.StatusOK {
		return gzipped.ContentLength == span.Size || gzipped.ContentLength < 0 && noOther
	}
	length := span.Size - span.Offset
	if span.Length >= 0 {
		length = min(length, span.Length)
	}
	return totalSize(gzipped) == span.Size && (gzipped.ContentLength == length || gzipped.ContentLength < 0 && noOther)
}

func closeBody(resp *http.Response) {
	if resp != nil {
		_ = resp.Body.Close()
	}
}
