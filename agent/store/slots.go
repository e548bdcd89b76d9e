package store

import (
	"cmp"
	"slices"

	"github.com/jobcache/jobcache/internal/content"
)

// fillQueue is the fills that have not finished, in the order of their start.
type fillQueue []*fill

const (
	// Only some of the shared slots go to large fills, so that small ones never queue behind them.
	maxFills, maxLargeFills = 8, 6
	largeFill               = 64 << 20
	// maxBackgroundFills bounds the memory of the fills that hold no slot.
	maxBackgroundFills = maxFills
)

func (q fillQueue) anyIn(p phase) bool {
	return slices.ContainsFunc(q, func(f *fill) bool { return f.isIn(p) })
}

// assignSlots lets as many queued fills run as there are slots for. Besides the shared slots each scope has one of its
// own, so that one tenant's stalled source cannot stop another's fills.
func (q fillQueue) assignSlots() {
	scopes, shared, large := set[string]{}, 0, 0
	for _, running := range []bool{true, false} {
		for _, f := range q {
			if f.hasSlot != running || f.inBackground() {
				continue
			}
			isLarge := f.spec.EagerSize() >= largeFill || f.spec.ManyFiles || f.spec.Size == content.UnknownSize
			f.hasSlot = running || !scopes[f.scope] || shared < maxFills && (!isLarge || large < maxLargeFills)
			if !f.hasSlot {
				continue
			}
			if !running {
				close(f.admitted)
			}
			if scopes[f.scope] {
				shared++
				if isLarge {
					large++
				}
			}
			scopes[f.scope] = true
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
	f.store.fills.assignSlots()
	running := slices.DeleteFunc(slices.Clone(f.store.fills), func(other *fill) bool {
		return !other.inBackground() || other.ctx.Err() != nil
	})
	if len(running) > maxBackgroundFills {
		// What the one with the least progress has staged stays, to be resumed.
		slices.MinFunc(running, func(a, b *fill) int { return cmp.Compare(a.fetched.Load(), b.fetched.Load()) }).cancel(nil)
	}
}
