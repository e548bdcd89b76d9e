package store

import (
	"cmp"
	"slices"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// Only some of the shared slots go to large fills, so that small ones never queue behind them.
	maxFills, maxLargeFills = 8, 6
	largeFill               = 64 << 20
	// maxBackgroundFills bounds the memory of the fills that hold no slot.
	maxBackgroundFills = maxFills
)

// slots limits how many fills run at once. Each scope also has one slot of its own, so that one tenant's stalled
// source cannot stop another's fills. They are channels because a fill waits for either kind.
type slots struct{ shared, large chan struct{} }

func newSlots() slots {
	return slots{shared: make(chan struct{}, maxFills), large: make(chan struct{}, maxLargeFills)}
}

func ownSlotOf(scope string, fills set[*fill]) chan struct{} {
	for f := range fills {
		if f.scope == scope {
			return f.ownSlot
		}
	}
	return make(chan struct{}, 1)
}

// acquire waits until a fill may run or is cancelled. Either way, the fill must release the slots that it returns.
func (p slots) acquire(f *fill) (held []chan struct{}) {
	needed := []chan struct{}{p.shared}
	if f.spec.EagerSize() >= largeFill || f.spec.ManyFiles || f.spec.Size == content.UnknownSize {
		needed = []chan struct{}{p.large, p.shared}
	}
	for _, slot := range needed {
		select {
		case slot <- struct{}{}:
			held = append(held, slot)
		case f.ownSlot <- struct{}{}:
			releaseSlots(held)
			return []chan struct{}{f.ownSlot}
		case <-f.ctx.Done():
			return held
		}
	}
	return held
}

func releaseSlots(held []chan struct{}) {
	for _, slot := range held {
		<-slot
	}
}

func (f *fill) releaseSlotsLocked() {
	releaseSlots(f.heldSlots)
	f.heldSlots = nil
}

// inBackground reports whether the fill goes on for the pod that may replace a deleted one.
func (f *fill) inBackground() bool { return f.current() && len(f.entry.holds) == 0 }

// moveToBackgroundLocked gives the slot of a fill that has lost its last hold to the fills that pods wait for.
func (f *fill) moveToBackgroundLocked() {
	if f.phase == queued { // It has no credentials yet, and can get none without a pod.
		f.cancel()
		return
	}
	f.releaseSlotsLocked()
	var running []*fill
	for other := range f.store.fills {
		if other.inBackground() && other.ctx.Err() == nil {
			running = append(running, other)
		}
	}
	if len(running) > maxBackgroundFills {
		// What the one with the least progress has staged stays, to be resumed.
		slices.MinFunc(running, func(a, b *fill) int { return cmp.Compare(a.fetched.Load(), b.fetched.Load()) }).cancel()
	}
}
