package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// EntryError says which item could not be had. It unwraps to the fault.
type EntryError struct {
	Item content.Item
	Err  error
}

func (e *EntryError) Error() string { return e.Item.Name + ": " + e.Err.Error() }

func (e *EntryError) Unwrap() error { return e.Err }

// Acquire registers a hold, reserves room for all of its missing entries or for none, fills them, and waits.
//
// When ctx ends, the hold stays pending and its fills go on, and a repeat joins them. If it was waiting for a withheld
// entry, the error is an *EntryError with the cause. After a fill's *EntryError the hold stays too, and repeats get the
// same error until a back-off has passed. After fault.NoSpace a pending hold is gone.
// A repeat with another revision replaces the hold, and deletes its views.
func (s *Store) Acquire(ctx context.Context, asked Hold, fill FillFunc) (*Lease, error) {
	if err := checkHold(asked); err != nil {
		return nil, fault.New(fault.InvalidSpec, "%w", err)
	}
	a, err := s.holds.register(asked)
	if err != nil {
		return nil, err
	}
	for {
		dirs, err := a.wait(ctx, fill)
		if err != nil {
			return nil, err
		}
		g := &grant{store: s, hold: a.hold, dirs: dirs}
		if lease, err := g.run(ctx); !errors.Is(err, errGrantAgain) {
			return lease, err
		}
	}
}

// Prefetch marks an entry as prefetched until CancelPrefetch, fills it or joins the fill that is running, and waits.
// namespace is whose credentials fill uses, and retention counts from CancelPrefetch.
//
// A prefetched entry does not expire, and is always stored under its own key. It evicts only unused entries. If a pod
// needs its room, it is evicted and shows as Failed with fault.NoSpace. The mark outlasts any error, and also a restart
// if the entry is ready. Only a call starts a fill, so repeat it after an error. Within a back-off, a repeat returns
// the same error and changes nothing.
func (s *Store) Prefetch(
	ctx context.Context, wanted content.Entry, namespace string, retention time.Duration, fill FillFunc,
) error {
	if err := checkEntry(wanted); err != nil {
		return fault.New(fault.InvalidSpec, "%w", err)
	}
	return s.whileOpen(func() error {
		var a acquisition
		s.locked(func() {
			a.hold = s.entries.ensureLocked(wanted).addPrefetchLocked(wanted, retention)
			a.hold.Job.Namespace = namespace
		})
		_, err := a.wait(ctx, fill)
		if failed, ok := errors.AsType[*EntryError](err); ok {
			return failed.Err
		}
		return err
	})
}

// CancelPrefetch ends a prefetch, whose waiting calls get ErrReleased. A key that is not prefetched is no error.
func (s *Store) CancelPrefetch(key content.Key) {
	s.mu.Lock()
	defer s.unlock()
	if e := s.entries.byKey[key]; e != nil && e.prefetch != nil {
		h := e.prefetch
		e.prefetch = nil
		h.dropLocked(ErrReleased)
	}
}

// acquisition is one call that waits for a hold's entries.
type acquisition struct {
	hold *hold
	// refusals is the hold's count when the call began. Those refusals were meant for earlier calls.
	refusals int
}

// wait returns the directory of each item, once they are all whole.
func (a *acquisition) wait(ctx context.Context, fill FillFunc) ([]*directory, error) {
	h, s := a.hold, a.hold.store
	s.mu.Lock()
	defer s.unlock()
	for {
		ready, err := a.advanceLocked(ctx, fill)
		if err != nil {
			return nil, err
		}
		if !ready {
			if err := s.waitLocked(ctx); err != nil {
				return nil, cmp.Or(a.withheldLocked(), err)
			}
			continue
		}
		dirs := make([]*directory, len(h.Revision.Items))
		for i, item := range h.Revision.Items {
			dirs[i] = h.byKey[item.Key].entry.ready
		}
		var damaged bool
		s.unlocked(func() { damaged = slices.ContainsFunc(dirs, (*directory).quarantineIfDataIsMissing) })
		if !damaged {
			return dirs, nil
		}
	}
}

// withheldLocked returns the cause for which one of the hold's entries is withheld from it, or nil.
func (a *acquisition) withheldLocked() error {
	for _, b := range a.hold.bindings {
		if dir := b.entry.ready; dir != nil && !a.hold.mayUseLocked(dir) && !dir.store.closed() {
			return &EntryError{Item: b.item, Err: dir.withheldFor}
		}
	}
	return nil
}

// advanceLocked starts the fills and checks that the hold still needs, and reports whether it needs none.
func (a *acquisition) advanceLocked(ctx context.Context, fill FillFunc) (ready bool, failed error) {
	h := a.hold
	if h.store.closed() {
		return false, ErrClosed
	}
	if h.refusals != a.refusals {
		return false, h.refusal
	}
	var missing []*binding
	ready, tooLarge := true, false
	for _, b := range h.bindings {
		if !h.isPrefetch && b.entry.ready == nil && (b.entry.fill == nil || b.entry.spec.Key != b.item.Key) {
			h.rebindLocked(b)
		}
		if dir := b.entry.ready; dir != nil {
			dir.startVerifyLocked()
			ready = ready && dir.verified && h.mayUseLocked(dir)
			continue
		}
		ready, b.hit = false, false
		err := a.failureLocked(b)
		if err == nil && b.entry.fill == nil {
			missing = append(missing, b)
		}
		if err != nil && failed == nil {
			failed = &EntryError{Item: b.item, Err: err}
		}
		tooLarge = tooLarge || fault.ReasonOf(err) == fault.TooLarge
	}
	// After any other failure, the remaining items are fetched while the failed one waits for its next try.
	if len(missing) > 0 && !tooLarge {
		if err := a.startFillsLocked(ctx, missing, fill); err != nil {
			h.refuseLocked(err)
			return false, err
		}
	}
	return ready, failed
}

// failureLocked returns why the hold cannot have an entry that is not ready, or nil if it may wait or fill it.
func (a *acquisition) failureLocked(b *binding) error {
	h, e := a.hold, b.entry
	if h.isPrefetch && e.fill != nil {
		return nil
	}
	err := e.recentFailure(h.scope(), h.store.config.now())
	switch {
	case e.fill != nil:
	case err == nil:
		err = h.store.allocator.tooLargeLocked(b.leastSize())
		if err != nil {
			e.failLocked(everyone, err)
		}
	case e.shown == nil:
		e.showLossLocked(err)
	}
	return err
}

// startFillsLocked reserves room for all of the missing entries and starts their fills, or does neither.
// If it does neither and returns nil, the caller must wait and try again.
func (a *acquisition) startFillsLocked(ctx context.Context, missing []*binding, run FillFunc) error {
	h, s := a.hold, a.hold.store
	purpose := room.ForPod
	if h.isPrefetch {
		purpose = room.ForPrefetch
	}
	requests := make([]room.Request, len(missing))
	for i, b := range missing {
		requests[i] = b.request()
	}
	plan, final := s.allocator.planLocked(requests, purpose)
	if !final {
		return nil
	}
	if plan.Cost == room.NoRoom {
		return a.noSpaceLocked(requests, purpose)
	}
	// If an entry that lost its room to a growing fill came back for the same room, the two could stop each other for
	// ever. Asking for twice as much ends that in a few rounds.
	doubled := false
	for i, b := range missing {
		if b.entry.hasRivalLocked(purpose) {
			requests[i].Size, doubled = requests[i].Size.Plus(requests[i].Size), true
		}
	}
	if doubled {
		plan, final = s.allocator.planLocked(requests, purpose)
	}
	if !final || plan.Cost == room.NoRoom {
		return nil
	}
	s.allocator.evictLocked(plan.Victims)
	for i, b := range missing {
		at := slices.IndexFunc(s.disks, func(d *disk) bool { return d.Name == plan.Disks[i] })
		startFillLocked(ctx, b, h.scope(), s.disks[at], requests[i].Size, run)
	}
	for _, b := range missing {
		b.entry.fill.addEstimateLocked()
	}
	return nil
}

// noSpaceLocked explains why the requests do not fit, and says so if waiting cannot help.
func (a *acquisition) noSpaceLocked(requests []room.Request, purpose room.Purpose) error {
	var whole []room.Request
	counted := set[*entry]{}
	for _, b := range a.hold.bindings {
		size := b.leastSize()
		if b.entry.ready != nil {
			size = b.entry.ready.size
		}
		if !counted[b.entry] {
			whole, counted[b.entry] = append(whole, room.Request{Size: size}), true
		}
	}
	snapshot := a.hold.store.allocator.snapshotLocked()
	return cmp.Or(snapshot.NeverFits(whole, purpose), snapshot.Shortage(requests, purpose))
}

// leastSize returns the room that the item is known to need.
func (b *binding) leastSize() room.Space {
	return entryOverhead.Plus(room.Space{Bytes: bounded(b.item.EagerSize())}).AtLeast(b.entry.demand.size)
}

func (b *binding) request() room.Request {
	e := b.entry
	r := room.Request{Size: b.leastSize(), Listing: b.item.OnDemand, Lineage: string(b.item.Lineage)}
	if e.staged != nil {
		r.Staged, r.StagedOn = e.staged.size, e.staged.disk.Name
	}
	if e.demand.fullDisk != nil {
		r.Avoid = e.demand.fullDisk.Name
	}
	for dir := range e.store.entries.byLineage[b.item.Lineage] {
		r.LineageOn = append(r.LineageOn, dir.disk.Name)
	}
	return r
}
