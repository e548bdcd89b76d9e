// Package schemes finds the source for a URI.
package schemes

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hdfs"
	"github.com/jobcache/jobcache/internal/source/hf"
	"github.com/jobcache/jobcache/internal/source/oci"
	"github.com/jobcache/jobcache/internal/source/s3"
	"github.com/jobcache/jobcache/internal/source/web"
	"github.com/jobcache/jobcache/internal/source/webhdfs"
)

type scheme struct {
	open func(source.Config) (source.Source, error)
	name func(*url.URL) string
}

var known = map[string]scheme{
	"http":     {web.New, source.DefaultName},
	"https":    {web.New, source.DefaultName},
	"hdfs":     {hdfs.New, source.DefaultName},
	"webhdfs":  {webhdfs.New, source.DefaultName},
	"swebhdfs": {webhdfs.New, source.DefaultName},
	"s3":       {s3.New, source.DefaultName},
	"s3a":      {s3.New, source.DefaultName},
	"hf":       {hf.New, hf.Name},
	"oci":      {oci.New, oci.Name},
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

// Open is New for an absolute URI that is still text.
func Open(uri string, secret source.Secret, expected source.Expected, network *source.Network) (source.Source, error) {
	parsed, _, err := source.ParseURI(uri, "")
	if err != nil {
		return nil, err
	}
	return New(source.Config{URI: parsed, Secret: secret, Expected: expected, Network: network})
}

// Immutable reports whether a URI names one version for ever: by a commit, a digest or a version id.
func Immutable(uri *url.URL) bool {
	switch uri.Scheme {
	case "hf":
		return hf.Immutable(uri)
	case "oci":
		return oci.Immutable(uri)
	case "s3", "s3a":
		return s3.Immutable(uri)
	}
	return false
}

// DefaultName is the name that an item gets from its URI alone.
func DefaultName(uri *url.URL) string {
	if found, ok := known[uri.Scheme]; ok {
		return found.name(uri)
	}
	return source.DefaultName(uri)
}
