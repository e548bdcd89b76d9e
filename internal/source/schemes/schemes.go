// Package schemes finds the source for a URI.
package schemes

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/web"
)

type scheme struct {
	open func(source.Config) (source.Source, error)
	name func(*url.URL) string
}

var known = map[string]scheme{
	"http":  {web.New, source.DefaultName},
	"https": {web.New, source.DefaultName},
}

// New returns the source for config.URI.
func New(config source.Config) (source.Source, error) {
	found, ok := known[config.URI.Scheme]
	if !ok {
		return nil, fault.New(fault.InvalidSpec, "the scheme %q is not supported; use one of %s",
			config.URI.Scheme, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
	}
	return found.open(config)
}

// DefaultName is the name that an item gets from its URI alone.
func DefaultName(uri *url.URL) string {
	if found, ok := known[uri.Scheme]; ok {
		return found.name(uri)
	}
	return source.DefaultName(uri)
}
