package fetch

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// borrowedMark is a file in the scratch directory. It says that this try or an earlier one took bytes from peers.
const borrowedMark = "borrowed"

// shared is one try at an entry among peers.
type shared struct {
	*Fetcher
	entry   content.Entry
	staging *store.Staging
	origin  *origin
	offer   *peer.Offer
	result  store.Result
	// listing is nil until it is known. It is the origin's, or peerListing.
	listing, peerListing *listing.Listing
}

func (f *Fetcher) fetchShared(ctx context.Context, request brokerapi.AccessRequest, entry content.Entry, staging *store.Staging) (store.Result, error) {
	s := &shared{Fetcher: f, entry: entry, staging: staging, origin: f.reach(ctx, request, staging)}
	err := s.run(ctx, request.Claim)
	return s.result, err
}

func (s *shared) run(ctx context.Context, claim brokerapi.Claim) error {
	entry, staging := s.entry, s.staging
	defer func() { s.peerListing.Close() }()
	defer s.origin.close()
	err := s.offering(func() error { return s.borrow(ctx, claim) })
	if ctx.Err() != nil || !fault.ReasonOf(err).Is(fault.BadContent) && !errors.Is(err, download.ErrPeersDisagree) {
		return err
	}
	if _, missing := os.Stat(filepath.Join(staging.ScratchDir(), borrowedMark)); missing != nil {
		return err
	}
	// Only the origin's own bytes can show that an item is bad.
	log.FromContext(ctx).Info("Bytes from peers are bad, so the origin is asked", "key", entry.Key, "error", err)
	if err := fill.Discard(staging, staging.PackedDir()); err != nil {
		return err
	}
	return s.offering(func() error { return s.fill(ctx, nil, s.origin) })
}

// offering lets other nodes follow what work fetches.
func (s *shared) offering(work func() error) (err error) {
	if s.offer, err = s.Peers.Offer(s.entry, s.staging); err != nil {
		return err
	}
	defer func() { s.offer.End(err) }()
	return work()
}

// borrow fills the entry from peers, and from the origin as far as they fail.
func (s *shared) borrow(ctx context.Context, claim brokerapi.Claim) error {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	group := s.offer.Join(ctx, claim, s.entry.Kind, func(bytes int64) {
		s.staging.FetchedFromPeer(bytes)
		s.Metrics.ReceivedFromPeer(bytes)
	})
	try := func(peers download.Peers, from source.Opener) error {
		if err := s.learnListing(ctx, group); err != nil {
			return err
		}
		if group.Empty() {
			return s.fill(ctx, nil, from)
		}
		if err := os.WriteFile(filepath.Join(s.staging.ScratchDir(), borrowedMark), nil, 0o600); err != nil {
			return err
		}
		return s.fill(ctx, peers, from)
	}
	return outlastDoubt(ctx, group, s.Peers.Beat, try(group, s.origin), try)
}

// learnListing takes the broker's, or a peer's if the broker has none or must list the source anew.
func (s *shared) learnListing(ctx context.Context, group *peer.Group) error {
	if s.listing != nil {
		return nil
	}
	select {
	case <-s.origin.answered:
		s.listing = s.origin.listing
	case <-time.After(s.Peers.Beat):
	}
	if s.listing == nil && !group.Empty() {
		if files, err := group.Listing(ctx, listingDir(s.staging)); err == nil {
			s.listing, s.peerListing = files, files
		}
	}
	if s.listing == nil {
		if <-s.origin.answered; s.origin.err != nil {
			return s.origin.err
		}
		s.listing = s.origin.listing
	}
	return nil
}

func (s *shared) fill(ctx context.Context, peers download.Peers, from source.Opener) error {
	if s.entry.Kind == content.Directory {
		if err := s.staging.ReserveListing(s.listing.Reader().Size()); err != nil {
			return err
		}
		if err := s.offer.KeepListing(s.listing); err != nil {
			return err
		}
	}
	sharing := fill.Sharing{Peers: peers, Shelf: s.offer.Shelf, Fits: s.staging.Fits}
	summary, err := fill.Run(ctx, offered{counted{s.staging, s.Metrics}, s.offer}, s.entry, s.listing.Blobs(), from, sharing)
	s.result = store.Result{Size: summary.Size, Digest: summary.Digest}
	if known, ok := errors.AsType[shut](err); ok {
		return known.cause
	}
	return err
}

// offered tells the nodes that follow a fill of its progress.
type offered struct {
	counted
	offer *peer.Offer
}

func (o offered) Fetched(bytes int64) {
	o.counted.Fetched(bytes)
	o.offer.Progressed()
}

// MustPause is false while another node follows the fill, since a pod there may be waiting for it.
func (o offered) MustPause() bool { return o.counted.MustPause() && !o.offer.Followed() }
