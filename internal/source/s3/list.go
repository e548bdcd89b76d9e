package s3

import (
	"context"
	"encoding/xml"
	"net/url"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// maxPages, of 1,000 keys each, ends a listing of which include and exclude keep next to nothing.
const maxPages = 10_000

type listedObject struct {
	Key, ETag, LastModified string
	Size                    int64
}

// modified is zero if the listing has no time for the object.
func (o listedObject) modified() time.Time {
	modified, _ := time.Parse(time.RFC3339, o.LastModified)
	return modified
}

// exactTime spells the object's time with the fraction of a second that a listing may have. It is empty if there is none.
func (o listedObject) exactTime() string {
	if o.modified().IsZero() {
		return ""
	}
	return o.modified().UTC().Format(time.RFC3339Nano)
}

type listPage struct {
	XMLName               xml.Name `xml:"ListBucketResult"`
	EncodingType          string
	IsTruncated           bool
	NextContinuationToken string
	Contents              []listedObject
}

func (s *bucketSource) list(ctx context.Context, keep func(string) bool) (*listing.Listing, error) {
	blobs := listing.NewSorter(s.spill)
	defer blobs.Close()
	found, anyEmpty := 0, false
	var etags etagCheck
	err := s.walk(ctx, func(listedAs string, object listedObject) error {
		found++
		etags.add(object)
		path := source.WithoutEmptyElements(listedAs)
		if !keep(path) {
			return nil
		}
		if blobs.Len() == content.MaxFiles {
			return fault.New(fault.TooLarge, "the directory has more than %d files, which is the limit: "+
				"name a longer prefix, or narrow it with include or exclude", content.MaxFiles)
		}
		pinned := version{etag: etagOf(object.ETag), modified: object.exactTime()}
		if pinned.etag == "" {
			return fault.New(fault.InvalidSpec, "the server lists %.300q with no ETag, so it cannot be pinned: "+
				"upload it again through the S3 API, or leave it out with exclude", path)
		}
		if path != listedAs {
			pinned.listedAs = listedAs
		}
		blob := content.Blob{Path: path, Version: pinned.String(), Size: object.Size}
		if pinned.modified != "" {
			blob.ModTime = object.modified().Unix()
		}
		anyEmpty = anyEmpty || blob.Size == 0
		return blobs.Add(blob)
	})
	switch {
	case err != nil:
		return nil, err
	case found == 0:
		return nil, fault.New(fault.NotFound, "the bucket %q has no object under %.300q: "+
			"check the URI, letter case included, and leave the last / off a single object", s.bucket, s.key)
	}
	sorted := s.withFinalVersions(blobs.Sorted(ctx), &etags)
	if anyEmpty {
		sorted = source.WithoutFolderMarkers(sorted)
	}
	files, err := listing.Write(s.spill, source.CheckListing(sorted))
	if err != nil || files.Files == 0 {
		return files, err
	}
	// Credentials that may list the objects may still be unable to read them.
	first, err := s.stat(ctx, s.keyOf(files.First), "", acceptGzip)
	if err != nil {
		files.Close()
		return nil, explainDeleted(err, files.First)
	}
	waitForNextSecond(ctx, etags.newestByTime, first.header)
	return files, nil
}

// etagCheck learns from a listing which ETags cannot be trusted to change with the bytes.
type etagCheck struct {
	last listedObject
	// shared is an ETag that objects of two sizes have, however much it looks like a digest.
	shared string
	// newestByTime is the latest time of a file that is pinned by it.
	newestByTime int64
}

func (c *etagCheck) add(object listedObject) {
	if object.ETag == c.last.ETag && object.Size != c.last.Size {
		c.shared = etagOf(object.ETag)
	}
	c.last = object
}

// withFinalVersions removes the time from each version whose ETag is a digest. That is known only after the whole
// listing has been seen. It fails if two keys map to one path.
func (s *bucketSource) withFinalVersions(sorted listing.Blobs, etags *etagCheck) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		var last content.Blob
		for blob, err := range sorted {
			if err == nil && last.Version != "" && blob.Path == last.Path && s.keyOf(blob) != s.keyOf(last) {
				err = fault.New(fault.InvalidSpec, "the keys %.300q and %.300q would both be the file %.300q: "+
					"delete one of them, or leave that file out with exclude", s.keyOf(last), s.keyOf(blob), blob.Path)
			}
			if pinned := versionOf(blob); pinned.etag != etags.shared && isDigest(pinned.etag, blob.Size) {
				pinned.modified = ""
				blob.Version = pinned.String()
			} else {
				etags.newestByTime = max(etags.newestByTime, blob.ModTime)
			}
			last = blob
			if !yield(blob, err) || err != nil {
				return
			}
		}
	}
}

// CheckRead implements source.FileChecker.
func (s *bucketSource) CheckRead(ctx context.Context, file content.Blob) error {
	_, err := s.stat(ctx, s.keyOf(file), "", acceptGzip)
	if hasCode(err, "InvalidObjectState") {
		return nil // It is archived, which the server says only to those who may read it.
	}
	return explainDeleted(err, file)
}

func explainDeleted(err error, file content.Blob) error {
	if fault.ReasonOf(err) == fault.NotFound {
		return fault.New(fault.SourceUnavailable,
			"%.300q was deleted while the directory was listed: wait until it has been written", file.Path)
	}
	return err
}

// walk visits every object under the prefix, except the keys that only mark a folder.
func (s *bucketSource) walk(ctx context.Context, visit func(path string, object listedObject) error) error {
	query := url.Values{"list-type": {"2"}, "prefix": {s.key}}
	for range maxPages {
		var page listPage
		get := func() error { return s.page(ctx, query, &page) }
		if err := source.GetPage(ctx, !query.Has("continuation-token"), get); err != nil {
			return err
		}
		for _, object := range page.Contents {
			key, err := decodeKey(object.Key, page.EncodingType)
			if err != nil {
				return err
			}
			path, below := strings.CutPrefix(key, s.key)
			if !below || source.IsFolderKey(key, object.Size) {
				continue
			}
			if err := visit(path, object); err != nil {
				return err
			}
		}
		if !page.IsTruncated {
			return nil
		}
		if next := page.NextContinuationToken; next == "" || next == query.Get("continuation-token") {
			return fault.New(fault.SourceUnavailable,
				"the server cut the listing short and offered no next page: check that it supports ListObjectsV2")
		}
		query.Set("continuation-token", page.NextContinuationToken)
	}
	return fault.New(fault.TooLarge,
		"the listing has more than %d pages, which is the limit: name a longer prefix", maxPages)
}
