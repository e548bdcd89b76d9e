package source

import (
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// What Linux filesystems can hold, less room for the path of the cache or the mount.
const (
	maxNameBytes = 255
	maxPathBytes = 3072
)

// CheckListing refuses a directory whose blobs cannot all be files below one root:
// fault.InvalidSpec for a path, and fault.TooLarge for their number. A packed blob's path is only a label.
func CheckListing(blobs []content.Blob) error {
	if len(blobs) > content.MaxFiles {
		return fault.New(fault.TooLarge, "the directory has %d files and the limit is %d: narrow it with include or exclude", len(blobs), content.MaxFiles)
	}
	paths := make([]string, 0, len(blobs))
	for _, blob := range blobs {
		if blob.Unpack {
			continue
		}
		if problem := pathProblem(blob.Path); problem != "" {
			return badListing(blob.Path, problem)
		}
		paths = append(paths, blob.Path)
	}
	slices.Sort(paths)
	for i, path := range paths {
		later := paths[i+1:]
		if len(later) == 0 || !strings.HasPrefix(later[0], path) {
			continue
		}
		if later[0] == path {
			return badListing(path, "is listed twice")
		}
		if at, _ := slices.BinarySearch(later, path+"/"); at < len(later) && strings.HasPrefix(later[at], path+"/") {
			return badListing(path, "is both a file and a directory")
		}
	}
	return nil
}

func pathProblem(path string) string {
	switch {
	case strings.HasPrefix(path, "/"):
		return "is an absolute path"
	case strings.ContainsRune(path, 0) || !utf8.ValidString(path):
		return "is not text"
	case len(path) > maxPathBytes:
		return "is a path of more than 3072 bytes"
	}
	for name := range strings.SplitSeq(path, "/") {
		switch {
		case name == "..":
			return "could lead out of the directory"
		case name == "" || name == ".":
			return `has an empty or "." element`
		case len(name) > maxNameBytes:
			return "has a name of more than 255 bytes"
		}
	}
	return ""
}

func badListing(path, problem string) error {
	return fault.New(fault.InvalidSpec, "the directory lists %.300q, which %s: rename it at the source, or leave it out with exclude", path, problem)
}
