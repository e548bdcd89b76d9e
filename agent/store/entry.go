package store

import (
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

// entry is all that is known about one key, while copies of it come and go.
type entry struct {
	store *Store
	spec  content.Entry
	// holds includes prefetch, if there is one.
	holds    set[*hold]
	prefetch *hold
	// An entry has a ready directory, or a staged one, or neither. fill writes to the staged one.
	ready, staged *directory
	fill          *fill
	// packed has the archives that ready was unpacked from, for as long as there is room for them.
	packed *directory

	lifetime
	failures
	demand demand
	// purge is set while a Purge waits for the entry to become unused.
	purge bool
}

// Purge evicts an entry now if it is unused, and else as soon as it is. A prefetched entry is in use.
func (s *Store) Purge(key content.Key) {
	s.mu.Lock()
	defer s.unlock()
	if e := s.entries.byKey[key]; e != nil {
		e.purge = true
		e.purgeIfDueLocked()
	}
}

// CancelPurge undoes a Purge that still waits.
func (s *Store) CancelPurge(key content.Key) {
	s.mu.Lock()
	defer s.unlock()
	if e := s.entries.byKey[key]; e != nil {
		e.purge = false
	}
}

func (e *entry) purgeIfDueLocked() {
	if e.purge && !e.inUse() {
		e.byScope, e.demand, e.purge = nil, demand{}, false
		e.clearLocked()
	}
}

// clearLocked removes what an unused entry has on disk, and the failure that it shows.
func (e *entry) clearLocked() {
	e.shown, e.retryUntil = nil, time.Time{}
	switch {
	case e.ready != nil:
		e.store.allocator.evictDirectoryLocked(e.ready)
	case e.staged != nil:
		e.store.deleter.discardLocked(e.staged)
	default:
		e.changedLocked()
	}
}

func (e *entry) inUse() bool { return len(e.holds) > 0 || e.ready != nil && len(e.ready.users) > 0 }

func (e *entry) wantedByPod() bool { return len(e.holds) > 1 || len(e.holds) == 1 && e.prefetch == nil }

// visible reports whether the entry has a Snapshot.
func (e *entry) visible() bool { return e.ready != nil || e.fill != nil || e.shown != nil }

// purpose says on whose behalf the entry's fill needs room.
func (e *entry) purpose() room.Purpose {
	switch {
	case e.wantedByPod():
		return room.ForPod
	case e.prefetch != nil:
		return room.ForPrefetch
	}
	return room.ForRetry
}

// changedLocked must follow every change to an entry. It updates the eviction queues, tells those who wait and the
// owner, and forgets an entry that has nothing left to remember.
func (e *entry) changedLocked() {
	s, key := e.store, e.spec.Key
	e.requeueLocked()
	s.wakeLocked()
	s.changed = append(s.changed, key)
	remembers := e.staged != nil || len(e.byScope) > 0 || e.demand != demand{}
	if len(e.holds) == 0 && !e.visible() && !remembers && s.entries.byKey[key] == e {
		delete(s.entries.byKey, key)
	}
}

func (e *entry) requeueLocked() {
	for _, dir := range []*directory{e.ready, e.staged, e.packed} {
		if dir == nil {
			continue
		}
		dir.disk.queue.remove(dir)
		if e.wantedByPod() && dir != e.packed {
			continue
		}
		use := room.Use{
			Packed: dir == e.packed, Partial: dir == e.staged, LinkedFrom: len(dir.users) > 0,
			AwaitingRetry: !e.retryUntil.IsZero(), Prefetched: e.prefetch != nil,
		}
		position := room.Candidate{ID: dir, Rank: use.Rank(), LastUse: e.lastUse, Lineage: string(e.spec.Lineage)}
		dir.disk.queue.insert(dir, position)
	}
}

// entryTable finds entries.
type entryTable struct {
	store               *Store
	byKey               map[content.Key]*entry
	byDigest, byLineage index
}

// ensureLocked returns the entry of a key, and makes it if there is none.
func (t *entryTable) ensureLocked(spec content.Entry) *entry {
	e := t.byKey[spec.Key]
	if e == nil {
		e = &entry{store: t.store, holds: set[*hold]{}}
		t.byKey[spec.Key] = e
	}
	if e.ready == nil && e.fill == nil {
		e.spec = spec
	}
	return e
}

// findLocked returns the entry that should serve an item: its own, unless only another with its digest is ready.
func (t *entryTable) findLocked(wanted content.Entry) *entry {
	if own := t.byKey[wanted.Key]; own != nil && own.ready != nil {
		return own
	}
	var mirror *directory
	for dir := range t.byDigest[wanted.DigestKey] {
		if dir.mayServeLocked(wanted) && (mirror == nil || dir.name < mirror.name) {
			mirror = dir
		}
	}
	if mirror != nil {
		return mirror.entry
	}
	return t.ensureLocked(wanted)
}

// publishLocked makes a committed directory the copy that serves an entry.
func (t *entryTable) publishLocked(e *entry, dir *directory) {
	dir.entry, e.ready, e.spec = e, dir, dir.footprint.Entry
	e.failures, e.demand = failures{}, demand{}
	t.byDigest.add(e.spec.OfferedDigestKey(), dir)
	t.byLineage.add(e.spec.Lineage, dir)
	if dir.pages != nil {
		dir.disk.paged[dir] = true
		t.store.pages.Publish(e.spec.Key, dir.pages)
	}
	e.recordUsageLocked()
	e.changedLocked()
}

func (t *entryTable) unpublishLocked(e *entry) {
	t.byDigest.remove(e.spec.OfferedDigestKey(), e.ready)
	t.byLineage.remove(e.spec.Lineage, e.ready)
	t.store.pages.Withdraw(e.spec.Key)
	e.ready = nil
}

// attachPackedLocked gives packed archives to the entry that is ready on their disk. If there is none, they are deleted.
func (t *entryTable) attachPackedLocked(packed *directory, key content.Key) {
	e := t.byKey[key]
	if e == nil || e.ready == nil || e.ready.disk != packed.disk || e.packed != nil || !packed.current() {
		t.store.deleter.discardLocked(packed)
		return
	}
	packed.entry, e.packed = e, packed
	e.changedLocked()
}

// index finds ready directories by a key that several may share.
type index map[content.Key]set[*directory]

func (x index) add(key content.Key, dir *directory) {
	if key == "" {
		return
	}
	if x[key] == nil {
		x[key] = set[*directory]{}
	}
	x[key][dir] = true
}

func (x index) remove(key content.Key, dir *directory) {
	delete(x[key], dir)
	if len(x[key]) == 0 {
		delete(x, key)
	}
}
