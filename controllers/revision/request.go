package revision

import (
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/itemspec"
)

// Request is an item of a spec that is to be resolved, with what the last check found for it.
type Request struct {
	itemspec.Item

	location Location
	// previous is what the last check found for an HTTP item, or nil.
	previous *Item
	// sameURI is what the last check found under this name and URI, at any source. It is zero if there was nothing.
	sameURI Item
	// lastRevision names the object of the revision that sameURI is from.
	lastRevision string
}

// Parse returns a request for each of a spec's items, files first. With an error it still returns the valid ones.
func Parse(spec *v1alpha1.JobCacheSpec, defaultBaseURI string) ([]Request, error) {
	items, err := itemspec.Parse(spec, defaultBaseURI)
	requests := make([]Request, len(items))
	for i, item := range items {
		location := Location{
			URI: item.URI.String(), Secret: item.Secret, ServiceAccount: item.ServiceAccount,
			Include: item.Include, Exclude: item.Exclude,
		}
		requests[i] = Request{Item: item, location: location}
	}
	return requests, err
}
