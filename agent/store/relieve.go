package store

import "slices"

// smallRemainder is what a fill may still write on a filesystem that is past minFree, rather than lose all its work.
var smallRemainder = space{1 << 20, 64}

// relieveLocked gives room back where other writers have eaten into minFree or its margin, or a capacity was lowered.
// It goes by what the filesystems show: running fills made their own room, and what they have written would count twice.
func (s *Store) relieveLocked() {
	if s.deleting > 0 || s.measuring > 0 {
		return
	}
	victims := s.surplusLocked(forPod)
	if len(victims) == 0 {
		victims = s.surplusLocked(optional)
	}
	for _, e := range victims {
		s.evictLocked(e)
	}
	if len(victims) == 0 {
		s.stopOverdrawnFillsLocked()
	}
}

// surplusLocked returns what must go to leave as much free as a write of that priority does.
// For the margin alone, nothing goes that a running fill uses or that a pod's retry will ask for.
func (s *Store) surplusLocked(p priority) []*entry {
	free := s.unreservedRoomLocked(p)
	evictable := s.evictableLocked(keptReady, free.deficit(), nil)
	if p == optional {
		evictable = slices.DeleteFunc(evictable, func(e *entry) bool {
			return e.place.rank == awaitingRetry || e.place.rank == idle && len(e.users) > 0
		})
	}
	victims, _ := takeVictims(evictable, free, func(d *disk) bool { return free.of(d).overdrawn() })
	return victims
}

// stopOverdrawnFillsLocked ends a fill whose reserved room others have taken, and that would write on below minFree.
// It ends one in each sweep, since that may leave enough for the rest.
func (s *Store) stopOverdrawnFillsLocked() {
	overdrawn := func(f *fill) bool {
		if !f.current() || !f.begun || f.committing || f.describes.OnDemand {
			return false
		}
		free := s.unreservedRoomLocked(forPod).onDevice[f.entry.disk.device]
		return free.bytes < 0 && f.unwritten().bytes > smallRemainder.bytes ||
			free.inodes < 0 && f.unwritten().inodes > smallRemainder.inodes
	}
	for f := range s.fills {
		if !overdrawn(f) {
			continue
		}
		s.trimEstimatesLocked()
		s.measureFillLocked(f, func() {
			if overdrawn(f) && s.deleting == 0 {
				_ = s.outgrowLocked(f, f.promised) // which the fill and its holders are told
			}
		})
		return
	}
}
