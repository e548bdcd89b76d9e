package store

import (
	"cmp"
	"slices"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// overhead is reserved with each entry, for its directories, its footprint and the rounding to blocks.
	overhead = 32 << 10
	// spareInodes is the fewest free inodes with which a filesystem is not full.
	spareInodes = 16
	// demandMemory is how long the size of an unfinished entry is remembered.
	demandMemory = time.Hour
	// maxPlacements bounds the search for a way to fit a revision on several disks.
	maxPlacements = 10_000
)

// demand is what earlier fills of a key have taught.
type demand struct {
	bytes int64
	until time.Time
	// rivals were growing on the same filesystem when the last fill ran out of room, and avoid is the disk where it did.
	rivals []*fill
	avoid  *disk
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
func (s *Store) leastLocked(e content.Entry) int64 {
	least := min(max(e.EagerSize(), 0), maxBytes) + overhead
	if n := s.demands[e.Key]; n != nil {
		return max(least, n.bytes)
	}
	return least
}

// request asks for room for one entry. findRoomLocked sets disk.
type request struct {
	bytes int64
	// staged is what is there already, and counts towards bytes on its own disk. If pinned, no other disk will do.
	staged *entry
	pinned bool
	// listing is set for an on-demand entry. It is written even with no room, so that its pod starts and reads from the source.
	listing bool
	// predecessors are the entries that it could link from, and avoid a disk to take last.
	predecessors set[*entry]
	avoid        *disk
	disk         *disk
}

func (s *Store) requestLocked(w *want) *request {
	r := &request{bytes: s.leastLocked(w.item.Entry), staged: w.slot.staged, predecessors: s.byLineage[w.item.Lineage], listing: w.item.OnDemand}
	if n := s.demands[w.item.Key]; n != nil {
		r.avoid = n.avoid
		// Coming back for just what it had, it would starve its rival in turn. Doubling ends that in a few rounds.
		if slices.ContainsFunc(n.rivals, func(f *fill) bool { return f.slot.fill == f }) {
			r.bytes *= 2
		}
	}
	return r
}

func (r *request) growthOn(d *disk) int64 {
	if r.staged != nil && r.staged.disk == d {
		return max(r.bytes-r.staged.bytes, 0)
	}
	return r.bytes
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

// room is what may still be reserved: on each disk by its capacity, and on each filesystem by minFree. Either may be negative.
type room struct {
	onDisk   map[*disk]int64
	onDevice map[uint64]int64
	// In room that evictions would make, staleness is highest for the disk whose entry is first in line.
	staleness map[*disk]int64
}

func newRoom() room { return room{map[*disk]int64{}, map[uint64]int64{}, map[*disk]int64{}} }

func (r room) of(d *disk) int64 { return min(r.onDisk[d], r.onDevice[d.device]) }

// deficit is the most by which any disk or filesystem is overdrawn.
func (r room) deficit() (bytes int64) {
	for d := range r.onDisk {
		bytes = max(bytes, -r.of(d))
	}
	return bytes
}

func (r room) add(d *disk, bytes int64) {
	r.onDisk[d] += bytes
	r.onDevice[d.device] += bytes
}

func (s *Store) roomLocked() room {
	r := newRoom()
	for _, d := range s.usableLocked() {
		fs := d.filesystemLocked()
		r.onDisk[d] = d.capacity - d.charged
		r.onDevice[d.device] = fs.free - s.config.MinFree.Of(fs.size)
		if fs.noInodes {
			r.onDevice[d.device] = min(r.onDevice[d.device], 0)
		}
	}
	for _, d := range s.usableLocked() {
		r.onDevice[d.device] -= d.pageWrites
	}
	for f := range s.fills {
		if f.slot.fill == f {
			r.onDevice[f.entry.disk.device] -= max(f.entry.bytes-f.written, 0)
		}
	}
	return r
}

// findRoomLocked gives every request a disk, and returns the entries whose eviction makes them all fit.
// If the figures are in flux, it returns a channel to wait for instead. since is when the caller began to ask.
func (s *Store) findRoomLocked(requests []*request, since time.Time, forPod bool) (victims []*entry, settled <-chan struct{}, ok bool) {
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
	if len(useful) == 0 && s.placeLocked(requests, s.roomLocked(), newRoom()) {
		return nil, nil, true
	}
	victims, ok = s.planLocked(requests, linkedFrom, useful)
	if ok && len(victims) == 0 {
		return nil, nil, true
	}
	if s.deleting > 0 || s.remeasureLocked(requests, since, !ok) {
		return nil, s.settled.next(), false
	}
	if !ok && s.trimEstimatesLocked() {
		victims, ok = s.planLocked(requests, linkedFrom, useful)
	}
	if !ok && forPod {
		victims, ok = s.planLocked(requests, keptReady, useful)
	}
	return victims, nil, ok
}

func (s *Store) planLocked(requests []*request, last rank, useful set[*entry]) ([]*entry, bool) {
	free, reclaimable := s.roomLocked(), newRoom()
	enough := free.deficit()
	for _, r := range requests {
		enough = min(enough+r.bytes, maxBytes)
	}
	evictable := s.evictableLocked(last, enough, useful)
	for i, e := range slices.Backward(evictable) {
		reclaimable.add(e.disk, e.bytes)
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
	more, _ := takeVictims(rest, free, func(d *disk) bool { return devices[d.device] && free.onDevice[d.device] < 0 })
	return append(victims, more...), true
}

// takeVictims takes entries in order while their disk is short, and credits them to free.
func takeVictims(evictable []*entry, free room, short func(*disk) bool) (victims, rest []*entry) {
	for _, e := range evictable {
		if short(e.disk) {
			victims = append(victims, e)
			free.add(e.disk, e.bytes)
		} else {
			rest = append(rest, e)
		}
	}
	return victims, rest
}

// placeLocked puts each request, the largest first, on the disk with the most room, and backtracks where that leads nowhere.
// On success it has taken them out of free.
func (s *Store) placeLocked(requests []*request, free, reclaimable room) bool {
	requests = slices.SortedStableFunc(slices.Values(requests), func(a, b *request) int { return cmp.Compare(b.bytes, a.bytes) })
	most := func(d *disk) int64 {
		return min(free.onDisk[d]+reclaimable.onDisk[d], free.onDevice[d.device]+reclaimable.onDevice[d.device])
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
			if free.of(d) >= r.growthOn(d) {
				return 1, free.of(d)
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
			growth := r.growthOn(d)
			if r.pinned && d != r.staged.disk || growth > most(d) && !r.listing || tries == maxPlacements {
				continue
			}
			tries++
			free.add(d, -growth)
			if r.disk = d; place(rest[1:]) {
				return true
			}
			free.add(d, growth)
		}
		return false
	}
	return place(requests)
}

// remeasureLocked starts to measure the running fills if minFree may be what is short, and reports whether to wait for that.
// What a fill has written since it was last measured counts twice: as reserved, and as gone from the filesystem.
// That may cost an early eviction, to keep the walks to a tenth of the time, but never a refusal.
func (s *Store) remeasureLocked(requests []*request, since time.Time, refusing bool) bool {
	var wanted int64
	for _, r := range requests {
		if r.pinned {
			wanted += r.growthOn(r.staged.disk)
		} else {
			wanted += r.bytes
		}
	}
	free := s.roomLocked()
	for f := range s.fills {
		due := f.measuredAt
		if !refusing {
			due = due.Add(10 * f.measureTook)
		}
		if f.slot.fill == f && f.begun && due.Before(since) && free.onDevice[f.entry.disk.device] < wanted {
			s.measureLocked(f.entry, func(bytes int64, took time.Duration) {
				f.written, f.measuredAt, f.measureTook = bytes, time.Now(), took
			})
		}
	}
	return s.measuring > 0
}

// measureLocked walks an entry in the background, and calls done under the mutex. Reservations wait for it.
func (s *Store) measureLocked(e *entry, done func(bytes int64, took time.Duration)) {
	s.measuring++
	path := e.disk.path(e.area, e.name)
	s.startLocked(e.disk, func() {
		start := time.Now()
		bytes := sizeOf(s.ctx, path)
		s.mu.Lock()
		defer s.unlock()
		done(bytes, time.Since(start))
		s.measuring--
		s.settled.fire()
	})
}

// addEstimateLocked reserves up to twice an archive's size, out of room that is free anyway.
func (s *Store) addEstimateLocked(f *fill) {
	if e := f.entry; f.describes.Kind == content.Archive {
		estimate := 2 * min(f.describes.Size, maxBytes)
		e.charge(e.bytes + max(min(estimate-e.bytes, s.roomLocked().of(e.disk)), 0))
	}
}

// trimEstimatesLocked takes back what fills have not asked for, and reports whether there was any.
func (s *Store) trimEstimatesLocked() bool {
	trimmed := false
	for f := range s.fills {
		if f.slot.fill == f && f.entry.bytes > f.promised {
			f.entry.charge(f.promised)
			trimmed = true
		}
	}
	return trimmed
}
