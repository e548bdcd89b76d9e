// Package pathfilter applies an item's include and exclude, which are gitignore patterns, to the paths in a directory.
package pathfilter

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/jobcache/jobcache/internal/fault"
)

// Filter chooses among a directory's files. The zero value keeps them all.
type Filter struct {
	// Include and Exclude are the patterns as the user wrote them.
	Include, Exclude []string

	include, exclude patterns
}

// New parses the patterns. It fails with fault.InvalidSpec if one is malformed.
func New(include, exclude []string) (Filter, error) {
	filter := Filter{Include: include, Exclude: exclude}
	var err error
	if filter.include, err = parsePatterns("include", include); err != nil {
		return Filter{}, err
	}
	if filter.exclude, err = parsePatterns("exclude", exclude); err != nil {
		return Filter{}, err
	}
	return filter, nil
}

// Empty reports whether the filter has no pattern.
func (f Filter) Empty() bool { return len(f.include)+len(f.exclude) == 0 }

// Keeps reports whether a file is wanted.
func (f Filter) Keeps(file string) bool {
	return (len(f.include) == 0 || f.include.match(file, false)) && !f.exclude.match(file, false)
}

// Excludes reports whether an exclude pattern matches a directory, so that a source need not list it. It is always
// false if one of those patterns starts with "!", because that pattern could bring back any file in the directory.
func (f Filter) Excludes(dir string) bool {
	negates := slices.ContainsFunc(f.exclude, func(p pattern) bool { return p.negated })
	return !negates && slices.ContainsFunc(f.exclude, func(p pattern) bool { return p.matches(dir) })
}

// Below reports whether all files below a directory are kept, or none is, whatever their names. The root is ".".
// Both results are false if that depends on the names.
func (f Filter) Below(dir string) (all, none bool) {
	allIncluded, noneIncluded := true, false
	if len(f.include) > 0 {
		allIncluded, noneIncluded = f.include.matchBelow(dir)
	}
	allExcluded, noneExcluded := f.exclude.matchBelow(dir)
	return allIncluded && noneExcluded, noneIncluded || allExcluded
}

// pattern is one line of a gitignore file, as a glob over whole paths.
type pattern struct {
	glob                     string
	negated, onlyDirectories bool
}

func (p pattern) matches(name string) bool { return doublestar.MatchUnvalidated(p.glob, name) }

// mayMatchBelow reports whether the pattern could match something inside dir.
func (p pattern) mayMatchBelow(dir string) bool {
	if dir == "." {
		return true
	}
	globs := strings.Split(p.glob, "/")
	for name := range strings.SplitSeq(dir, "/") {
		if globs[0] == "**" {
			return true
		}
		if len(globs) == 1 || !doublestar.MatchUnvalidated(globs[0], name) {
			return false
		}
		globs = globs[1:]
	}
	return true
}

type patterns []pattern

// literalBraces escapes the braces that are not yet escaped, because they are special to doublestar but not to git.
var literalBraces = strings.NewReplacer(`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, `{`, `\{`, `}`, `\}`)

func parsePatterns(field string, lines []string) (patterns, error) {
	parsed := make(patterns, len(lines))
	for i, line := range lines {
		p := &parsed[i]
		glob := literalBraces.Replace(strings.TrimSpace(line))
		glob, p.negated = strings.CutPrefix(glob, "!")
		glob, p.onlyDirectories = strings.CutSuffix(glob, "/")
		if glob == "" || !doublestar.ValidatePattern(glob) {
			return nil, fault.New(fault.InvalidSpec,
				"%s[%d], %q, is not a gitignore pattern; write one such as *.json or docs/", field, i, line)
		}
		if !strings.Contains(glob, "/") {
			glob = "**/" + glob
		}
		if strings.HasSuffix(glob, "/**") {
			glob += "/*" // This matches what is inside, and not the directory itself.
		}
		p.glob = strings.TrimPrefix(strings.TrimPrefix(glob, "./"), "/")
	}
	return parsed, nil
}

// match lets the last pattern that matches the path decide. If none does, it tries each parent directory in turn. So
// "!" can make an exception for a part of a directory, as it can in git's sparse checkouts.
func (ps patterns) match(name string, isDir bool) bool {
	for ; len(ps) > 0 && name != "." && name != "/"; name, isDir = path.Dir(name), true {
		for _, p := range slices.Backward(ps) {
			if (isDir || !p.onlyDirectories) && p.matches(name) {
				return !p.negated
			}
		}
	}
	return false
}

// matchBelow reports whether all files below dir match, or none does. The files get the same result as the directory,
// unless a pattern with the opposite effect could match one of them.
func (ps patterns) matchBelow(dir string) (all, none bool) {
	matched := ps.match(dir, true)
	if slices.ContainsFunc(ps, func(p pattern) bool { return p.negated == matched && p.mayMatchBelow(dir) }) {
		return false, false
	}
	return matched, !matched
}
