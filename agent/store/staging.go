package store

import (
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
)

// stalledAfter is how long a pod's download may receive nothing before background fills stop pausing for it.
const stalledAfter = 10 * time.Second

// Staging is where a fill builds an entry. Its methods are safe for concurrent use, until the FillFunc returns.
type Staging struct{ fill *fill }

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
// Any error ends the fill. It is fault.NoSpace, fault.TooLarge past the disk's capacity, or that of the fill's context.
func (st *Staging) Reserve(bytes int64) error { return st.raise(&st.fill.asked.Bytes, bytes) }

// ReserveInodes is Reserve for the number of files, directories and links that the fill will make in all.
func (st *Staging) ReserveInodes(inodes int64) error { return st.raise(&st.fill.asked.Inodes, inodes) }

// ReserveListing is Reserve for the bytes of a directory's listing, which come on top of those given to Reserve.
func (st *Staging) ReserveListing(bytes int64) error { return st.raise(&st.fill.listingBytes, bytes) }

func (st *Staging) raise(figure *int64, amount int64) error {
	f := st.fill
	f.store.mu.Lock()
	defer f.store.unlock()
	*figure = max(*figure, bounded(amount))
	return f.reserveLocked(f.total(f.asked.Bytes))
}

// Fits reports whether Reserve would find that many bytes now by evicting only unused entries.
func (st *Staging) Fits(bytes int64) bool {
	f := st.fill
	f.store.mu.Lock()
	defer f.store.unlock()
	total := f.total(bounded(bytes))
	return f.reserved().Covers(total) ||
		f.store.allocator.snapshotLocked().Plan(f.request(total), room.ForOptional).Cost != room.NoRoom
}

// Predecessor returns the newest verified entry of the same lineage on this disk. It stays until the fill ends.
// If its room is needed or it is found to be damaged, the fill is cancelled and runs again without it.
func (st *Staging) Predecessor() (dataPath, metaPath string, ok bool) {
	f, s := st.fill, st.fill.store
	s.mu.Lock()
	defer s.unlock()
	for f.predecessor == nil {
		var newest *directory
		for dir := range s.entries.byLineage[f.spec.Lineage] {
			usable := dir.disk == f.dir.disk && dir.mayServeLocked(f.spec)
			if usable && (newest == nil || dir.footprint.ReadyTime.After(newest.footprint.ReadyTime)) {
				newest = dir
			}
		}
		switch {
		case newest == nil || f.ctx.Err() != nil:
			return "", "", false
		case newest.verified:
			f.predecessor = newest
			newest.addUserLocked(f)
			newest.entry.requeueLocked()
		default:
			newest.awaitVerifyLocked(f.ctx)
		}
	}
	return f.predecessor.readyPath(dataName), f.predecessor.readyPath(metaDir), true
}

// MustPause reports whether no pod waits for this fill any more, while a download that a pod does wait for is running.
// The fill should then leave the network alone, as far as it can without losing its progress.
func (st *Staging) MustPause() bool {
	s := st.fill.store
	s.mu.Lock()
	defer s.unlock()
	if !st.fill.inBackground() {
		return false
	}
	for f := range s.fills {
		active := f.phase == writing && time.Since(time.Unix(0, f.lastProgress.Load())) < stalledAfter
		if active && f.current() && f.entry.wantedByPod() {
			return true
		}
	}
	return time.Since(s.allocator.lastPage) < stalledAfter
}
