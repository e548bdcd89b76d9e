package revision

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/identity"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/addresses"
	"github.com/jobcache/jobcache/internal/itemspec"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

const concurrentItems = 32

// Resolver resolves a JobCache's items to their current versions.
type Resolver struct {
	Client kube.Client
	// Network must be used only through the method config, which confines it to the addresses that a tenant may reach.
	Network   *source.Network
	Addresses *addresses.Index
	Identity  *identity.Exchanger
	// BaseURI, Endpoints, Retention and StaleIfError are the chart's defaults.
	Endpoints    schemes.Endpoints
	BaseURI      string
	Retention    time.Duration
	StaleIfError time.Duration
	// NoOnDemand refuses items with that policy.
	NoOnDemand bool

	// NewAccess sets these.
	listings *listingCache
	proofs   *proofs
}

// checkResult is what one check found at a JobCache's sources.
type checkResult struct {
	record *Record
	// requests and failures have an element for each item. An item that failed is empty in record.
	requests []Request
	failures []error
	// listings are the packed listings of the record's directories, by digest.
	listings map[string][]byte
	// secrets is a fingerprint that changes whenever one of the items' Secrets or ServiceAccounts does.
	secrets string
}

// askHook runs ask, which asks one item's source. It may skip or cancel it. secrets is the finding's.
type askHook func(ctx context.Context, request *Request, secrets string, ask func(context.Context) error) error

// resolve resolves every item, through hook if that is set. An item's failure is in the result. The returned error is
// for an invalid spec or an unreadable Secret.
func (r *Resolver) resolve(
	ctx context.Context, jc *v1alpha1.JobCache, previous []Item, hook askHook,
) (checkResult, error) {
	requests, err := Parse(&jc.Spec, r.BaseURI)
	if err != nil {
		return checkResult{}, err
	}
	for i, request := range requests {
		if request.ServiceAccount == "" {
			requests[i].location.Endpoint = r.Endpoints.For(request.URI)
		}
	}
	all, fingerprint, err := r.allCredentials(ctx, jc.Namespace, requests)
	if err != nil {
		return checkResult{}, err
	}
	record := &Record{
		Format: format, Namespace: jc.Namespace, JobCache: jc.Name,
		MountPath: itemspec.MountPath(&jc.Spec), Retention: r.Retention, Items: make([]Item, len(requests)),
		WorkingDirLinks: jc.Spec.WorkingDirLinks,
	}
	if jc.Spec.Retention != nil {
		record.Retention = jc.Spec.Retention.Duration
	}

	packed := make([][]byte, len(requests))
	failures := make([]error, len(requests))
	var group errgroup.Group
	group.SetLimit(concurrentItems)
	for i, request := range requests {
		request.findPrevious(previous)
		request.findSameURI(previous)
		request.lastRevision = ObjectName(record.Owner(), jc.Status.Revision)
		group.Go(func() error {
			ask := func(ctx context.Context) (err error) {
				with := all[request.location.credentialsName()]
				record.Items[i], packed[i], err = r.resolveItem(ctx, jc.Namespace, request, with)
				return err
			}
			if hook == nil {
				failures[i] = request.failure(ask(ctx))
			} else {
				failures[i] = request.failure(hook(ctx, &request, fingerprint, ask))
			}
			return nil
		})
	}
	_ = group.Wait() // No item stops the others, so that the worst failure can be reported.

	found := checkResult{
		record: record, requests: requests, failures: failures, listings: map[string][]byte{}, secrets: fingerprint,
	}
	for i, item := range record.Items {
		if item.Directory != nil {
			found.listings[item.Directory.Digest] = packed[i]
		}
	}
	return found, nil
}

// failure names the item in an error, unless that is nil.
func (r *Request) failure(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("item %q (%s): %w", r.Name, source.Redact(r.URI), err)
}
