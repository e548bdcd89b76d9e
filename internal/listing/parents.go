package listing

import (
	"iter"
	"strings"
)

// NewParents yields the parent directories of path that are not parents of previous, outermost first. A directory's
// files are adjacent in a listing, so calling it for each path and its predecessor yields each directory once.
func NewParents(previous, path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range len(path) {
			if path[i] == '/' && !strings.HasPrefix(previous, path[:i+1]) && !yield(path[:i]) {
				return
			}
		}
	}
}
