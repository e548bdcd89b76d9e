package peer

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

const (
	// listingName is a directory's pinned listing, in its MetaDir.
	listingName = "listing.zst"

	// An offer holds an index of an entry's hashes. Unused ones go after offerLinger, or sooner past these bounds.
	offerLinger    = 30 * time.Second
	maxOffers      = 256
	maxOfferMemory = 32 << 20
)

// Offer is an entry as other nodes see it.
type Offer struct {
	node *Node
	key  content.Key
	// The fields up to err are set before loaded closes.
	loaded chan struct{}
	Shelf  *fill.Shelf
	meta   *os.Root
	err    error

	// listed closes once the listing is on disk, or never will be.
	listed     chan struct{}
	markListed func()
	// ticket is the fill's place in line, or 0 if it waits for no peer.
	ticket   atomic.Uint64
	progress atomic.Uint64

	// users, which include the fill, and lastUse belong to node.mu.
	users   int
	lastUse time.Time
}

func (n *Node) newOffer(key content.Key) *Offer {
	o := &Offer{node: n, key: key, loaded: make(chan struct{}), listed: make(chan struct{})}
	o.markListed = sync.OnceFunc(func() { close(o.listed) })
	return o
}

// Offer lets other nodes follow a fill. Call End when that has ended.
func (n *Node) Offer(entry content.Entry, staging *store.Staging) (*Offer, error) {
	o := n.newOffer(entry.Key)
	shelf, err := fill.NewShelf(entry.Kind, staging.DataPath(), staging.PackedDir())
	if o.load(shelf, staging.MetaDir(), err); o.err != nil {
		return nil, o.err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if earlier := n.offers[o.key]; earlier != nil {
		earlier.withdrawLocked()
	}
	n.offers[o.key], o.users = o, 1
	n.trimOffersLocked()
	return o, nil
}

func (o *Offer) load(shelf *fill.Shelf, metaDir string, err error) {
	defer close(o.loaded)
	if o.Shelf, o.err = shelf, err; err != nil {
		return
	}
	if o.meta, o.err = os.OpenRoot(metaDir); o.err != nil {
		o.err = errors.Join(o.err, shelf.Close())
	}
}

// KeepListing stores a directory's packed listing, which the controller may lose.
func (o *Offer) KeepListing(files *listing.Listing) error {
	defer o.markListed()
	file, err := o.meta.OpenFile(listingName, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	return files.Save(file)
}

// Progressed tells those who wait that the fill is advancing.
func (o *Offer) Progressed() { o.progress.Add(1) }

// Followed reports whether another node is downloading the entry from this one.
func (o *Offer) Followed() bool {
	o.node.mu.Lock()
	defer o.node.mu.Unlock()
	return o.node.borrowers[o.key] > 0
}

// End says how the fill ended. The offer of one that went well serves on through the commit.
func (o *Offer) End(err error) {
	o.Shelf.Seal()
	o.markListed()
	o.ticket.Store(0)
	if err != nil {
		o.node.mu.Lock()
		o.withdrawLocked()
		o.node.mu.Unlock()
	}
	o.release()
}

// use returns the offer of an entry that is being filled or is whole, or nil. The caller releases it.
func (n *Node) use(key content.Key) *Offer {
	n.mu.Lock()
	defer n.mu.Unlock()
	o := n.offers[key]
	if o == nil {
		whole, ok := n.store.Files(key)
		if !ok {
			return nil
		}
		n.trimOffersLocked()
		o = n.newOffer(key)
		n.offers[key] = o
		o.markListed()
		go func() {
			shelf, err := fill.LoadShelf(whole.Entry.Kind, whole.DataPath, whole.MetaDir, whole.PackedDir)
			o.load(shelf, whole.MetaDir, err)
		}()
	}
	o.users++
	return o
}

func (o *Offer) release() {
	o.node.mu.Lock()
	defer o.node.mu.Unlock()
	o.users--
	o.lastUse = time.Now()
}

func (o *Offer) withdrawLocked() {
	if o.node.offers[o.key] != o {
		return
	}
	delete(o.node.offers, o.key)
	go func() {
		if <-o.loaded; o.err == nil {
			_, _ = o.Shelf.Close(), o.meta.Close() // They were only read.
		}
	}()
}

func (n *Node) trimOffersLocked() {
	unused := slices.DeleteFunc(slices.Collect(maps.Values(n.offers)), func(o *Offer) bool { return o.users > 0 })
	slices.SortFunc(unused, func(a, b *Offer) int { return b.lastUse.Compare(a.lastUse) })
	memory := 0
	for i, o := range unused {
		select {
		case <-o.loaded:
		default:
			continue
		}
		if o.err == nil {
			memory += o.Shelf.Memory()
		}
		if o.err == nil && i < maxOffers && memory <= maxOfferMemory && time.Since(o.lastUse) < offerLinger {
			continue
		}
		// One that is being committed could not be loaded again.
		if snapshot, _ := n.store.Snapshot(o.key); snapshot.State != store.Fetching {
			o.withdrawLocked()
		}
	}
}
