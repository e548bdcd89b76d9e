package store

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

// State is how far an entry is.
type State string

// The states of an entry.
const (
	Fetching State = "Fetching"
	Ready    State = "Ready"
	Failed   State = "Failed"
)

// Snapshot is an entry's state at one moment.
type Snapshot struct {
	Entry content.Entry
	State State
	// Err is why the entry is Failed.
	Err error
	// Jobs are distinct, and sorted by namespace and id. Pending holds count.
	Jobs []content.Job
	// Held is whether it has any hold, a prefetch's included.
	Held bool
	// Prefetched is true from Prefetch to CancelPrefetch, whatever the State.
	Prefetched bool
	// OverQuota is true for a prefetched entry that counts for no namespace's quota, and so ranks as unused.
	OverQuota bool
	// Holders are the namespaces whose pods or prefetches hold it, sorted.
	Holders []string
	// ItemName is what its latest pod since Open calls it, if it has had one.
	ItemName string
	// DiskBytes is the real blocks, or while Fetching the reservation.
	DiskBytes, FetchedBytes int64
	// PackedBytes is the blocks of its archives as published, while they stay for peers.
	PackedBytes int64
	// FromPeers is whether most of a ready entry came from other nodes.
	FromPeers bool
	// ManifestDigest is empty unless the entry is whole and has a manifest.
	ManifestDigest string
	// Warning is that of the fill's Result.
	Warning string
	// Disk is the disk's Name.
	Disk          string
	ReadyTime     time.Time
	FetchDuration time.Duration
	// EvictionTime is zero while it is held.
	EvictionTime time.Time
}

// Stats is the state of the disks.
type Stats struct {
	Disks []DiskStats
	// EvictedBytes counts since Open: by expiry, by purge and for room.
	EvictedBytes int64
}

// DiskStats is the state of one disk.
type DiskStats struct {
	Name string
	// UsedBytes includes what is quarantined or still being deleted, but not the running fills.
	UsedBytes int64
	// AvailableBytes is the capacity less what is used and reserved.
	AvailableBytes int64
	// Err is why the disk takes no new entries: it is offline, or full. A full one still serves its entries.
	Err error
}

// Keys returns the keys that have a snapshot, sorted.
func (s *Store) Keys() (keys []content.Key) {
	s.locked(func() {
		for key, e := range s.entries.byKey {
			if e.visible() {
				keys = append(keys, key)
			}
		}
	})
	slices.Sort(keys)
	return keys
}

// Snapshot describes an entry, if there is one.
func (s *Store) Snapshot(key content.Key) (Snapshot, bool) {
	s.mu.Lock()
	defer s.unlock()
	e := s.entries.byKey[key]
	if e == nil || !e.visible() {
		return Snapshot{}, false
	}
	shot := Snapshot{Entry: e.spec, Jobs: e.jobs(), Held: len(e.holds) > 0, Prefetched: e.prefetch != nil}
	shot.OverQuota, shot.ItemName = shot.Prefetched && len(e.prefetchers) == 0, e.itemName
	shot.Holders = slices.Sorted(slices.Values(slices.Concat(e.charges.pods, e.charges.prefetches)))
	if !shot.Held {
		shot.EvictionTime = e.expiry
	}
	if dir := cmp.Or(e.ready, e.staged); dir != nil {
		shot.Disk = dir.disk.Name
		shot.DiskBytes, shot.FetchedBytes = e.progress()
	}
	if e.packed != nil {
		shot.PackedBytes = e.packed.size.Bytes
	}
	switch {
	case e.ready != nil:
		p := &e.ready.footprint
		shot.State, shot.ReadyTime, shot.FetchDuration = Ready, p.ReadyTime, p.FetchDuration
		shot.FromPeers, shot.ManifestDigest, shot.Warning = p.FromPeers, p.ManifestDigest, p.Warning
		if e.ready.withholds > 0 {
			shot.State, shot.Err = Failed, e.ready.withheldFor
		}
	case e.fill != nil:
		shot.State = Fetching
	default:
		shot.State, shot.Err = Failed, e.shown
	}
	return shot, true
}

// progress returns the figures that change too often to report each time.
func (e *entry) progress() (diskBytes, fetchedBytes int64) {
	switch {
	case e.ready != nil:
		pageBytes, fetched := e.ready.pages.Stats()
		return e.ready.size.Bytes + pageBytes, e.ready.footprint.FetchedBytes + fetched
	case e.fill != nil:
		return e.staged.size.Bytes, e.fill.fetched.Load()
	case e.staged != nil:
		return e.staged.size.Bytes, 0
	}
	return 0, 0
}

func (e *entry) jobs() (jobs []content.Job) {
	for h := range e.holds {
		if !h.isPrefetch() {
			jobs = append(jobs, h.Job)
		}
	}
	slices.SortFunc(jobs, func(a, b content.Job) int {
		return slices.Compare([]string{a.Namespace, a.ID, a.Kind, a.Name}, []string{b.Namespace, b.ID, b.Kind, b.Name})
	})
	return slices.CompactFunc(jobs, func(a, b content.Job) bool { return a.Namespace == b.Namespace && a.ID == b.ID })
}

// Stats describes the disks, in the order of the configuration.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.unlock()
	stats := Stats{EvictedBytes: s.allocator.evictedBytes}
	for _, d := range s.disks {
		stats.Disks = append(stats.Disks, d.statsLocked())
	}
	return stats
}

func (d *disk) statsLocked() DiskStats {
	if d.offline != nil {
		return DiskStats{Name: d.Name, Err: d.offline}
	}
	state := d.stateLocked()
	stats := DiskStats{Name: d.Name, UsedBytes: state.Used, AvailableBytes: max(state.Capacity-state.Used, 0)}
	for _, f := range d.store.fills {
		if f.current() && f.dir.disk == d {
			stats.UsedBytes -= f.dir.size.Bytes
		}
	}
	free, floor := state.Free, state.Floor(room.ForPod)
	switch {
	case free.Inodes < floor.Inodes:
		stats.Err = fmt.Errorf("its filesystem is full: %d inodes are free, and %d must stay free",
			free.Inodes, floor.Inodes)
	case free.Bytes < max(floor.Bytes, entryOverhead.Bytes):
		stats.Err = fmt.Errorf("its filesystem is full: %s is free, and cache.minFree is %s",
			room.BytesText(free.Bytes), room.BytesText(floor.Bytes))
	}
	return stats
}
