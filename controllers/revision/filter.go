package revision

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/jobcache/jobcache/internal/fault"
)

// filter returns the test that a directory's files must pass.
func (l Location) filter() (func(path string) bool, error) {
	include, err := parsePatterns("include", l.Include)
	if err != nil {
		return nil, err
	}
	exclude, err := parsePatterns("exclude", l.Exclude)
	if err != nil {
		return nil, err
	}
	return func(file string) bool { return (len(include) == 0 || include.match(file)) && !exclude.match(file) }, nil
}

// excluded returns the test of a directory that exclude leaves out whole. With a "!" there is none, as that may take back any part.
func (l Location) excluded() func(dir string) bool {
	exclude, err := parsePatterns("exclude", l.Exclude)
	if err != nil || slices.ContainsFunc(exclude, func(p pattern) bool { return p.negated }) {
		return nil
	}
	return func(dir string) bool {
		return slices.ContainsFunc(exclude, func(p pattern) bool { return doublestar.MatchUnvalidated(p.glob, dir) })
	}
}

func (l Location) filtered() bool { return len(l.Include)+len(l.Exclude) > 0 }

// pattern is one line of a gitignore file, as a glob over whole paths.
type pattern struct {
	glob                     string
	negated, onlyDirectories bool
}

type patterns []pattern

// literalBraces escapes what is special to doublestar and not to git, unless it is escaped already.
var literalBraces = strings.NewReplacer(`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, `{`, `\{`, `}`, `\}`)

func parsePatterns(field string, lines []string) (patterns, error) {
	parsed := make(patterns, len(lines))
	for i, line := range lines {
		p := &parsed[i]
		glob := literalBraces.Replace(strings.TrimSpace(line))
		glob, p.negated = strings.CutPrefix(glob, "!")
		glob, p.onlyDirectories = strings.CutSuffix(glob, "/")
		if glob == "" || !doublestar.ValidatePattern(glob) {
			return nil, fault.New(fault.InvalidSpec, "%s[%d], %q, is not a gitignore pattern; write one such as *.json or docs/", field, i, line)
		}
		if !strings.Contains(glob, "/") {
			glob = "**/" + glob
		}
		if strings.HasSuffix(glob, "/**") {
			glob += "/*" // what is inside, and not the directory itself
		}
		p.glob = strings.TrimPrefix(strings.TrimPrefix(glob, "./"), "/")
	}
	return parsed, nil
}

// match goes by the last pattern that names the file, else by the last that names its nearest
// directory. So, as in git's sparse checkouts, "!" can take back a part of a directory.
func (ps patterns) match(file string) bool {
	for name := file; len(ps) > 0 && name != "." && name != "/"; name = path.Dir(name) {
		for _, p := range slices.Backward(ps) {
			if (name != file || !p.onlyDirectories) && doublestar.MatchUnvalidated(p.glob, name) {
				return !p.negated
			}
		}
	}
	return false
}
