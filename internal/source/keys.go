package source

import (
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

// An object store has keys, and no folders. This file turns keys into the paths of a directory.

// IsFolderKey reports whether an object's key shows that it only marks a folder.
func IsFolderKey(key string, size int64) bool {
	return strings.HasSuffix(key, "/") || size == 0 && strings.HasSuffix(key, "_$folder$")
}

// WithoutEmptyElements turns a//b and a/./b into a/b. Such keys come of joining paths carelessly.
func WithoutEmptyElements(key string) string {
	names := slices.DeleteFunc(strings.Split(key, "/"), func(name string) bool { return name == "" || name == "." })
	return strings.Join(names, "/")
}

// WithoutFolderMarkers drops each empty blob that has others below it, which is how some tools mark a folder.
// Any number of blobs can lie between "a" and "a/b", so it reads them twice.
func WithoutFolderMarkers(sorted listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		isFolder, err := findFolderMarkers(sorted)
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

func findFolderMarkers(sorted listing.Blobs) (isFolder []bool, err error) {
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
