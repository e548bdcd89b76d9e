// Package schemes finds the source for a URI.
package schemes

import (
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/gcs"
	"github.com/jobcache/jobcache/internal/source/hdfs"
	"github.com/jobcache/jobcache/internal/source/hf"
	"github.com/jobcache/jobcache/internal/source/oci"
	"github.com/jobcache/jobcache/internal/source/s3"
	"github.com/jobcache/jobcache/internal/source/web"
	"github.com/jobcache/jobcache/internal/source/webhdfs"
)

// scheme is what the rest of jobcache needs to know of one kind of source. Only open is required.
type scheme struct {
	open func(source.Config) (source.Source, error)
	// name gives an item its default name. Without it, that is the last element of the URI's path.
	name func(*url.URL) string
	// immutable reports whether a URI names one version for ever. Without it, no URI does.
	immutable func(*url.URL) bool
	// hosts returns the servers that a URI and its Secret name. Without it, that is the URI's host.
	hosts func(*url.URL, source.Secret) []string
	// takeVersion moves a version from a URI's fragment into the URI, and returns the rest of the fragment.
	takeVersion func(uri *url.URL, fragment string) string
	// endpointKeys are the Secret's keys that name a server, if the chart can give this scheme a default one.
	endpointKeys []string
}

var (
	s3Scheme    = scheme{open: s3.New, immutable: s3.Immutable, hosts: s3Hosts, endpointKeys: s3.EndpointKeys}
	azureScheme = scheme{open: azure.New, name: azure.Name, immutable: azure.Immutable, hosts: azureHosts}
)

// known has a row for each scheme. A new source is a package beside this one, and a row here.
var known = map[string]scheme{
	"http":     {open: web.New},
	"https":    {open: web.New},
	"hdfs":     {open: hdfs.New, hosts: nameNodeHosts},
	"webhdfs":  {open: webhdfs.New, hosts: nameNodeHosts},
	"swebhdfs": {open: webhdfs.New, hosts: nameNodeHosts},
	"s3":       s3Scheme,
	"s3a":      s3Scheme,
	"gs":       {open: gcs.New, immutable: gcs.Immutable, hosts: gcsHosts, takeVersion: gcs.TakeGeneration},
	"az":       azureScheme,
	"abfs":     azureScheme,
	"abfss":    azureScheme,
	"wasb":     azureScheme,
	"wasbs":    azureScheme,
	"hf":       {open: hf.New, name: hf.Name, immutable: hf.Immutable, hosts: hubHosts, endpointKeys: []string{hf.EndpointKey}},
	"oci":      {open: oci.New, name: oci.Name, immutable: oci.Immutable},
}

// New returns the source for config.URI. It dials nothing, so it can also be used to validate a URI.
func New(config source.Config) (source.Source, error) {
	found, ok := known[config.URI.Scheme]
	if !ok {
		return nil, fault.New(fault.InvalidSpec, "the scheme %q is not supported; use one of %s",
			config.URI.Scheme, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
	}
	return found.open(config)
}

// Opener returns the function with which an agent opens the sources that the broker describes.
func Opener(network *source.Network) func(brokerapi.Access) (source.Source, error) {
	return func(access brokerapi.Access) (source.Source, error) {
		uri, _, err := source.ParseURI(access.URI, "")
		if err != nil {
			return nil, err
		}
		return New(source.Config{URI: uri, Secret: access.Secret, Expected: access.Expected, Network: network.For(access.Tenant)})
	}
}

// Immutable reports whether a URI names one version for ever: by a commit, a digest or a version id.
func Immutable(uri *url.URL) bool {
	immutable := known[uri.Scheme].immutable
	return immutable != nil && immutable(uri)
}

// DefaultName is the name that an item gets from its URI alone.
func DefaultName(uri *url.URL) string {
	if name := known[uri.Scheme].name; name != nil {
		return name(uri)
	}
	return source.DefaultName(uri)
}

// TakeVersion moves a version that follows a URI's # into the URI, and returns the rest of the fragment.
func TakeVersion(uri *url.URL, fragment string) string {
	if take := known[uri.Scheme].takeVersion; take != nil {
		return take(uri, fragment)
	}
	return fragment
}
