package s3

import (
	"context"
	"encoding/xml"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// stat reads an object's first byte. Unlike HEAD, that proves that it can be decrypted and is
// not archived, and a refusal comes with its cause.
func (s *bucketSource) stat(ctx context.Context, key string) (content.Blob, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	resp, err := s.get(ctx, key, versionQuery(s.versionID), firstByte())
	if hasStatus(err, http.StatusRequestedRangeNotSatisfiable) {
		resp, err = s.get(ctx, key, versionQuery(s.versionID), nil) // It is empty.
	}
	if err != nil {
		return content.Blob{}, err
	}
	defer resp.Body.Close()
	_, _ = io.CopyN(io.Discard, resp.Body, 1) // The connection can then be used again.

	blob := content.Blob{Version: etagOf(resp.Header.Get("ETag")), Size: resp.ContentLength}
	if blob.Version == "" {
		return content.Blob{}, notS3(resp.Request.URL.Host, "no ETag")
	}
	if resp.StatusCode == http.StatusPartialContent {
		var ok bool
		if _, blob.Size, ok = source.ContentRange(resp.Header); !ok {
			return content.Blob{}, notS3(resp.Request.URL.Host, "no Content-Range")
		}
	}
	if id := resp.Header.Get("X-Amz-Version-Id"); id != "" && id != "null" {
		blob.Version += versionSeparator + id
	}
	if modified, err := http.ParseTime(resp.Header.Get("Last-Modified")); err == nil {
		blob.ModTime = modified.Unix()
	}
	return blob, nil
}

// pinObject also returns the version to show.
func (s *bucketSource) pinObject(ctx context.Context) ([]content.Blob, string, error) {
	blob, err := s.stat(ctx, s.key)
	if (hasStatus(err, http.StatusNotFound) || hasStatus(err, http.StatusForbidden)) && s.isPrefix(ctx) {
		return nil, "", fault.New(fault.NotFound, "%.300q in the bucket %q is a prefix, not an object: add a / to the end of the URI to take it as a directory", s.key, s.bucket)
	}
	if err != nil {
		return nil, "", err
	}
	etag, _, _ := strings.Cut(blob.Version, versionSeparator)
	return []content.Blob{blob}, etag, nil
}

func (s *bucketSource) isPrefix(ctx context.Context) bool {
	var page listPage
	err := s.page(ctx, url.Values{"list-type": {"2"}, "prefix": {s.key + "/"}, "max-keys": {"1"}}, &page)
	return err == nil && len(page.Contents) > 0
}

// oldVersion says where a blob is to be found now that its object has been overwritten.
type oldVersion struct {
	blob content.Blob
	id   string
}

// Open asks for the newest version first, as a version id needs s3:GetObjectVersion.
func (s *bucketSource) Open(ctx context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	span := source.Range{Size: blob.Size, Offset: offset, Length: length}
	if old := s.replaced.Load(); old != nil && old.blob == blob {
		return s.read(ctx, blob, old.id, span)
	}
	body, err := s.read(ctx, blob, s.versionID, span)
	// Without s3:ListBucket, a deleted object is forbidden.
	if reason := fault.ReasonOf(err); s.versionID != "" || reason != fault.SourceChanged && reason != fault.AccessDenied {
		return body, err
	}
	id, oldErr := s.findVersion(ctx, blob)
	if oldErr == nil && id != "" {
		if body, oldErr = s.read(ctx, blob, id, span); oldErr == nil {
			s.replaced.Store(&oldVersion{blob: blob, id: id})
			return body, nil
		}
	}
	if fault.ReasonOf(oldErr) == fault.SourceUnavailable {
		return nil, oldErr // The pinned version may well be there.
	}
	return nil, err
}

func (s *bucketSource) read(ctx context.Context, blob content.Blob, versionID string, span source.Range) (io.ReadCloser, error) {
	etag, _, _ := strings.Cut(blob.Version, versionSeparator)
	header := http.Header{"If-Match": {`"` + etag + `"`}}
	if value := span.Header(); value != "" {
		header.Set("Range", value)
	}
	resp, err := s.get(ctx, s.key+blob.Path, versionQuery(versionID), header)
	if hasStatus(err, http.StatusPreconditionFailed) {
		return nil, source.Changed("%.300q has been overwritten", s.key+blob.Path)
	}
	if err != nil {
		return nil, source.GoneIsChanged(err)
	}
	// Not every server or proxy honours If-Match.
	if got := etagOf(resp.Header.Get("ETag")); got != etag {
		_ = resp.Body.Close()
		return nil, source.Changed("the ETag of %.300q is %.80q, not %.80q", s.key+blob.Path, got, etag)
	}
	return span.Body(resp)
}

// findVersion returns the id of the version that holds blob, or "" if there is none. A directory's listing
// states no ids, so its files are looked up among their newest 1,000 versions.
func (s *bucketSource) findVersion(ctx context.Context, blob content.Blob) (string, error) {
	etag, id, _ := strings.Cut(blob.Version, versionSeparator)
	if !s.directory {
		return id, nil
	}
	var page struct {
		XMLName      xml.Name `xml:"ListVersionsResult"`
		EncodingType string
		Versions     []struct {
			listedObject
			ID string `xml:"VersionId"`
		} `xml:"Version"`
	}
	err := s.page(ctx, url.Values{"versions": {""}, "prefix": {s.key + blob.Path}}, &page)
	if hasStatus(err, http.StatusNotImplemented) {
		return "", nil
	}
	for _, version := range page.Versions {
		if key, _ := decodeKey(version.Key, page.EncodingType); key == s.key+blob.Path && etagOf(version.ETag) == etag {
			return version.ID, nil
		}
	}
	return "", err
}
