package store

import (
	"cmp"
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
	// prefetchers has the namespaces whose quotas have room for the prefetch. With none, the entry ranks as unused.
	prefetchers set[string]
	// tenant is the namespace whose fair share the entry counts for. It is empty if that is not known.
	// It is chosen among users, the latest namespaces to have held the entry.
	users   []string
	tenant  string
	charges charges
	// itemName is what the latest pod calls the entry.
	itemName string
	// An entry has a ready directory, or a staged one, or neither. fill writes to the staged one.
	ready, staged *directory
	fill          *fill
	// packed has the archives that the entry was unpacked from, for as long as there is room for them.
	packed *directory

	lifetime
	failures
	// purge is set while a Purge waits for the entry to become unused.
	purge bool
	// reported is the progress that the owner was last told of.
	reported [2]int64
}

// Purge evicts an entry now if it is unused, and else as soon as it is. A prefetched entry is in use.
func (s *Store) Purge(key content.Key) {
	s.entries.with(key, func(e *entry) {
		e.purge = true
		e.purgeIfDueLocked()
	})
}

// CancelPurge undoes a Purge that still waits.
func (s *Store) CancelPurge(key content.Key) { s.entries.with(key, func(e *entry) { e.purge = false }) }

func (e *entry) purgeIfDueLocked() {
	if e.purge && !e.inUseLocked() {
		e.failures, e.purge = failures{}, false
		e.clearLocked()
	}
}

// clearLocked removes what an unused entry has on disk, and the failure that it shows.
func (e *entry) clearLocked() {
	e.shown, e.retryUntil = nil, time.Time{}
	if dir := cmp.Or(e.ready, e.staged); dir != nil {
		e.store.allocator.evictDirectoryLocked(dir)
	}
	e.changedLocked()
}

func (e *entry) inUseLocked() bool {
	return len(e.holds) > 0 || e.ready != nil && len(e.ready.usersLocked()) > 0
}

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

// rankLocked returns the place in the eviction order of one of the entry's directories.
func (e *entry) rankLocked(dir *directory) room.Rank {
	switch {
	case dir == e.packed:
		return room.Packed
	case len(e.prefetchers) > 0 && dir == e.staged:
		return room.PrefetchedPartial
	case len(e.prefetchers) > 0:
		return room.Prefetched
	case !e.retryUntil.IsZero():
		return room.AwaitingRetry
	case dir == e.staged:
		return room.Partial
	case len(dir.usersLocked()) > 0:
		return room.LinkedFrom
	}
	return room.Unused
}

// changedLocked must follow every change to an entry. It updates the eviction queues, the accounts and the stored usage,
// and tells those who wait and the owner.
func (e *entry) changedLocked() {
	for _, dir := range []*directory{e.ready, e.staged, e.packed} {
		if dir == nil {
			continue
		}
		dir.disk.queues.remove(dir)
		if dir == e.packed || !e.wantedByPod() {
			dir.disk.queues.insert(dir, room.Candidate{ID: dir, Rank: e.rankLocked(dir), LastUse: e.lastUse, Tenant: e.tenant})
		}
	}
	if e.ready != nil {
		e.recordUsageLocked()
	}
	e.rechargeLocked()
	e.store.wakeLocked()
	e.store.changed = append(e.store.changed, e.spec.Key)
	e.forgetIfEmptyLocked()
}

func (e *entry) forgetIfEmptyLocked() {
	remembers := e.staged != nil || len(e.byScope) > 0 || e.demand.fullDisk != nil
	if len(e.holds) == 0 && !e.visible() && !remembers && e.store.entries.byKey[e.spec.Key] == e {
		delete(e.store.entries.byKey, e.spec.Key)
	}
}

// publishLocked makes a committed directory the copy that serves the entry.
func (e *entry) publishLocked(dir *directory) {
	dir.entry, e.ready, e.spec, e.failures = e, dir, dir.footprint.Entry, failures{}
	e.store.entries.byDigest.add(e.spec.OfferedDigestKey(), dir)
	e.store.entries.byLineage.add(e.spec.Lineage, dir)
	if dir.pages != nil {
		e.store.pages.Publish(e.spec.Key, dir.pages)
		dir.pages.Assign(e.tenant)
	}
	e.changedLocked()
}

// detachLocked takes one of its directories away from the entry.
func (e *entry) detachLocked(dir *directory) {
	dir.entry = nil
	dir.disk.queues.remove(dir)
	switch dir {
	case e.packed:
		e.packed = nil
	case e.ready:
		e.store.entries.byDigest.remove(e.spec.OfferedDigestKey(), dir)
		e.store.entries.byLineage.remove(e.spec.Lineage, dir)
		e.store.pages.Withdraw(e.spec.Key)
		e.ready = nil
	default:
		e.staged, e.fill = nil, nil
	}
	if e.packed != nil {
		e.packed.discardLocked()
	}
	e.changedLocked()
}

// entryTable finds entries.
type entryTable struct {
	store               *Store
	byKey               map[content.Key]*entry
	byDigest, byLineage index
}

// with runs work under the store's mutex, if there is an entry with the key.
func (t *entryTable) with(key content.Key, work func(*entry)) {
	t.store.mu.Lock()
	defer t.store.unlock()
	if e := t.byKey[key]; e != nil {
		work(e)
	}
}

// ensureLocked returns the entry of a key, and makes it if there is none.
func (t *entryTable) ensureLocked(spec content.Entry) *entry {
	e := t.byKey[spec.Key]
	if e == nil {
		e = &entry{store: t.store, holds: set[*hold]{}, prefetchers: set[string]{}}
		t.byKey[spec.Key] = e
	}
	if e.ready == nil && e.fill == nil {
		e.spec = spec
	}
	return e
}

// findLocked returns the entry that should serve an item: its own, unless only another with its digest is ready.
func (t *entryTable) findLocked(wanted content.Entry) *entry {
	own, mirror := t.byKey[wanted.Key], t.byDigest.newest(wanted.DigestKey, wanted, nil)
	if mirror != nil && (own == nil || own.ready == nil) {
		return mirror.entry
	}
	return t.ensureLocked(wanted)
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

// newest returns the latest copy that wanted may use, or nil. If on is nil, it may be on any disk.
// A shared key must not lead to another tenant's bytes, to another form of them, or to damaged ones.
func (x index) newest(key content.Key, wanted content.Entry, on *disk) (found *directory) {
	for dir := range x[key] {
		has := dir.footprint.Entry
		usable := dir.withholds == 0 && has.Kind == wanted.Kind && (has.Namespace == "" || has.Namespace == wanted.Namespace)
		if usable && (on == nil || dir.disk == on) && (found == nil || newestFirst(dir, found) < 0) {
			found = dir
		}
	}
	return found
}

func newestFirst(a, b *directory) int {
	return cmp.Or(b.footprint.ReadyTime.Compare(a.footprint.ReadyTime), cmp.Compare(a.name, b.name))
}
