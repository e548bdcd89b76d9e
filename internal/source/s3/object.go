package s3

import (
	"cmp"
	"context"
	"encoding/xml"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// objectInfo is what the answer to a request for an object's first byte says about the object.
type objectInfo struct {
	status int
	header http.Header
	host   string
	etag   string
	// size is content.UnknownSize if the server does not state it.
	size int64
}

// stat reads an object's first byte. Unlike HEAD, that proves that it can be decrypted and is
// not archived, and a refusal comes with its cause.
func (c *client) stat(ctx context.Context, key, versionID, encoding string) (objectInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	header := http.Header{"Range": {"bytes=0-0"}, "Accept-Encoding": {encoding}}
	resp, err := c.get(ctx, key, versionQuery(versionID), header)
	if hasStatus(err, http.StatusRequestedRangeNotSatisfiable) { // It is empty.
		header.Del("Range")
		resp, err = c.get(ctx, key, versionQuery(versionID), header)
	}
	if err != nil {
		return objectInfo{}, err
	}
	defer resp.Body.Close()
	_, _ = io.CopyN(io.Discard, resp.Body, 1) // The connection can then be used again.

	info := objectInfo{
		status: resp.StatusCode, header: resp.Header, host: resp.Request.URL.Host,
		etag: etagOf(resp.Header.Get("ETag")), size: totalSize(resp),
	}
	_, _, hasRange := source.ContentRange(resp.Header)
	switch {
	case resp.StatusCode == http.StatusPartialContent && !hasRange:
		return objectInfo{}, notS3Error(info.host, "no Content-Range")
	case info.etag == "" && encoding == acceptGzip && !isGzip(resp.Header):
		return objectInfo{}, notS3Error(info.host, "no ETag")
	}
	return info, nil
}

// totalSize is that of the whole object that a response is part of, or content.UnknownSize.
func totalSize(resp *http.Response) int64 {
	if resp.StatusCode != http.StatusPartialContent {
		return resp.ContentLength
	}
	if _, total, ok := source.ContentRange(resp.Header); ok {
		return total
	}
	return content.UnknownSize
}

// pinObject also returns the version to show.
func (s *bucketSource) pinObject(ctx context.Context) ([]content.Blob, string, error) {
	info, err := s.statStored(ctx)
	if (hasStatus(err, http.StatusNotFound) || hasStatus(err, http.StatusForbidden)) && s.isPrefix(ctx, s.key+"/") {
		return nil, "", fault.New(fault.NotFound, "%.300q in the bucket %q is a prefix, not an object: "+
			"add a / to the end of the URI to take it as a directory", s.key, s.bucket)
	}
	if err != nil {
		return nil, "", err
	}
	if info.etag == "" {
		return nil, "", notS3Error(info.host, "no ETag")
	}
	blob, pinned, shown := content.Blob{Size: info.size}, version{etag: info.etag}, info.etag
	if id := info.header.Get("X-Amz-Version-Id"); id != "null" {
		pinned.id = id
	}
	if modified, err := http.ParseTime(info.header.Get("Last-Modified")); err == nil {
		blob.ModTime = modified.Unix()
		if pinned.id == "" && !isDigest(info.etag, info.size) {
			pinned.modified = modified.UTC().Format(time.RFC3339)
			shown += "@" + pinned.modified
			waitForNextSecond(ctx, blob.ModTime, info.header)
		}
	}
	blob.Version = pinned.String()
	return []content.Blob{blob}, shown, ctx.Err()
}

// waitForNextSecond waits if an object that is pinned by its time was written in the current second, by the Date of
// an answer. Another write within that second would get the same time, and so never be noticed.
func waitForNextSecond(ctx context.Context, modTime int64, header http.Header) {
	now, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	if ahead := modTime - now.Unix(); ahead == 0 || ahead == 1 {
		select {
		case <-time.After(time.Duration(1+ahead) * time.Second):
		case <-ctx.Done():
		}
	}
}

func (c *client) isPrefix(ctx context.Context, prefix string) bool {
	_, found, err := c.firstWithPrefix(ctx, prefix)
	return err == nil && found
}

// firstWithPrefix lists the first object whose key starts with prefix.
func (c *client) firstWithPrefix(ctx context.Context, prefix string) (object listedObject, found bool, err error) {
	var page listPage
	err = c.page(ctx, url.Values{"list-type": {"2"}, "prefix": {prefix}, "max-keys": {"1"}}, &page)
	if err != nil || len(page.Contents) == 0 {
		return listedObject{}, false, err
	}
	object = page.Contents[0]
	object.Key, err = decodeKey(object.Key, page.EncodingType)
	return object, true, err
}

// keyOf returns the key of a blob's object.
func (s *bucketSource) keyOf(blob content.Blob) string {
	return s.key + cmp.Or(versionOf(blob).listedAs, blob.Path)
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
	reason := fault.ReasonOf(err)
	if s.versionID != "" || reason != fault.SourceChanged && reason != fault.AccessDenied {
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

func (s *bucketSource) read(
	ctx context.Context, blob content.Blob, versionID string, span source.Range,
) (io.ReadCloser, error) {
	key, pinned := s.keyOf(blob), versionOf(blob)
	header := http.Header{"If-Match": {`"` + pinned.etag + `"`}}
	if value := span.Header(); value != "" {
		header.Set("Range", value)
	}
	resp, err := s.getStored(ctx, key, versionQuery(versionID), header, span)
	if hasStatus(err, http.StatusPreconditionFailed) {
		return nil, overwrittenError(key)
	}
	if err != nil {
		return nil, source.GoneIsChanged(err)
	}
	// Not every server or proxy honours If-Match.
	if got := etagOf(resp.Header.Get("ETag")); got != pinned.etag {
		err = source.Changed("the ETag of %.300q is %.80q, not %.80q", key, got, pinned.etag)
	} else if pinned.modified != "" && versionID == s.versionID {
		err = s.checkTime(ctx, blob, resp.Header)
	}
	if err != nil {
		_ = resp.Body.Close()
		return nil, err
	}
	return span.Body(resp)
}

func overwrittenError(key string) error { return source.Changed("%.300q has been overwritten", key) }

// checkTime fails unless an answer is from the object that was pinned by its time.
func (s *bucketSource) checkTime(ctx context.Context, blob content.Blob, header http.Header) error {
	if modified, err := http.ParseTime(header.Get("Last-Modified")); err == nil && modified.Unix() == blob.ModTime {
		return nil
	}
	key := s.keyOf(blob)
	if s.directory { // Its time came from a listing, which a gateway may round in another way.
		object, found, err := s.firstWithPrefix(ctx, key)
		if err != nil || found && object.Key == key && object.exactTime() == versionOf(blob).modified {
			return err
		}
	}
	return overwrittenError(key)
}

// findVersion returns the id of the version that holds blob, or "" if there is none. A directory's listing
// states no ids, so its files are looked up among their newest 1,000 versions.
func (s *bucketSource) findVersion(ctx context.Context, blob content.Blob) (string, error) {
	key, pinned := s.keyOf(blob), versionOf(blob)
	if !s.directory {
		return pinned.id, nil
	}
	var page struct {
		XMLName      xml.Name `xml:"ListVersionsResult"`
		EncodingType string
		Versions     []struct {
			listedObject
			ID string `xml:"VersionId"`
		} `xml:"Version"`
	}
	err := s.page(ctx, url.Values{"versions": {""}, "prefix": {key}}, &page)
	if hasStatus(err, http.StatusNotImplemented) {
		return "", nil
	}
	for _, old := range page.Versions {
		sameTime := pinned.modified == "" || pinned.modified == old.exactTime()
		oldKey, _ := decodeKey(old.Key, page.EncodingType)
		if oldKey == key && etagOf(old.ETag) == pinned.etag && sameTime {
			return old.ID, nil
		}
	}
	return "", err
}
