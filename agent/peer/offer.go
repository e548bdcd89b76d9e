package peer

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/peercert"
)

// Offer is an entry that other nodes can follow while this node fills it.
type Offer struct {
	// Blobs is where the fill puts each download as it begins.
	Blobs *blob.Index

	node *Node
	key  content.Key
	want func(ctx context.Context, name string, index int)
	// home has the entry's data. The directories are kept open because the commit renames them.
	home, packed, meta *os.Root
	dataName           string
	// listed closes once the ListingFile is there, or never will be.
	listed     chan struct{}
	listedOnce sync.Once
	// ticket is the fill's place in line, or 0 if it waits for no peer.
	ticket atomic.Uint64
	// permit lets this node sign hashes. It is set once the controller has sent the node to the origin.
	permit   atomic.Pointer[peercert.Permit]
	progress atomic.Uint64
	// lastAwaited is when the last request came for which a pod waits.
	lastAwaited atomic.Pointer[time.Time]
}

// Offer lets other nodes follow a fill. Call End when that has ended.
// want is called for each piece that a pod on one of them waits to read, with a context that ends when it no longer does.
func (n *Node) Offer(
	key content.Key, staging *store.Staging, want func(ctx context.Context, name string, index int),
) (*Offer, error) {
	home := filepath.Dir(staging.DataPath())
	o := &Offer{
		Blobs: blob.NewIndex(home), node: n, key: key, dataName: filepath.Base(staging.DataPath()),
		listed: make(chan struct{}), want: want,
	}
	err := os.MkdirAll(staging.PackedDir(), 0o700)
	for root, path := range map[**os.Root]string{&o.home: home, &o.packed: staging.PackedDir(), &o.meta: staging.MetaDir()} {
		if err == nil {
			*root, err = os.OpenRoot(path)
		}
	}
	if err != nil {
		o.withdraw()
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.offers[key] = o
	return o, nil
}

// PublishListing says that the meta directory has the ListingFile.
func (o *Offer) PublishListing() { o.listedOnce.Do(func() { close(o.listed) }) }

// Progressed tells the nodes that wait for this one that its download is advancing.
func (o *Offer) Progressed() { o.progress.Add(1) }

// Followed reports whether another node is downloading the entry from this one.
func (o *Offer) Followed() bool {
	o.node.mu.Lock()
	defer o.node.mu.Unlock()
	return len(o.node.receivers[o.key]) > 0
}

// Awaited reports whether a pod on one of those nodes has lately been waiting for the entry.
func (o *Offer) Awaited() bool {
	const lately = 10 * time.Second
	last := o.lastAwaited.Load()
	return last != nil && time.Since(*last) < lately
}

// offerLinger is longer than it takes for the controller to learn a new entry's manifest.
const offerLinger = 5 * time.Second

// End says how the fill ended. The offer of one that went well stays while the nodes that follow it need its signatures.
func (o *Offer) End(err error) {
	o.ticket.Store(0)
	o.Blobs.Seal()
	o.PublishListing()
	if err != nil {
		o.withdraw()
		return
	}
	var withdrawIfIdle func(wasIdle bool)
	withdrawIfIdle = func(wasIdle bool) {
		snapshot, _ := o.node.store.Snapshot(o.key)
		idle := snapshot.State != store.Fetching && !o.Followed()
		if idle && wasIdle {
			o.withdraw()
		} else {
			time.AfterFunc(offerLinger, func() { withdrawIfIdle(idle) })
		}
	}
	withdrawIfIdle(false)
}

func (o *Offer) withdraw() {
	o.node.mu.Lock()
	if o.node.offers[o.key] == o {
		delete(o.node.offers, o.key)
	}
	o.node.mu.Unlock()
	o.Blobs.Close()
	for _, root := range []*os.Root{o.home, o.packed, o.meta} {
		if root != nil {
			_ = root.Close() // It was only read.
		}
	}
}
