package store

import (
	"context"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
)

// stalledAfter is how long a pod's download may receive nothing before background fills stop pausing for it.
const stalledAfter = 10 * time.Second

// entryOverhead is reserved with each entry, for its directories, its footprint and its journal.
var entryOverhead = room.Space{Bytes: 32 << 10, Inodes: 10}

// Staging is where a fill builds an entry. Its methods are safe for concurrent use, until the FillFunc returns.
type Staging struct {
	fill *fill
	// These are the highest figures that the FillFunc has reserved.
	bytes, inodes, listingBytes int64
}

// DataPath is where the fill puts the file or directory. It may hold the remains of an earlier try, even from before
// a power loss.
func (st *Staging) DataPath() string { return st.fill.path(dataName) }

// ScratchDir exists, is kept between tries, and is deleted at the commit.
func (st *Staging) ScratchDir() string { return st.fill.path(scratchDir) }

// MetaDir exists, and is kept with the entry.
func (st *Staging) MetaDir() string { return st.fill.path(metaDir) }

// PackedDir is where a fill may leave archives as published, in room that it has reserved. The fill creates it.
// It is kept between tries, and after the commit it is the first thing to be evicted.
func (st *Staging) PackedDir() string { return st.fill.path(packedDir) }

// Fetched adds bytes to the fill's progress.
func (st *Staging) Fetched(bytes int64) {
	st.fill.fetched.Add(bytes)
	st.fill.lastProgress.Store(time.Now().UnixNano())
}

// FetchedFromPeer is Fetched for bytes from another node.
func (st *Staging) FetchedFromPeer(bytes int64) {
	st.Fetched(bytes)
	st.fill.fromPeers.Add(bytes)
}

// Reserve says that the fill will take this many bytes in all, and evicts as needed. Only growth counts.
// Any error ends the fill. It is fault.NoSpace, fault.QuotaExceeded,
// fault.TooLarge past the disk's capacity, or that of the fill's context.
func (st *Staging) Reserve(bytes int64) error { return st.raise(&st.bytes, bytes) }

// ReserveInodes is Reserve for the number of files, directories and links that the fill will make in all.
func (st *Staging) ReserveInodes(inodes int64) error { return st.raise(&st.inodes, inodes) }

// ReserveListing is Reserve for the bytes of a directory's listing, which come on top of those given to Reserve.
func (st *Staging) ReserveListing(bytes int64) error { return st.raise(&st.listingBytes, bytes) }

func (st *Staging) raise(figure *int64, amount int64) error {
	f := st.fill
	f.store.mu.Lock()
	defer f.store.unlock()
	*figure = max(*figure, bounded(amount))
	return f.reserveLocked(st.total(st.bytes))
}

// total returns the reservation that the FillFunc's figures amount to, if it asks for that many bytes.
func (st *Staging) total(bytes int64) room.Space {
	return entryOverhead.Plus(room.Space{Bytes: bytes + st.listingBytes, Inodes: st.inodes})
}

// Fits reports whether Reserve would find that many bytes now by evicting only unused entries, within every quota.
func (st *Staging) Fits(bytes int64) bool {
	f := st.fill
	f.store.mu.Lock()
	defer f.store.unlock()
	total := st.total(bounded(bytes))
	return f.dir.size.Covers(total) || f.entry.fitsQuotasLocked(total.Bytes) &&
		f.store.allocator.snapshotLocked().Plan(f.request(total), room.ForOptional, f.store.accounts.allLocked()).Cost != room.NoRoom
}

// Predecessor returns the newest verified entry of the same lineage on this disk. It stays until the fill ends.
// If its room is needed or it is found to be damaged, the fill is cancelled and runs again without it.
func (st *Staging) Predecessor() (dataPath, metaPath string, ok bool) {
	f, s := st.fill, st.fill.store
	s.mu.Lock()
	defer s.unlock()
	for verified := (*directory)(nil); f.predecessor == nil; {
		switch newest := s.entries.byLineage.newest(f.spec.Lineage, f.spec, f.dir.disk); {
		case newest == nil || f.ctx.Err() != nil:
			return "", "", false
		case newest == verified:
			f.predecessor = newest
			newest.entry.changedLocked()
		default:
			s.unlocked(func() { _ = newest.verify() }) // A damaged copy leaves the index.
			verified = newest
		}
	}
	return f.predecessor.readyPath(dataName), f.predecessor.readyPath(metaDir), true
}

// PodWaits reports whether a pod on this node is waiting for the fill.
func (st *Staging) PodWaits() bool {
	s := st.fill.store
	s.mu.Lock()
	defer s.unlock()
	return st.fill.entry.wantedByPod()
}

// PodIsPending reports whether one of those pods has yet to start.
func (st *Staging) PodIsPending() (pending bool) {
	st.fill.store.locked(func() {
		for h := range st.fill.entry.holds {
			pending = pending || !h.isPrefetch() && !h.granted()
		}
	})
	return pending
}

// Streamed reports whether pods read the entry as it comes.
func (st *Staging) Streamed() (streamed bool) {
	st.fill.store.locked(func() { streamed = st.fill.streamed })
	return streamed
}

// IsRetry reports whether the last try at the entry failed in a way that this one may meet again.
func (st *Staging) IsRetry() (retry bool) {
	f := st.fill
	f.store.locked(func() {
		own, shared := f.entry.lastFailures(f.scope)
		retry = own.err != nil || shared.err != nil
	})
	return retry
}

// SetReadable says whether pods with a Streaming item may start. Reserve all of the entry's room first.
func (st *Staging) SetReadable(readable bool) {
	f := st.fill
	f.store.locked(func() {
		if f.readable = readable; f.streamed {
			f.store.wakeLocked()
		}
	})
}

// MustPause reports whether no pod waits for this fill any more, while a download that a pod does wait for is running.
// The fill should then leave the network alone, as far as it can without losing its progress.
func (st *Staging) MustPause() bool {
	s := st.fill.store
	s.mu.Lock()
	defer s.unlock()
	advancesForPod := func(f *fill) bool {
		return f.isIn(writing) && f.entry.wantedByPod() && time.Since(time.Unix(0, f.lastProgress.Load())) < stalledAfter
	}
	return st.fill.inBackground() &&
		(time.Since(s.allocator.lastPage) < stalledAfter || slices.ContainsFunc(s.fills, advancesForPod))
}

func (f *fill) request(size room.Space) []room.Request {
	return []room.Request{{
		Size: size, Staged: f.dir.size, Disk: f.dir.disk.index, Affinity: room.Requires, Listing: f.spec.OnDemand,
		Tenant: f.entry.tenant,
	}}
}

// reserveLocked grows the fill's room to total, and returns once that room is really free. It may release the mutex.
func (f *fill) reserveLocked(total room.Space) error {
	s := f.store
	for f.ctx.Err() == nil && (f.unconfirmed || !f.dir.size.Covers(total)) {
		size := total.AtLeast(f.dir.size)
		if f.admitGrowthLocked(size); f.ctx.Err() != nil {
			break
		}
		plan, final := s.allocator.planLocked(f.request(size), f.entry.purpose())
		switch {
		case size.Bytes > f.dir.disk.capacity:
			f.stopForRoomLocked(size)
		case !final:
			_ = s.waitLocked(f.ctx) // Its only errors end the loop.
		case plan.Cost != room.NoRoom:
			// Another round follows evictions, since hard links can make them free less than they were charged.
			f.unconfirmed = plan.Cost != room.Free
			f.dir.chargeLocked(size)
			s.allocator.evictLocked(plan.Victims)
			s.accounts.enforceLocked()
		case f.inBackground():
			f.cancel(nil) // What it has staged stays for the next pod, which may evict more.
		default:
			f.stopForRoomLocked(size)
		}
	}
	return context.Cause(f.ctx)
}

// stopForRoomLocked ends a fill whose disk has no room for size. If another disk has, its holds fill the entry there.
func (f *fill) stopForRoomLocked(size room.Space) {
	a, purpose := &f.store.allocator, f.entry.purpose()
	if err := a.tooLargeLocked(size); err != nil {
		f.cancel(err)
		f.entry.failLocked(everyone, err)
		f.giveUpDiskLocked(size, nil)
		return
	}
	snapshot, tenants := a.snapshotLocked(), f.store.accounts.allLocked()
	err := snapshot.Shortage(f.request(size), purpose, tenants)
	f.cancel(err)
	if snapshot.Plan([]room.Request{{Size: size, Tenant: f.entry.tenant}}, purpose, tenants).Cost != room.NoRoom {
		err = nil
	}
	f.giveUpDiskLocked(size, err)
}

// giveUpDiskLocked notes the size that did not fit, and tells the entry's holds of refusal unless that is nil.
// It discards the staging at once, so that another fill waits for that room and does not fail as well.
func (f *fill) giveUpDiskLocked(size room.Space, refusal error) {
	e := f.entry
	e.demand = demand{e.demand.size.AtLeast(size), f.dir.disk, f.store.config.now().Add(demandMemory)}
	f.dir.discardLocked()
	if refusal != nil {
		for h := range e.holds {
			h.refuseLocked(refusal)
		}
	}
}

// bounded limits a size from outside, so that sums of sizes cannot overflow.
func bounded(size int64) int64 { return min(max(size, 0), room.Unlimited) }
