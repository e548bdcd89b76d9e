// Package fill makes an entry: it lays downloaded blobs out as a file, an unpacked archive or a directory,
// and writes the manifest.
package fill

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

// Filler fills the entries of a node.
type Filler struct {
	Broker  Broker
	Open    origin.Opener
	Budget  *budget.Budget
	Metrics *metrics.Metrics
	// Peers is nil if they are turned off.
	Peers *peer.Node
	// Rejected, if set, is told of an entry whose bytes have turned out to be bad. Pods may have read them.
	Rejected func(key content.Key, cause error)

	// progress has the *Progress of each entry that is being filled, or was streamed a short while ago, by key.
	progress sync.Map
}

// For returns the function that fills a claim's entries.
func (f *Filler) For(claim brokerapi.Claim) store.FillFunc {
	return func(ctx context.Context, entry content.Entry, staging *store.Staging) (store.Result, error) {
		logger := log.FromContext(ctx).WithValues("namespace", claim.Namespace, "jobCache", claim.JobCache, "uri", entry.URI)
		ctx = log.IntoContext(ctx, logger)
		a := &attempt{Filler: f, entry: entry, staging: staging, access: f.newAccess(claim, entry.Key)}
		if entry.OnDemand {
			return a.saveListingAsData(ctx)
		}
		a.user, a.meter = &budget.User{Tenant: claim.Namespace}, stage.NewMeter(f.Metrics.Spent)
		defer a.followPriority(ctx)()
		defer f.Budget.CPU.Join(a.user)()
		start := time.Now()
		result, err := a.run(ctx)
		if err == nil && entry.Kind != content.File {
			result.Warning = bytecodeWarning(staging.DataPath())
		}
		if ctx.Err() == nil {
			f.Metrics.Fetched(time.Since(start), err)
			logger.Info("Fetch ended", "key", entry.Key, "took", time.Since(start).String(), "error", err)
		}
		return result, err
	}
}

// attempt is one try at one entry.
type attempt struct {
	*Filler
	entry   content.Entry
	staging *store.Staging
	access  *access
	user    *budget.User
	// meter is for the downloads.
	meter *stage.Meter
	// offer is the latest, or nil.
	offer atomic.Pointer[peer.Offer]
	// onReceive, if set, is called whenever bytes come.
	onReceive atomic.Pointer[func()]
	// recordedManifest is the digest of the entry's manifest, if the controller has one.
	recordedManifest string
	// unversioned is the layout's.
	unversioned bool
}

// followPriority keeps the fill's priority up to date as pods come and go, until stop is called.
func (a *attempt) followPriority(ctx context.Context) (stop func()) {
	const interval = 200 * time.Millisecond
	update := func() {
		offer := a.offer.Load()
		podWaits := a.staging.PodWaits() && (a.staging.PodIsPending() || !a.readersWaitElsewhere(a.user.Tenant, a.entry.Key))
		a.user.Background.Store(!podWaits && (offer == nil || !offer.Awaited()))
	}
	update()
	ctx, stop = context.WithCancel(ctx)
	go func() {
		for clock.Sleep(ctx, interval) == nil {
			update()
		}
	}()
	return stop
}

func (a *attempt) newLayout() *layout {
	l := newLayout(a.staging, a.entry, a.Budget, a.Metrics.Spent)
	l.downloader.Meter, l.streamed = a.meter, a.staging.Streamed
	return l
}

// usedPeersFile is in the scratch directory if this try or an earlier one took bytes from peers.
const usedPeersFile = "borrowed"

func (a *attempt) usedPeers() bool {
	_, err := os.Stat(filepath.Join(a.staging.ScratchDir(), usedPeersFile))
	return err == nil
}

func (a *attempt) run(ctx context.Context) (store.Result, error) {
	result, err := a.fromBlobs(ctx, brokerapi.Published)
	defer func() {
		if errors.Is(err, errStoredChecksum) {
			a.reject(err)
		}
	}()
	if ctx.Err() != nil || a.Peers == nil {
		return result, err
	}
	if a.usedPeers() && (fault.Is(err, fault.BadContent) || errors.Is(err, download.ErrPeersDisagree)) {
		// Only the origin's own bytes can show that an item is bad.
		log.FromContext(ctx).Info("Bytes from peers are bad, so the origin is asked", "error", err)
		a.reject(fmt.Errorf("they came from another node: %w", err))
		if err := a.discard(); err != nil {
			return result, err
		}
		result, err = a.fromBlobs(ctx, brokerapi.NoPeers)
	}
	unpacked := a.entry.Kind == content.Archive || errors.As(err, new(archiveError))
	// A source with no versions shows a change only through the checksum or, if there is none, through the manifest.
	gone := fault.Is(err, fault.AsksPeers) || fault.ReasonOf(err) == fault.ChecksumMismatch
	if unpacked && gone && a.recordedManifest != "" {
		return a.fromUnpacked(ctx, err, nil)
	}
	if unpacked && err == nil && a.unversioned && a.recordedManifest != "" && a.recordedManifest != result.ManifestDigest {
		return a.fromUnpacked(ctx, source.Changed("another node has other files"), &result)
	}
	return result, err
}

// reject takes this try's bytes away from the pods that stream them.
func (a *attempt) reject(cause error) {
	a.replaceProgress(nil)
	if a.Rejected != nil {
		a.Rejected(a.entry.Key, cause)
	}
}

// fromBlobs makes the entry out of its blobs as they were published, and lets other nodes follow.
func (a *attempt) fromBlobs(ctx context.Context, want brokerapi.Want) (result store.Result, err error) {
	l, resumed := a.newLayout(), a.usedPeers()
	var offer *peer.Offer
	var peers *peer.Client
	if a.Peers != nil {
		if offer, err = a.Peers.Offer(a.entry.Key, a.staging, a.wantForPeer); err != nil {
			return result, err
		}
		defer func() { offer.End(err) }()
		a.offer.Store(offer)
		peers = a.newClient(ctx, want, offer)
		defer peers.Close()
		defer func() { a.recordedManifest = peers.ManifestDigest() }()
		l.offered, l.downloader.Peers = offer.Blobs, peers
		if !peers.Exhausted() || peers.TransientError() != nil {
			if err := os.WriteFile(filepath.Join(a.staging.ScratchDir(), usedPeersFile), nil, 0o600); err != nil {
				return result, err
			}
		}
	}
	l.downloader.Origin = a.newOrigin(offer)
	defer l.downloader.Origin.Close()

	var files *listing.Listing
	err = l.downloader.Try(ctx, func() (err error) {
		files, err = peers.Listing(ctx, a.listingDir())
		return err
	}, func() (err error) {
		files, err = a.access.listing(ctx, a.listingDir())
		return err
	})
	if err != nil {
		return result, err
	}
	defer files.Close()
	if offer != nil && a.entry.Kind == content.Directory {
		if err := a.saveListing(files, filepath.Join(a.staging.MetaDir(), peer.ListingFile)); err != nil {
			return result, err
		}
		offer.PublishListing()
	}
	defer a.allowReaders(l, files)()
	result, err = l.run(ctx, files.Blobs())
	a.unversioned = l.unversioned
	if err == nil && peers != nil && peers.Contradicts(result.ManifestDigest, resumed) {
		err = download.ErrPeersDisagree
	}
	return result, err
}

// newOrigin takes a nil offer if peers are turned off.
func (a *attempt) newOrigin(offer *peer.Offer) *origin.Origin {
	followed := func() bool { return offer != nil && offer.Followed() }
	return origin.New(origin.Config{
		Connect: a.access.connect, Timeouts: origin.DefaultTimeouts(),
		Budget: a.Budget, User: a.user, Connections: a.connections(), Meter: a.meter, Followed: followed,
		Received: func(bytes int64) {
			a.received()
			a.staging.Fetched(bytes)
			a.Metrics.Received(bytes)
			if offer != nil {
				offer.Progressed()
			}
		},
		// A pod may be waiting on a node that follows this one.
		MustPause: func() bool { return a.staging.MustPause() && !followed() },
	})
}

// connections returns how many a fill begins with at the origin. A directory's files may be small, and then need more.
// A follower has twice as many, so that it asks for all that the node before it is getting.
func (a *attempt) connections() int {
	if a.entry.Kind == content.Directory {
		return 2 * origin.DefaultConnections
	}
	return origin.DefaultConnections
}

func (a *attempt) newClient(ctx context.Context, want brokerapi.Want, offer *peer.Offer) *peer.Client {
	return a.Peers.NewClient(ctx, peer.Options{
		Request: a.access.request, Want: want, Offer: offer, MetaDir: a.staging.MetaDir(),
		User: a.user, Connections: 2 * a.connections(), Meter: a.meter,
		Received: func(bytes int64) {
			a.received()
			a.staging.FetchedFromPeer(bytes)
			a.Metrics.ReceivedFromPeer(bytes)
		},
	})
}

// discard removes all that has been fetched, so that the next try resumes none of it.
func (a *attempt) discard() error {
	staging := a.staging
	return errors.Join(
		os.RemoveAll(staging.DataPath()), os.RemoveAll(staging.PackedDir()),
		os.RemoveAll(filepath.Join(staging.MetaDir(), manifest.RecordsFile)),
		os.RemoveAll(staging.ScratchDir()), os.Mkdir(staging.ScratchDir(), 0o700),
	)
}

// saveListingAsData fills an on-demand entry. Its pages come as they are read.
func (a *attempt) saveListingAsData(ctx context.Context) (result store.Result, err error) {
	files, err := a.access.listing(ctx, a.listingDir())
	if err != nil {
		return result, err
	}
	defer files.Close()
	if err := a.saveListing(files, a.staging.DataPath()); err != nil {
		return result, err
	}
	result.ManifestDigest, err = a.newLayout().writeManifest(ctx)
	return result, err
}

func (a *attempt) saveListing(files *listing.Listing, path string) error {
	if err := a.staging.ReserveListing(files.Reader().Size()); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	return files.Save(file)
}

// listingDir is where a listing waits until it is saved with the entry. It reserves room for both copies.
func (a *attempt) listingDir() *spill.Dir {
	dir := spill.Unnamed(a.staging.MetaDir())
	dir.Growing = func(total int64) error { return a.staging.ReserveListing(2 * total) }
	return dir
}
