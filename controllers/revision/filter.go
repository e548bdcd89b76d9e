package revision

import (
	"path"
	"strings"

	"github.com/go-git/go-git/v5/plumbing/format/gitignore"

	"github.com/jobcache/jobcache/internal/fault"
)

// filter returns the test that a directory's files must pass.
func (l Location) filter() (func(path string) bool, error) {
	include, err := matcher("include", l.Include)
	if err != nil {
		return nil, err
	}
	exclude, err := matcher("exclude", l.Exclude)
	if err != nil {
		return nil, err
	}
	return func(file string) bool {
		elements := strings.Split(file, "/")
		return (len(l.Include) == 0 || include.Match(elements, false)) && !exclude.Match(elements, false)
	}, nil
}

func (l Location) filtered() bool { return len(l.Include)+len(l.Exclude) > 0 }

func matcher(field string, lines []string) (gitignore.Matcher, error) {
	patterns := make([]gitignore.Pattern, len(lines))
	for i, line := range lines {
		// gitignore negates a class with "!", and Go with "^".
		pattern := strings.ReplaceAll(strings.TrimSpace(line), "[!", "[^")
		if rest, relative := strings.CutPrefix(pattern, "./"); relative {
			pattern = "/" + rest
		}
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" {
			return nil, fault.New(fault.InvalidSpec, "%s[%d], %q, is not a gitignore pattern; write one such as *.json or docs/", field, i, line)
		}
		patterns[i] = gitignore.ParsePattern(pattern, nil)
	}
	return gitignore.NewMatcher(patterns), nil
}
