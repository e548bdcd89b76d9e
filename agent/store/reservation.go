package store

import (
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// overhead is the bytes of entryOverhead.
	overhead = 32 << 10
	// yieldPeriod is how long an entry that ran out of room leaves that room to other fills that are growing.
	yieldPeriod = 30 * time.Second
)

// entryOverhead is reserved with each entry, for its directories, its footprint and its journal.
var entryOverhead = room.Space{Bytes: overhead, Inodes: 10}

// reservation is a fill's claim on its disk. The room that the fill can count on is the size of its directory.
type reservation struct {
	// asked and listingBytes are what the FillFunc has reserved.
	asked        room.Space
	listingBytes int64
	// estimate is the bytes that an archive will probably take. It steers other entries to other disks, and is given
	// up before anything is evicted.
	estimate int64
	// written is what the last walk of the staging found.
	written room.Space
	// unconfirmed is set until the room that evictions were to free is known to be free.
	unconfirmed bool
	// refusal is why the fill was ended for lack of room.
	refusal error
}

// total returns the reservation that the FillFunc's figures amount to, if it asks for that many bytes.
func (r *reservation) total(bytes int64) room.Space {
	return entryOverhead.Plus(room.Space{Bytes: bytes + r.listingBytes, Inodes: r.asked.Inodes})
}

// reserved is the fill's room with its estimate.
func (f *fill) reserved() room.Space { return f.dir.size.AtLeast(room.Space{Bytes: f.estimate}) }

// addEstimateLocked sets aside up to twice an archive's size, out of room that is free anyway.
func (f *fill) addEstimateLocked() {
	if f.spec.Kind == content.Archive {
		free := f.store.allocator.snapshotLocked().Available(f.dir.disk.Name, room.ForOptional)
		f.estimate = min(2*bounded(f.spec.Size), f.dir.size.Bytes+free.Bytes)
	}
}

func (f *fill) request(size room.Space) []room.Request {
	return []room.Request{{
		Size: size, Staged: f.reserved(), StagedOn: f.dir.disk.Name, Fixed: true, Listing: f.spec.OnDemand,
	}}
}

// reserveLocked grows the fill's room to total, and returns once that room is really free. It may release the mutex.
func (f *fill) reserveLocked(total room.Space) error {
	s := f.store
	for f.refusal == nil && f.ctx.Err() == nil {
		if !f.dir.size.Covers(total) {
			f.entry.demand.raise(total, s.config.now())
		}
		size := total.AtLeast(f.dir.size)
		if f.reserved().Covers(size) && !f.unconfirmed {
			f.dir.chargeLocked(size)
			return nil
		}
		if size.Bytes > f.dir.disk.capacity {
			f.stopForRoomLocked(size)
			break
		}
		// The estimate is left out, because the allocator may take it away.
		request := f.request(size)
		request[0].Staged = f.dir.size
		plan, final := s.allocator.planLocked(request, f.entry.purpose())
		switch {
		case !final:
			_ = s.waitLocked(f.ctx) // Its only errors end the loop.
		case plan.Cost != room.NoRoom:
			// Another round follows evictions, since hard links can make them free less than they were charged.
			f.unconfirmed = plan.Cost != room.Free
			f.dir.chargeLocked(size)
			s.allocator.evictLocked(plan.Victims)
		case f.packed != nil:
			s.deleter.discardLocked(f.packed)
			f.packed = nil
		case f.inBackground():
			f.cancel() // What it has staged stays for the next pod, which may evict more.
		default:
			f.stopForRoomLocked(size)
		}
	}
	if f.refusal != nil {
		return f.refusal
	}
	return f.ctx.Err()
}

// reserveFinalLocked makes sure of the room for what the fill has really written.
func (f *fill) reserveFinalLocked(size room.Space) error {
	// It does not count as committing while it waits, or two commits could wait for each other's room.
	f.written, f.phase = size, writing
	defer func() { f.phase = committing }()
	// Its inodes exist already, and those of linked files were never new.
	f.dir.chargeLocked(room.Space{Bytes: f.dir.size.Bytes, Inodes: size.Inodes})
	f.store.wakeLocked()
	return f.reserveLocked(size)
}

// stopForRoomLocked ends a fill whose disk has no room for size. It discards the staging at once, so that another fill
// waits for that room and does not fail as well. If the entry fits on another disk, its holds fill it there.
func (f *fill) stopForRoomLocked(size room.Space) {
	s, e, d := f.store, f.entry, f.dir.disk
	e.demand.raise(size, s.config.now())
	e.demand.fullDisk, e.demand.yieldUntil = d, s.config.now().Add(yieldPeriod)
	f.estimate, f.refusal = 0, s.allocator.tooLargeLocked(size)
	if f.refusal != nil {
		e.failLocked(everyone, f.refusal)
		s.deleter.discardLocked(f.dir)
		return
	}
	snapshot, purpose := s.allocator.snapshotLocked(), e.purpose()
	fitsElsewhere := snapshot.Plan([]room.Request{{Size: size}}, purpose).Cost != room.NoRoom
	f.refusal = snapshot.Shortage(f.request(size), purpose)
	s.deleter.discardLocked(f.dir)
	if !fitsElsewhere {
		e.refuseHoldsLocked(f.refusal)
	}
	if size.Bytes > d.capacity {
		f.refusal = fault.New(fault.TooLarge, "it needs at least %s, and the cache disk %s has a capacity of %s",
			room.BytesText(size.Bytes), d.Name, room.BytesText(d.capacity))
	}
}

// diskRanFullLocked deals with a fill whose write has failed for lack of room, in spite of its reservation.
func (f *fill) diskRanFullLocked(cause error) {
	s, e, d, purpose := f.store, f.entry, f.dir.disk, f.entry.purpose()
	e.demand.raise(room.Space{}, s.config.now())
	e.demand.fullDisk = d
	s.deleter.discardLocked(f.dir)
	e.refuseHoldsLocked(fault.New(fault.NoSpace,
		"the cache disk %s ran full (%s): free some space, raise cache.minFree, or add to cache.disks: %w",
		d.Name, s.allocator.snapshotLocked().Describe(entryOverhead, purpose), cause))
	if d.stateLocked().Free.Inodes < room.SpareInodes { // The next try would not know that it needs more.
		s.allocator.evictOneLocked(d, purpose)
	}
}

func (e *entry) refuseHoldsLocked(cause error) {
	for h := range e.holds {
		h.refuseLocked(cause)
	}
}

// hasRivalLocked reports whether the entry has just run out of room on a filesystem where another fill, which matters
// no less, may still be growing.
func (e *entry) hasRivalLocked(purpose room.Purpose) bool {
	if !e.store.config.now().Before(e.demand.yieldUntil) {
		return false
	}
	for f := range e.store.fills {
		mayGrow := f.spec.Kind == content.Archive || f.spec.Size == content.UnknownSize
		if mayGrow && f.current() && f.dir.disk.device == e.demand.fullDisk.device && f.entry.purpose() >= purpose {
			return true
		}
	}
	return false
}
