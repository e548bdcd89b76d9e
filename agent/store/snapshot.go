package store

import (
	"cmp"
	"fmt"
	"slices"
	"time"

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
	// Kept is true from Keep to Unkeep, whatever the State.
	Kept bool
	// DiskBytes is the real blocks, or while Fetching the reservation.
	DiskBytes, FetchedBytes int64
	// PackedBytes is the blocks of its archives as published, while they stay for peers.
	PackedBytes int64
	// FromPeers is whether most of a ready entry came from other nodes.
	FromPeers bool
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
	// UsedBytes includes what is set aside or still being deleted, but not the running fills.
	UsedBytes int64
	// AvailableBytes is the capacity less what is used and reserved.
	AvailableBytes int64
	// Err is why the disk takes no new entries: it is left out, or full. A full one still serves its entries.
	Err error
}

func (sl *slot) visible() bool { return sl.ready != nil || sl.fill != nil || sl.err != nil }

// Keys returns the keys that have a snapshot, sorted.
func (s *Store) Keys() []content.Key {
	s.mu.Lock()
	keys := make([]content.Key, 0, len(s.slots))
	for key, sl := range s.slots {
		if sl.visible() {
			keys = append(keys, key)
		}
	}
	s.unlock()
	slices.Sort(keys)
	return keys
}

// Snapshot describes an entry, if there is one.
func (s *Store) Snapshot(key content.Key) (Snapshot, bool) {
	s.mu.Lock()
	defer s.unlock()
	sl := s.slots[key]
	if sl == nil || !sl.visible() {
		return Snapshot{}, false
	}
	shot := Snapshot{Entry: sl.describes, Jobs: sl.jobs(), Held: len(sl.holds) > 0, Kept: sl.keep != nil}
	if !shot.Held {
		shot.EvictionTime = sl.expiry
	}
	if e := cmp.Or(sl.ready, sl.staged); e != nil {
		shot.Disk, shot.DiskBytes = e.disk.Name, e.bytes+e.pages.bytes
	}
	switch {
	case sl.ready != nil:
		p := &sl.ready.footprint
		shot.State, shot.FetchedBytes, shot.ReadyTime, shot.FetchDuration = Ready, p.FetchedBytes+sl.ready.pages.fetched, p.ReadyTime, p.FetchDuration
		if shot.FromPeers = p.FromPeers; sl.packed != nil {
			shot.PackedBytes = sl.packed.bytes
		}
	case sl.fill != nil:
		shot.State, shot.FetchedBytes = Fetching, sl.fill.fetched.Load()
	default:
		shot.State, shot.Err = Failed, sl.err
	}
	return shot, true
}

func (sl *slot) jobs() []content.Job {
	var jobs []content.Job
	for h := range sl.holds {
		if !h.prefetch {
			jobs = append(jobs, h.Job)
		}
	}
	slices.SortFunc(jobs, func(a, b content.Job) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Name, b.Name))
	})
	return slices.CompactFunc(jobs, func(a, b content.Job) bool { return a.Namespace == b.Namespace && a.ID == b.ID })
}

// Stats describes the disks, in the order of the configuration.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.unlock()
	reserved := map[*disk]int64{}
	for f := range s.fills {
		if f.current() {
			reserved[f.entry.disk] += f.entry.bytes
		}
	}
	stats := Stats{EvictedBytes: s.evictedBytes}
	for _, d := range s.disks {
		one := DiskStats{Name: d.Name, Err: d.err}
		if d.err == nil {
			one.Err = s.fullness(d.filesystemLocked())
			one.UsedBytes, one.AvailableBytes = d.charged-reserved[d], max(d.capacity-d.charged, 0)
		}
		stats.Disks = append(stats.Disks, one)
	}
	return stats
}

func (s *Store) fullness(fs filesystem) error {
	minFree := s.minFree(fs, forPod)
	if fs.free.inodes < minFree.inodes {
		return fmt.Errorf("its filesystem is full: %d inodes are free, and %d must stay free", fs.free.inodes, minFree.inodes)
	}
	if fs.free.bytes < max(minFree.bytes, overhead) {
		return fmt.Errorf("its filesystem is full: %s is free, and cache.minFree is %s", sizeText(fs.free.bytes), sizeText(minFree.bytes))
	}
	return nil
}
