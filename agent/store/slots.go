package store

import (
	"cmp"
	"slices"

	"github.com/jobcache/jobcache/internal/content"
)

// fillQueue is the fills that have not finished, in the order of their start.
type fillQueue []*fill

const (
	// These are for a small node. Only some of the shared slots go to large fills, so that small ones never queue behind them.
	maxFills, maxLargeFills = 8, 6
	largeFill               = 64 << 20
	// maxStreamedFills have slots of their own, since a pod cannot start before all of its Streaming items have begun.
	maxStreamedFills = 32
	// maxBackgroundFills bounds the memory of the fills that hold no slot.
	maxBackgroundFills = maxFills
)

func (q fillQueue) anyIn(p phase) bool {
	return slices.ContainsFunc(q, func(f *fill) bool { return f.isIn(p) })
}

// slots counts the fills that are running.
type slots struct {
	byScope map[string]int
	// shared leaves out one fill of each scope and those that are streamed. large is a part of shared.
	shared, large, streamed int
}

func (f *fill) isLarge() bool {
	return f.spec.EagerSize() >= largeFill || f.spec.ManyFiles || f.spec.Size == content.UnknownSize
}

func (s *slots) add(f *fill) {
	if s.byScope[f.scope]++; f.streamed {
		s.streamed++
	} else if s.byScope[f.scope] > 1 {
		s.shared++
		if f.isLarge() {
			s.large++
		}
	}
}

func (s *slots) haveRoom(f *fill, scale int) bool {
	if f.streamed {
		return s.byScope[f.scope] == 0 || s.streamed < maxStreamedFills*scale
	}
	return s.byScope[f.scope] == 0 || s.shared < maxFills*scale && (!f.isLarge() || s.large < maxLargeFills*scale)
}

// assignSlotsLocked lets as many queued fills run as there are slots for. Besides the shared slots each scope has one
// of its own, so that one tenant's stalled source cannot stop another's fills. A free shared slot goes to the scope that
// has the fewest. Fills that pods wait for go first, and do not count the slots that prefetches have.
func (s *Store) assignSlotsLocked() {
	used, scale := slots{byScope: map[string]int{}}, max(s.config.Scale, 1)
	for _, forPods := range []bool{true, false} {
		var queued []*fill
		for _, f := range s.fills {
			switch {
			case f.inBackground() || f.entry.wantedByPod() != forPods:
			case f.hasSlot:
				used.add(f)
			default:
				queued, f.podSeen = append(queued, f), forPods
			}
		}
		for {
			queued = slices.DeleteFunc(queued, func(f *fill) bool { return f.hasSlot || !used.haveRoom(f, scale) })
			if len(queued) == 0 {
				break
			}
			next := slices.MinFunc(queued, func(a, b *fill) int { return used.byScope[a.scope] - used.byScope[b.scope] })
			next.hasSlot = true
			close(next.admitted)
			used.add(next)
		}
	}
}

// inBackground reports whether the fill goes on for the pod that may replace a deleted one.
func (f *fill) inBackground() bool { return f.current() && len(f.entry.holds) == 0 }

// moveToBackgroundLocked gives the slot of a fill that has lost its last hold to the fills that pods wait for.
func (f *fill) moveToBackgroundLocked() {
	if f.phase == queued { // It has no credentials yet, and can get none without a pod.
		f.cancel(nil)
	}
	f.store.assignSlotsLocked()
	running := slices.DeleteFunc(slices.Clone(f.store.fills), func(other *fill) bool {
		return !other.inBackground() || other.ctx.Err() != nil
	})
	if len(running) > maxBackgroundFills {
		// What the one with the least progress has staged stays, to be resumed.
		slices.MinFunc(running, func(a, b *fill) int { return cmp.Compare(a.fetched.Load(), b.fetched.Load()) }).cancel(nil)
	}
}
