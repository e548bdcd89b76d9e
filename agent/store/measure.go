package store

import "time"

// measurement is what a walk of a running fill found.
type measurement struct {
	written space
	// free is freeWithoutDeletionsLocked when the walk began.
	free space
	// at is when the walk ended, by the real clock.
	at   time.Time
	took time.Duration
}

// unwritten is the part of a fill's reservation that the filesystem does not show yet, as far as is known.
func (f *fill) unwritten() space { return f.entry.size().beyond(f.measured.written) }

// remeasureLocked starts to measure the running fills if minFree may be what is short, and reports whether to wait for that.
// What a fill has written since it was last measured counts twice: as reserved, and as gone from the filesystem.
// That may cost an early eviction, to keep the walks to a tenth of the time, but never a refusal.
func (s *Store) remeasureLocked(requests []*request, p priority, since time.Time, refusing bool) bool {
	var wanted space
	for _, r := range requests {
		if r.pinned {
			wanted = wanted.plus(r.growthOn(r.staged.disk))
		} else {
			wanted = wanted.plus(r.size)
		}
	}
	free := s.roomLocked(p)
	for f := range s.fills {
		due := f.measured.at
		if !refusing {
			due = due.Add(10 * f.measured.took)
		}
		if f.current() && f.begun && !f.committing && due.Before(since) && !free.onDevice[f.entry.disk.device].covers(wanted) {
			s.measureFillLocked(f, func() {})
		}
	}
	return s.measuring > 0
}

// measuresAreStaleLocked reports whether the requests would fit, if all that the filesystems have lost since the running
// fills were measured was written by those fills. They go on writing while they are measured, and afterwards.
func (s *Store) measuresAreStaleLocked(requests []*request, p priority, useful set[*entry]) bool {
	free, doubtful := s.roomLocked(p), false
	for f := range s.fills {
		if !f.current() || !f.begun {
			continue
		}
		d := f.entry.disk
		if lost := f.measured.free.beyond(s.freeWithoutDeletionsLocked(d)).atMost(f.unwritten()); lost != (space{}) {
			free.addToDevice(d, lost)
			doubtful = true
		}
	}
	if !doubtful {
		return false
	}
	_, ok := s.planLocked(requests, free, p.reach(), useful)
	return ok
}

// freeWithoutDeletionsLocked is a figure that falls by what is written to the disk, and that our deletions do not raise.
func (s *Store) freeWithoutDeletionsLocked(d *disk) space {
	return d.filesystemLocked().free.minus(s.freed)
}

// measureFillLocked updates f.measured in the background, and then calls done under the mutex.
func (s *Store) measureFillLocked(f *fill, done func()) {
	start, free := time.Now(), s.freeWithoutDeletionsLocked(f.entry.disk)
	s.measureLocked(f.entry, func(size space) {
		if !f.committing { // which has the final figure, and may have renamed the directory during the walk
			f.measured = measurement{written: size, free: free, at: time.Now(), took: time.Since(start)}
		}
		done()
	})
}

// measureLocked walks an entry in the background, and calls done under the mutex. Reservations wait for it.
func (s *Store) measureLocked(e *entry, done func(space)) {
	s.measuring++
	path := e.disk.path(e.area, e.name)
	s.startLocked(e.disk, func() {
		size := sizeOf(s.ctx, path)
		s.mu.Lock()
		defer s.unlock()
		done(size)
		s.measuring--
		s.settled.fire()
	})
}
