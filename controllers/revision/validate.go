package revision

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

// Validate returns what makes a spec invalid whatever its sources and Secrets hold. It reads none of them.
func (r *Resolver) Validate(spec *v1alpha1.JobCacheSpec) error {
	requests, err := Parse(spec, r.BaseURI)
	if err != nil {
		return err
	}
	var failures []error
	for _, request := range requests {
		if err := r.validateItem(request); fault.ReasonOf(err) == fault.InvalidSpec {
			failures = append(failures, fmt.Errorf("%s, item %q: %w", request.field, request.Name, err))
		}
	}
	return worst(failures)
}

func (r *Resolver) validateItem(request Request) error {
	uri := *request.uri
	if uri.Host == "" && request.location.Secret != "" && slices.Contains([]string{"hdfs", "webhdfs", "swebhdfs"}, uri.Scheme) {
		uri.Host = "namenode.invalid" // The Secret's core-site.xml may name it.
	}
	// Making a source parses its URI, and dials nothing.
	from, err := schemes.New(source.Config{URI: &uri, Network: r.Network, Expected: request.expected()})
	if err != nil {
		return err
	}
	defer from.Close()
	web := uri.Scheme == "http" || uri.Scheme == "https"
	switch {
	case request.onDemand && r.NoOnDemand:
		return errNoOnDemand
	case web && request.location.filtered():
		return errFilteredFile
	case !web && uri.Scheme != "oci" && strings.HasSuffix(uri.Path, "/"): // An artifact of one file stands for that file.
		return request.checkDirectory()
	}
	return nil
}
