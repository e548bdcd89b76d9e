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
func (st *Staging) Fetched(bytes int64) {
	st.fill.fetched.Add(bytes)
	st.fill.lastProgress.Store(time.Now().UnixNano())
}

// Describe gives the size and the digest of a file or an archive as published, which its leases carry.
func (st *Staging) Describe(size int64, digest string) {
	st.fill.published.Store(&published{size, digest})
}

// Reserve says that the fill will take this many bytes in all, and evicts as needed. Only growth counts.
// Any error ends the fill: fault.NoSpace, fault.TooLarge past the disk's capacity, or that of its context.
func (st *Staging) Reserve(bytes int64) error {
	return st.ask(&st.fill.asked.bytes, bytes)
}

// ReserveInodes is Reserve for the number of files, directories and links that the fill will make in all.
func (st *Staging) ReserveInodes(inodes int64) error { return st.ask(&st.fill.asked.inodes, inodes) }

// ReserveListing is Reserve for the bytes of a directory's listing, which come on top of those given to Reserve.
func (st *Staging) ReserveListing(bytes int64) error { return st.ask(&st.fill.listingBytes, bytes) }

// ask raises one of the figures that make up the fill's reservation.
func (st *Staging) ask(figure *int64, amount int64) error {
	s, f := st.store, st.fill
	s.mu.Lock()
	defer s.unlock()
	*figure = max(*figure, bounded(amount))
	return s.reserveLocked(f, f.total(f.asked), false)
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

// reserveLocked grows a fill's reservation to total, and returns once that room is really free. It may let go of the mutex.
// With recheck, it makes sure of the room even if the reservation is large enough.
func (s *Store) reserveLocked(f *fill, total space, recheck bool) error {
	since := time.Now()
	for {
		if f.refused != nil {
			return f.refused
		}
		if err := f.ctx.Err(); err != nil {
			return err
		}
		if !f.promised.covers(total) {
			n := s.demandLocked(f.describes.Key)
			n.size = n.size.atLeast(total)
		}
		if f.entry.size().covers(total) && !recheck && !f.awaitsEviction {
			f.promised = f.promised.atLeast(total)
			return nil
		}
		r := &request{size: total.atLeast(f.promised), staged: f.entry, pinned: true, listing: f.describes.OnDemand}
		if r.size.bytes > f.entry.disk.capacity {
			return s.outgrowLocked(f, r.size)
		}
		victims, settled, ok := s.findRoomLocked([]*request{r}, since, f.slot.priority())
		switch {
		case settled != nil:
			s.waitLocked(f, settled)
			continue
		case !ok && f.packed != nil:
			s.discardLocked(f.packed)
			f.packed = nil
			continue
		case !ok && f.inBackground():
			f.cancel() // What it has staged stays for the next pod, which may evict more.
			continue
		case !ok:
			return s.outgrowLocked(f, r.size)
		}
		f.promised = r.size
		f.entry.charge(f.entry.size().atLeast(r.size))
		// Another round follows evictions: hard links can make them free less than they were charged.
		f.awaitsEviction = len(victims) > 0
		if !f.awaitsEviction {
			return nil
		}
		for _, e := range victims {
			s.evictLocked(e)
		}
	}
}

// outgrowLocked ends a fill that its disk has no room for. It does so at once, so that a rival waits for
// that room and does not fail as well. If another disk fits the entry, the holders fill it there.
func (s *Store) outgrowLocked(f *fill, total space) error {
	d, sl, p := f.entry.disk, f.slot, f.slot.priority()
	n := s.demandLocked(f.describes.Key)
	n.size, n.avoid, n.rivals = n.size.atLeast(total), d, nil
	n.yieldUntil = s.config.Now().Add(rivalPatience)
	for other := range s.fills {
		if other != f && other.entry.disk.device == d.device && other.mayGrow() {
			n.rivals = append(n.rivals, other)
		}
	}
	if err := s.tooLargeLocked(total.bytes); err != nil {
		f.refused = err
		s.rememberLocked(sl, everyone, err)
		s.discardLocked(f.entry)
		return err
	}
	_, elsewhere := s.planLocked([]*request{{size: total}}, s.roomLocked(p), p.reach(), nil)
	f.refused = s.shortLocked([]*request{{size: total, staged: f.entry}}, p)
	s.discardLocked(f.entry)
	if !elsewhere {
		s.refuseHoldersLocked(sl, f.refused)
	}
	if total.bytes > d.capacity {
		f.refused = fault.New(fault.TooLarge, "it needs at least %s, and the cache disk %s has a capacity of %s",
			sizeText(total.bytes), d.Name, sizeText(d.capacity))
	}
	return f.refused
}

func (s *Store) refuseHoldersLocked(sl *slot, cause error) {
	for h := range sl.holds {
		s.refuseLocked(h, cause)
	}
}
