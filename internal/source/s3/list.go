package s3

import (
	"context"
	"encoding/xml"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxPages, of 1,000 keys each, ends a listing of which include and exclude keep next to nothing.
const maxPages = 10_000

type listedObject struct {
	Key, ETag, LastModified string
	Size                    int64
}

type listPage struct {
	XMLName               xml.Name `xml:"ListBucketResult"`
	EncodingType          string
	IsTruncated           bool
	NextContinuationToken string
	Contents              []listedObject
}

func (s *bucketSource) list(ctx context.Context, keep func(string) bool) ([]content.Blob, error) {
	var blobs []content.Blob
	found := 0
	err := s.walk(ctx, func(path string, object listedObject) error {
		found++
		if !keep(path) {
			return nil
		}
		if len(blobs) == content.MaxFiles {
			return fault.New(fault.TooLarge, "the directory has more than %d files, which is the limit: name a longer prefix, or narrow it with include or exclude", content.MaxFiles)
		}
		blob := content.Blob{Path: path, Version: etagOf(object.ETag), Size: object.Size}
		if blob.Version == "" {
			return fault.New(fault.InvalidSpec, "the server lists %.300q with no ETag, so it cannot be pinned: upload it again through the S3 API, or leave it out with exclude", path)
		}
		if modified, err := time.Parse(time.RFC3339, object.LastModified); err == nil {
			blob.ModTime = modified.Unix()
		}
		blobs = append(blobs, blob)
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case found == 0:
		return nil, fault.New(fault.NotFound, "the bucket %q has no object under %.300q: check the URI, letter case included, and leave the last / off a single object", s.bucket, s.key)
	case len(blobs) == 0:
		return nil, nil
	}
	blobs = withoutFolders(blobs)
	if err := source.CheckListing(blobs); err != nil {
		return nil, err
	}
	// The right to list is not the right to read.
	if _, err := s.stat(ctx, s.key+blobs[0].Path); err != nil {
		if fault.ReasonOf(err) == fault.NotFound {
			return nil, fault.New(fault.SourceUnavailable, "%.300q was deleted while the directory was listed: wait until it has been written", blobs[0].Path)
		}
		return nil, err
	}
	return blobs, nil
}

// walk visits every object under the prefix, bar the keys that only mark a folder.
func (s *bucketSource) walk(ctx context.Context, visit func(path string, object listedObject) error) error {
	query := url.Values{"list-type": {"2"}, "prefix": {s.key}}
	for range maxPages {
		var page listPage
		if err := s.page(ctx, query, &page); err != nil {
			return err
		}
		for _, object := range page.Contents {
			key, err := decodeKey(object.Key, page.EncodingType)
			if err != nil {
				return err
			}
			path, below := strings.CutPrefix(key, s.key)
			if !below || strings.HasSuffix(key, "/") || object.Size == 0 && strings.HasSuffix(key, "_$folder$") {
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
			return fault.New(fault.SourceUnavailable, "the server cut the listing short and offered no next page: check that it supports ListObjectsV2")
		}
		query.Set("continuation-token", page.NextContinuationToken)
	}
	return fault.New(fault.TooLarge, "the listing has more than %d pages, which is the limit: name a longer prefix", maxPages)
}

// withoutFolders sorts blobs, and drops each empty one that has others below it, which is how some tools mark a folder.
func withoutFolders(blobs []content.Blob) []content.Blob {
	slices.SortFunc(blobs, func(a, b content.Blob) int { return strings.Compare(a.Path, b.Path) })
	files := blobs[:0]
	for i, blob := range blobs {
		if blob.Size == 0 {
			later, folder := blobs[i+1:], blob.Path+"/"
			at, _ := slices.BinarySearchFunc(later, folder, func(b content.Blob, path string) int { return strings.Compare(b.Path, path) })
			if at < len(later) && strings.HasPrefix(later[at].Path, folder) {
				continue
			}
		}
		files = append(files, blob)
	}
	return files
}
