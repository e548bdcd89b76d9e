package store

import (
	"cmp"
	"slices"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// overhead is the bytes of entryOverhead.
	overhead = 32 << 10
	// demandMemory is how long the size of an unfinished entry is remembered.
	demandMemory = time.Hour
	// rivalPatience is how long an entry that ran out of room leaves that room to the fills that it lost to.
	rivalPatience = 30 * time.Second
	// maxPlacements bounds the search for a way to fit a revision on several disks.
	maxPlacements = 10_000
)

// demand is what earlier fills of a key have taught.
type demand struct {
	size  space
	until time.Time
	// rivals were growing on the same filesystem when the last fill ran out of room, and avoid is the disk where it did.
	rivals []*fill
	avoid  *disk
	// yieldUntil is when the rivals stop counting.
	yieldUntil time.Time
}

func (s *Store) demandLocked(key content.Key) *demand {
	n := s.demands[key]
	if n == nil {
		n = &demand{}
		s.demands[key] = n
	}
	n.until = s.config.Now().Add(demandMemory)
	return n
}

// leastLocked returns the room that an entry is known to need.
func (s *Store) leastLocked(e content.Entry) space {
	if n := s.demands[e.Key]; n != nil {
		return leastOf(e).atLeast(n.size)
	}
	return leastOf(e)
}

// request asks for room for one entry. findRoomLocked sets disk.
type request struct {
	size space
	// staged is what is there already, and counts towards size on its own disk. If pinned, no other disk will do.
	staged *entry
	pinned bool
	// listing is set for an on-demand entry.
	listing bool
	// predecessors are the entries that it could link from, and avoid a disk to take last.
	predecessors set[*entry]
	avoid        *disk
	disk         *disk
}

func (s *Store) requestLocked(w *want) *request {
	r := &request{
		size: s.leastLocked(w.item.Entry), staged: w.slot.staged,
		predecessors: s.byLineage[w.item.Lineage], listing: w.item.OnDemand,
	}
	if n := s.demands[w.item.Key]; n != nil {
		r.avoid = n.avoid
	}
	return r
}

// hasRivalLocked reports whether a fill that an entry lost its room to is still growing, at no lower a priority.
func (s *Store) hasRivalLocked(key content.Key, p priority) bool {
	n := s.demands[key]
	return n != nil && slices.ContainsFunc(n.rivals, func(f *fill) bool { return f.current() && f.slot.priority() >= p })
}

func (r *request) growthOn(d *disk) space {
	if r.staged != nil && r.staged.disk == d {
		return r.size.beyond(r.staged.size())
	}
	return r.size
}

// liking ranks a disk by the work that it saves.
func (r *request) liking(d *disk) int {
	if d == r.avoid {
		return -1
	}
	if r.staged != nil && r.staged.disk == d {
		return 2
	}
	for e := range r.predecessors {
		if e.disk == d {
			return 1
		}
	}
	return 0
}

// findRoomLocked gives every request a disk, and returns the entries whose eviction makes them all fit.
// If the figures are in flux, it returns a channel to wait for instead. since is when the caller began to ask.
func (s *Store) findRoomLocked(requests []*request, since time.Time, p priority) (victims []*entry, settled <-chan struct{}, ok bool) {
	if s.measuring > 0 {
		return nil, s.settled.next(), false
	}
	useful := set[*entry]{}
	for _, r := range requests {
		for e := range r.predecessors {
			useful[e] = struct{}{}
		}
	}
	// A predecessor's disk is worth evictions, so it takes the long way.
	if len(useful) == 0 && s.placeLocked(requests, s.roomLocked(p), newRoom()) {
		return nil, nil, true
	}
	victims, ok = s.planLocked(requests, s.roomLocked(p), linkedFrom, useful)
	if ok && len(victims) == 0 {
		return nil, nil, true
	}
	if s.deleting > 0 || s.remeasureLocked(requests, p, since, !ok) {
		return nil, s.settled.next(), false
	}
	if !ok && s.trimEstimatesLocked() {
		victims, ok = s.planLocked(requests, s.roomLocked(p), linkedFrom, useful)
	}
	if !ok && s.releasingLocked() {
		return nil, s.settled.next(), false
	}
	if !ok && p == forPod {
		victims, ok = s.planLocked(requests, s.roomLocked(p), p.reach(), useful)
	}
	if !ok && s.measuresAreStaleLocked(requests, p, useful) && s.remeasureLocked(requests, p, time.Now(), true) {
		return nil, s.settled.next(), false
	}
	return victims, nil, ok
}

// releasingLocked reports whether room is about to come back by itself: from pages that are being deleted,
// or from a fill that is being flushed, which then gives up its packed bytes and the rest of its reservation.
func (s *Store) releasingLocked() bool {
	for _, d := range s.disks {
		if d.pageDeletions > 0 {
			return true
		}
	}
	for f := range s.fills {
		if f.committing && f.current() {
			return true
		}
	}
	return false
}

func (s *Store) planLocked(requests []*request, free room, last rank, useful set[*entry]) ([]*entry, bool) {
	reclaimable := newRoom()
	var wanted space
	for _, r := range requests {
		wanted = wanted.plus(r.size).atMost(noLimit)
	}
	enough := space{bytes: free.deficit().bytes + wanted.bytes}
	for _, onDevice := range free.onDevice {
		enough.inodes = max(enough.inodes, wanted.inodes-onDevice.inodes)
	}
	evictable := s.evictableLocked(last, enough, useful)
	for i, e := range slices.Backward(evictable) {
		reclaimable.add(e.disk, e.size())
		reclaimable.staleness[e.disk] = int64(len(evictable) - i)
	}
	if !s.placeLocked(requests, free, reclaimable) {
		return nil, false
	}
	disks, devices := map[*disk]bool{}, map[uint64]bool{}
	for _, r := range requests {
		disks[r.disk], devices[r.disk.device] = true, true
	}
	victims, rest := takeVictims(evictable, free, func(d *disk) bool { return disks[d] && free.onDisk[d] < 0 })
	more, _ := takeVictims(rest, free, func(d *disk) bool { return devices[d.device] && free.onDevice[d.device].overdrawn() })
	return append(victims, more...), true
}

// takeVictims takes entries in order while their disk is short, and credits them to free.
func takeVictims(evictable []*entry, free room, short func(*disk) bool) (victims, rest []*entry) {
	for _, e := range evictable {
		if short(e.disk) {
			victims = append(victims, e)
			free.add(e.disk, e.size())
		} else {
			rest = append(rest, e)
		}
	}
	return victims, rest
}

// placeLocked puts each request, the largest first, on the disk with the most room, and backtracks where that leads nowhere.
// On success it has taken them out of free.
func (s *Store) placeLocked(requests []*request, free, reclaimable room) bool {
	requests = slices.SortedStableFunc(slices.Values(requests), func(a, b *request) int { return cmp.Compare(b.size.bytes, a.size.bytes) })
	var listings space
	fits := func(r *request, d *disk) bool {
		growth, onDevice := r.growthOn(d), free.onDevice[d.device].plus(reclaimable.onDevice[d.device])
		if r.listing {
			return s.listingFitsLocked(d, growth.plus(listings), onDevice.plus(listings))
		}
		return onDevice.covers(growth) && free.onDisk[d]+reclaimable.onDisk[d] >= growth.bytes
	}
	tries := 0
	var place func([]*request) bool
	place = func(rest []*request) bool {
		if len(rest) == 0 {
			return true
		}
		r := rest[0]
		// Among disks that must evict, the one with the least recently used entry goes first.
		worth := func(d *disk) (fits int, merit int64) {
			if free.of(d).covers(r.growthOn(d)) {
				return 1, free.of(d).bytes
			}
			return 0, reclaimable.staleness[d]
		}
		disks := s.usableLocked()
		slices.SortStableFunc(disks, func(a, b *disk) int {
			fitsA, meritA := worth(a)
			fitsB, meritB := worth(b)
			return cmp.Or(r.liking(b)-r.liking(a), fitsB-fitsA, cmp.Compare(meritB, meritA), cmp.Compare(free.onDisk[b], free.onDisk[a]))
		})
		for _, d := range disks {
			if r.pinned && d != r.staged.disk || !fits(r, d) || tries == maxPlacements {
				continue
			}
			tries++
			growth, before := r.growthOn(d), listings
			if r.listing {
				listings = listings.plus(growth)
			}
			free.add(d, growth.negated())
			r.disk = d
			if place(rest[1:]) {
				return true
			}
			free.add(d, growth)
			listings = before
		}
		return false
	}
	return place(requests)
}

// addEstimateLocked reserves up to twice an archive's size, out of room that is free anyway.
func (s *Store) addEstimateLocked(f *fill) {
	if e := f.entry; f.describes.Kind == content.Archive {
		more := min(2*bounded(f.describes.Size)-e.bytes, s.roomLocked(optional).of(e.disk).bytes)
		e.charge(e.size().plus(space{bytes: max(more, 0)}))
	}
}

// trimEstimatesLocked takes back what fills have not asked for, and reports whether there was any.
func (s *Store) trimEstimatesLocked() bool {
	trimmed := false
	for f := range s.fills {
		if f.current() && f.entry.bytes > f.promised.bytes {
			f.entry.charge(f.promised)
			trimmed = true
		}
	}
	return trimmed
}
