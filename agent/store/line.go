package store

import (
	"cmp"
	"slices"
	"time"
)

// rank orders entries for eviction, lowest first.
type rank int

const (
	forPeers rank = iota
	halfDone
	idle
	// linkedFrom is an unused entry that a fill links from, or will. It stands in line as idle.
	linkedFrom
	// awaitingRetry is an entry, whole or not, whose pod was deleted before it could start. Only pods take its room.
	awaitingRetry
	keptHalfDone
	keptReady
)

// place is where an entry stands in its disk's line.
type place struct {
	rank    rank
	lastUse time.Time
	entry   *entry
}

func (p place) compare(other place) int {
	return cmp.Or(cmp.Compare(p.rank, other.rank), p.lastUse.Compare(other.lastUse), cmp.Compare(p.entry.name, other.entry.name))
}

// lineUp puts the slot's entries where they now belong in their disks' lines, or takes them out while a pod wants them.
func (sl *slot) lineUp() {
	for _, e := range []*entry{sl.ready, sl.staged, sl.packed} {
		if e == nil {
			continue
		}
		e.leaveLine()
		if sl.wantedByPod() && e != sl.packed {
			continue
		}
		e.place = place{sl.rankOf(e), sl.lastUse, e}
		at, _ := slices.BinarySearchFunc(e.disk.line, e.place, comparePlace)
		e.disk.line = slices.Insert(e.disk.line, at, e)
	}
}

func (sl *slot) rankOf(e *entry) rank {
	switch {
	case e == sl.packed:
		return forPeers
	case sl.keep == nil && !sl.retryUntil.IsZero():
		return awaitingRetry
	case sl.keep == nil && e == sl.staged:
		return halfDone
	case sl.keep == nil:
		return idle
	case e == sl.staged:
		return keptHalfDone
	}
	return keptReady
}

func comparePlace(e *entry, p place) int { return e.place.compare(p) }

func (e *entry) leaveLine() {
	if e.place.entry != nil {
		at, _ := slices.BinarySearchFunc(e.disk.line, e.place, comparePlace)
		e.disk.line, e.place = slices.Delete(e.disk.line, at, at+1), place{}
	}
}

// evictableLocked lists what may go for room, up to a rank, in the order in which it should.
// It reads each disk's line only until that has given enough, so its cost does not grow with the cache.
func (s *Store) evictableLocked(last rank, enough space, useful set[*entry]) []*entry {
	var places []place
	for _, d := range s.disks {
		places = append(places, d.pagePlaces(enough)...)
		var found space
		for _, e := range d.line {
			p := e.place
			if found.covers(enough) || p.rank > last {
				break
			}
			if s.pins[e.name] > 0 {
				continue
			}
			if _, ok := useful[e]; p.rank == idle && (ok || len(e.users) > 0) {
				p.rank = linkedFrom
			} else if p.rank != awaitingRetry { // which the caller may pass over
				found = found.plus(e.size())
			}
			places = append(places, p)
		}
	}
	slices.SortStableFunc(places, place.compare)
	list := make([]*entry, len(places))
	for i, p := range places {
		list[i] = p.entry
	}
	return list
}
