package store

import (
	"time"

	"github.com/jobcache/jobcache/internal/fault"
)

// Staging is where a fill builds an entry. Its methods are safe for concurrent use, until the fill returns.
type Staging struct {
	store *Store
	fill  *fill
}

// DataPath is where the fill puts the file or directory. It may hold the remains of an earlier try, even from before a power loss.
func (st *Staging) DataPath() string { return st.fill.path(dataName) }

// ScratchDir exists, is kept between tries, and is dropped at the commit.
func (st *Staging) ScratchDir() string { return st.fill.path(scratchDir) }

// MetaDir exists, and is kept with the entry.
func (st *Staging) MetaDir() string { return st.fill.path(metaDir) }

// Fetched adds bytes to the fill's progress.
func (st *Staging) Fetched(bytes int64) { st.fill.fetched.Add(bytes) }

// Describe gives the size and the digest of a file or an archive as published, which its leases carry.
func (st *Staging) Describe(size int64, digest string) {
	st.fill.published.Store(&published{size, digest})
}

// Reserve says that the fill will take this many bytes in all, and evicts as needed. Only growth counts.
// Any error ends the fill: fault.NoSpace, fault.TooLarge past the disk's capacity, or that of its context.
func (st *Staging) Reserve(bytes int64) error {
	return st.store.reserve(st.fill, min(max(bytes, 0), maxBytes)+overhead, false)
}

// Predecessor returns the newest entry of the same lineage on this disk, verified. It stays until the fill ends.
// If its room is needed, the fill is cancelled and run again without it.
func (st *Staging) Predecessor() (dataPath, metaPath string, ok bool) {
	s, f := st.store, st.fill
	s.mu.Lock()
	defer s.unlock()
	for f.predecessor == nil {
		var newest *entry
		for e := range s.byLineage[f.describes.Lineage] {
			if e.disk == f.entry.disk && e.serves(f.describes) && (newest == nil || e.footprint.ReadyTime.After(newest.footprint.ReadyTime)) {
				newest = e
			}
		}
		if newest == nil || f.ctx.Err() != nil {
			return "", "", false
		}
		if newest.verified {
			f.predecessor = newest
			newest.addUser(f)
		} else {
			s.waitLocked(f, s.verifyLocked(newest))
		}
	}
	return f.predecessor.readyPath(dataName), f.predecessor.readyPath(metaDir), true
}

// waitLocked lets go of the mutex until the channel closes or the fill is cancelled.
func (s *Store) waitLocked(f *fill, done <-chan struct{}) {
	s.unlock()
	select {
	case <-done:
	case <-f.ctx.Done():
	}
	s.mu.Lock()
}

// reserve grows a fill's reservation to total, and returns once that room is really free.
// With recheck, it makes sure of that even if the reservation is large enough.
func (s *Store) reserve(f *fill, total int64, recheck bool) error {
	since := time.Now()
	s.mu.Lock()
	defer s.unlock()
	for {
		if f.refused != nil {
			return f.refused
		}
		if err := f.ctx.Err(); err != nil {
			return err
		}
		if total > f.promised {
			n := s.demandLocked(f.describes.Key)
			n.bytes = max(n.bytes, total)
		}
		if total <= f.entry.bytes && !recheck && !f.awaitsEviction {
			f.promised = max(f.promised, total)
			return nil
		}
		r := &request{bytes: max(total, f.promised), staged: f.entry, pinned: true, listing: f.describes.OnDemand}
		if r.bytes > f.entry.disk.capacity {
			return s.outgrowLocked(f, r.bytes)
		}
		victims, settled, ok := s.findRoomLocked([]*request{r}, since, f.slot.wantedByPod())
		if settled != nil {
			s.waitLocked(f, settled)
			continue
		}
		if !ok {
			return s.outgrowLocked(f, r.bytes)
		}
		f.promised = r.bytes
		f.entry.charge(max(f.entry.bytes, r.bytes))
		// Another round follows evictions: hard links can make them free less than they were charged.
		if f.awaitsEviction = len(victims) > 0; !f.awaitsEviction {
			return nil
		}
		for _, e := range victims {
			s.evictLocked(e)
		}
	}
}

// outgrowLocked ends a fill that its disk has no room for. It does so at once, so that a rival waits for
// that room and does not fail as well. If another disk fits the entry, the holders fill it there.
func (s *Store) outgrowLocked(f *fill, total int64) error {
	d, sl := f.entry.disk, f.slot
	n := s.demandLocked(f.describes.Key)
	n.avoid, n.rivals = d, nil
	for other := range s.fills {
		if other != f && other.entry.disk.device == d.device && other.mayGrow() {
			n.rivals = append(n.rivals, other)
		}
	}
	if err := s.tooLargeLocked(total); err != nil {
		f.refused = err
		s.discardLocked(f.entry)
		s.rememberLocked(sl, everyone, err)
		return err
	}
	_, elsewhere := s.planLocked([]*request{{bytes: total}}, reach(sl.wantedByPod()), nil)
	f.refused = s.shortLocked(total)
	s.discardLocked(f.entry)
	if !elsewhere {
		s.refuseHoldersLocked(sl, f.refused)
	}
	if total > d.capacity {
		f.refused = fault.New(fault.TooLarge, "it needs at least %s, and the cache disk %s has a capacity of %s", sizeText(total), d.Name, sizeText(d.capacity))
	}
	return f.refused
}

func (s *Store) refuseHoldersLocked(sl *slot, cause error) {
	for h := range sl.holds {
		s.refuseLocked(h, cause)
	}
}
