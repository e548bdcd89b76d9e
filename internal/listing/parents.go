package listing

import (
	"iter"
	"strings"
)

// NewParents yields the directories that path is in and previous is not, outermost first.
// A listing has a directory's files in a row, so along one it yields each directory once.
func NewParents(previous, path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range len(path) {
			if path[i] == '/' && !strings.HasPrefix(previous, path[:i+1]) && !yield(path[:i]) {
				return
			}
		}
	}
}
