package fetch

import (
	"context"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// access gets an entry's credentials and its listing from the broker. The caller closes the listing.
func (f *Fetcher) access(ctx context.Context, request brokerapi.AccessRequest, staging *store.Staging) (brokerapi.Access, *listing.Listing, error) {
	access, err := whilePending(func() (brokerapi.Access, error) { return f.Broker.Access(ctx, request) })
	if err != nil {
		return access, nil, err
	}
	if access.ListingDigest == "" {
		return access, listing.FromBytes(access.Listing, ""), nil
	}
	files, err := whilePending(func() (*listing.Listing, error) {
		ctx, cancel := context.WithTimeout(ctx, brokerapi.ListingTimeout)
		defer cancel()
		body, err := f.Broker.Listing(ctx, request)
		if err != nil {
			return nil, err
		}
		defer body.Close()
		return listing.Receive(listingDir(staging), body, access.ListingDigest)
	})
	return access, files, err
}

// listingDir is where a listing waits until it is saved with the entry. It reserves room for both copies.
func listingDir(staging *store.Staging) *spill.Dir {
	dir := spill.Unnamed(staging.MetaDir())
	dir.Growing = func(total int64) error { return staging.ReserveListing(2 * total) }
	return dir
}

// whilePending repeats a call to the broker until it has an answer.
func whilePending[T any](call func() (T, error)) (T, error) {
	for {
		answer, err := call()
		switch fault.ReasonOf(err) {
		case brokerapi.Pending:
		case brokerapi.ClaimEnded, brokerapi.Superseded:
			// That concerns the pod that began the fill. Others that wait for the entry must only try again.
			return answer, fault.New(fault.Abandoned, "the pod or prefetch that began this download no longer needs it; it will be tried again")
		case fault.Internal:
			return answer, fault.New(fault.ControllerUnavailable, "%w; it will be tried again", err)
		default:
			return answer, err
		}
	}
}
