package source

import (
	"strings"
	"unicode/utf8"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

// What Linux filesystems can hold, less room for the path of the cache or the mount.
const (
	maxNameBytes = 255
	maxPathBytes = 3072
)

// CheckListing passes sorted blobs on, and fails at the first that keeps them from all being files below one root:
// with fault.InvalidSpec for a path, and fault.TooLarge for their number. A packed blob's path is only a label.
func CheckListing(blobs listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		var check listingCheck
		for blob, err := range blobs {
			if err == nil {
				err = check.next(blob)
			}
			if !yield(blob, err) || err != nil {
				return
			}
		}
	}
}

type listingCheck struct {
	count int
	// prefixes ends with the last file's path. Before it are the files whose paths it begins with, shortest first.
	prefixes []string
}

func (c *listingCheck) next(blob content.Blob) error {
	if c.count++; c.count > content.MaxFiles {
		return fault.New(fault.TooLarge,
			"the directory has more than %d files, which is the limit: narrow it with include or exclude", content.MaxFiles)
	}
	if blob.Unpack {
		return nil
	}
	if problem := pathProblem(blob.Path); problem != "" {
		return badListing(blob.Path, problem)
	}
	for ; len(c.prefixes) > 0; c.prefixes = c.prefixes[:len(c.prefixes)-1] {
		earlier := c.prefixes[len(c.prefixes)-1]
		rest, extends := strings.CutPrefix(blob.Path, earlier)
		switch {
		case blob.Path < earlier:
			return badListing(blob.Path, "is out of order")
		case !extends:
			continue
		case rest == "":
			return badListing(earlier, "is listed twice")
		case rest[0] == '/':
			return badListing(earlier, "is both a file and a directory")
		}
		break
	}
	c.prefixes = append(c.prefixes, blob.Path)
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
	return fault.New(fault.InvalidSpec,
		"the directory lists %.300q, which %s: rename it at the source, or leave it out with exclude", path, problem)
}
