package revision

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/itemspec"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// Validate returns the errors in a spec that can be found without reading its sources or Secrets.
func (r *Resolver) Validate(spec *v1alpha1.JobCacheSpec) error {
	requests, err := Parse(spec, r.BaseURI)
	if err != nil {
		return err
	}
	var failures []error
	for _, request := range requests {
		if err := r.validateItem(request); fault.ReasonOf(err) == fault.InvalidSpec {
			failures = append(failures, fmt.Errorf("%s, item %q: %w", request.Field, request.Name, err))
		}
	}
	return itemspec.WorstFailure(failures)
}

func (r *Resolver) validateItem(request Request) error {
	uri := *request.URI
	if uri.Host == "" && request.location.Secret != "" &&
		slices.Contains([]string{"hdfs", "webhdfs", "swebhdfs"}, uri.Scheme) {
		uri.Host = "namenode.invalid" // The Secret's core-site.xml may name it.
	}
	config := source.Config{URI: &uri, Network: r.Network, Expected: request.expected()}
	if slices.Contains(source.AzureSchemes, uri.Scheme) && request.location.Secret != "" {
		config.Secret = source.Secret{azure.EndpointKey: []byte("storage.invalid")} // The Secret may name the account.
	}
	if request.ServiceAccount != "" {
		if err := r.Identity.Check(&uri); err != nil {
			return err
		}
	}
	// Creating a source parses its URI, and does not connect.
	from, err := schemes.New(config)
	if err != nil {
		return err
	}
	defer from.Close()
	web := uri.Scheme == "http" || uri.Scheme == "https"
	switch {
	case request.OnDemand && r.NoOnDemand:
		return errNoOnDemand
	case web && request.location.filtered():
		return errFilteredFile
	case !web && uri.Scheme != "oci" && strings.HasSuffix(uri.Path, "/"):
		// An OCI URI that ends in a slash may still be one file, if the artifact has only one.
		return request.checkDirectory()
	}
	return nil
}
