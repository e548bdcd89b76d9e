package fill

import (
	"context"
	"io"

	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// Broker says how to reach an entry's source.
type Broker interface {
	Access(context.Context, brokerapi.AccessRequest) (brokerapi.Access, error)
	Listing(context.Context, brokerapi.AccessRequest) (io.ReadCloser, error)
}

// access gets one entry's credentials and listing from the broker. A node that peers serve never asks for them.
type access struct {
	filler  *Filler
	request brokerapi.AccessRequest
	// unused is an answer that came with the listing, and saves the first connect a call.
	unused *brokerapi.Access
}

func (f *Filler) newAccess(claim brokerapi.Claim, key content.Key) *access {
	return &access{filler: f, request: brokerapi.AccessRequest{Claim: claim, Key: key, Streams: true}}
}

// connect is origin.Config's.
func (a *access) connect(ctx context.Context, _ bool) (*origin.Session, error) {
	answer := a.unused
	a.unused = nil
	if answer == nil {
		fresh, err := a.filler.Broker.Access(ctx, a.request)
		if err != nil {
			return nil, abandonedIfWithdrawn(err)
		}
		answer = &fresh
	}
	return a.filler.Open.Session(*answer)
}

// listing returns the entry's blobs. The caller closes it.
func (a *access) listing(ctx context.Context, dir *spill.Dir) (*listing.Listing, error) {
	answer, err := a.filler.Broker.Access(ctx, a.request)
	if err != nil {
		return nil, abandonedIfWithdrawn(err)
	}
	a.unused = &answer
	if answer.ListingDigest == "" {
		return listing.FromBytes(answer.Listing, ""), nil
	}
	ctx, cancel := context.WithTimeout(ctx, brokerapi.ListingTimeout)
	defer cancel()
	body, err := a.filler.Broker.Listing(ctx, a.request)
	if err != nil {
		return nil, abandonedIfWithdrawn(err)
	}
	defer body.Close()
	files, err := listing.Receive(dir, body, answer.ListingDigest)
	if fault.ReasonOf(err) == fault.Internal {
		err = fault.New(fault.ControllerUnavailable, "receiving the listing: %w", err)
	}
	return files, err
}

// abandonedIfWithdrawn keeps an error about the pod that began a fill from the other pods that wait for the entry.
func abandonedIfWithdrawn(err error) error {
	if brokerapi.Withdrawn(err) {
		return fault.New(fault.Abandoned, "the pod or prefetch that began this download no longer needs it, so it is tried again")
	}
	return err
}
