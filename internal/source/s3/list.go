package s3

import (
	"context"
	"encoding/xml"
	"errors"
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
	err := s.walk(ctx, func(path string, object listedObject) error {
		found++
		if !keep(path) {
			return nil
		}
		if blobs.Len() == content.MaxFiles {
			return fault.New(fault.TooLarge, "the directory has more than %d files, which is the limit: name a longer prefix, or narrow it with include or exclude", content.MaxFiles)
		}
		blob := content.Blob{Path: path, Version: etagOf(object.ETag), Size: object.Size}
		if blob.Version == "" {
			return fault.New(fault.InvalidSpec, "the server lists %.300q with no ETag, so it cannot be pinned: upload it again through the S3 API, or leave it out with exclude", path)
		}
		if modified, err := time.Parse(time.RFC3339, object.LastModified); err == nil {
			blob.ModTime = modified.Unix()
		}
		anyEmpty = anyEmpty || blob.Size == 0
		return blobs.Add(blob)
	})
	switch {
	case err != nil:
		return nil, err
	case found == 0:
		return nil, fault.New(fault.NotFound, "the bucket %q has no object under %.300q: check the URI, letter case included, and leave the last / off a single object", s.bucket, s.key)
	}
	sorted := blobs.Sorted(ctx)
	if anyEmpty {
		sorted = withoutFolders(sorted)
	}
	files, err := listing.Write(s.spill, source.CheckListing(sorted))
	if err != nil || files.Files == 0 {
		return files, err
	}
	// The right to list is not the right to read.
	if _, err := s.stat(ctx, s.key+files.First.Path); err != nil {
		files.Close()
		return nil, deletedMeanwhile(err, files.First)
	}
	return files, nil
}

// CheckRead implements source.FileChecker.
func (s *bucketSource) CheckRead(ctx context.Context, file content.Blob) error {
	_, err := s.stat(ctx, s.key+file.Path)
	if answer, ok := errors.AsType[*refusal](err); ok && answer.code == "InvalidObjectState" {
		return nil // It is archived, which the server says only to those who may read it.
	}
	return deletedMeanwhile(err, file)
}

func deletedMeanwhile(err error, file content.Blob) error {
	if fault.ReasonOf(err) == fault.NotFound {
		return fault.New(fault.SourceUnavailable, "%.300q was deleted while the directory was listed: wait until it has been written", file.Path)
	}
	return err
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

// withoutFolders drops each empty blob that has others below it, which is how some tools mark a folder.
// Any number of blobs can lie between "a" and "a/b", so it reads them twice.
func withoutFolders(sorted listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		isFolder, err := findFolders(sorted)
		if err != nil {
			yield(content.Blob{}, err)
			return
		}
		index := 0
		for blob, err := range sorted {
			if (err != nil || !isFolder[index]) && !yield(blob, err) {
				return
			}
			index++
		}
	}
}

func findFolders(sorted listing.Blobs) (isFolder []bool, err error) {
	type emptyBlob struct {
		path  string
		index int
	}
	var prefixes []emptyBlob // those whose paths the current one begins with, shortest first
	for blob, err := range sorted {
		if err != nil {
			return nil, err
		}
		for len(prefixes) > 0 && !strings.HasPrefix(blob.Path, prefixes[len(prefixes)-1].path) {
			prefixes = prefixes[:len(prefixes)-1]
		}
		for _, empty := range prefixes {
			isFolder[empty.index] = isFolder[empty.index] || strings.HasPrefix(blob.Path[len(empty.path):], "/")
		}
		if blob.Size == 0 && (len(prefixes) == 0 || prefixes[len(prefixes)-1].path != blob.Path) {
			prefixes = append(prefixes, emptyBlob{blob.Path, len(isFolder)})
		}
		isFolder = append(isFolder, false)
	}
	return isFolder, nil
}
