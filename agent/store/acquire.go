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
// For a Streaming item it waits only until the fill is readable, and the caller then sees it through with Await.
//
// When ctx ends, the hold stays pending and its fills go on, and a repeat joins them. If it was waiting for a withheld
// entry, the error is an *EntryError with the cause. After a fill's *EntryError the hold stays too, and repeats get the
// same error until a back-off has passed. After an error with the trait fault.LacksRoom a pending hold is gone.
// A repeat with another revision replaces the hold, and deletes its views.
func (s *Store) Acquire(ctx context.Context, asked Hold, fill FillFunc) (*Lease, error) {
	if err := checkHold(asked); err != nil {
		return nil, fault.New(fault.InvalidSpec, "%w", err)
	}
	a := acquisition{fill: fill}
	err := s.holds.withFiles(asked.ID, func(old *hold) (err error) {
		held := s.accounts.sums[asked.Job.Namespace].Pods
		if a.hold, err = s.holds.registerLocked(old, asked); err != nil {
			return err
		}
		a.refusal = a.hold.refusal
		return a.hold.admitLocked(held)
	})
	if err != nil {
		return nil, err
	}
	for {
		dirs, err := a.wait(ctx)
		if err != nil {
			return nil, err
		}
		var lease *Lease
		err = s.holds.withFiles(asked.ID, func(*hold) (err error) {
			lease, err = a.hold.grantLocked(ctx, dirs)
			return err
		})
		if !errors.Is(err, errGrantAgain) {
			return lease, err
		}
	}
}

// Await waits until the entry of a hold's Streaming item is whole, and fills it unless another call does.
// Repeat it after an error. Within a back-off, a repeat returns the same error.
func (s *Store) Await(ctx context.Context, id string, key content.Key, fill FillFunc) error {
	return s.whileOpen(func() error {
		a := acquisition{fill: fill, only: key}
		s.locked(func() {
			if a.hold = s.holds.byID[id]; a.hold != nil {
				a.refusal = a.hold.refusal
			}
		})
		if a.hold == nil {
			return ErrReleased
		}
		return a.waitForOne(ctx)
	})
}

// Prefetch marks an entry as prefetched until CancelPrefetch, fills it or joins the fill that is running, and waits.
// namespace is whose credentials fill uses and whose quota must have room, and retention counts from CancelPrefetch.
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
		a := acquisition{fill: fill}
		var err error
		s.locked(func() {
			e := s.entries.ensureLocked(wanted)
			a.hold = e.addPrefetchLocked(wanted, retention)
			a.hold.Job.Namespace, a.refusal = namespace, a.hold.refusal
			err = e.admitPrefetchLocked(namespace)
		})
		if err == nil {
			err = a.waitForOne(ctx)
		}
		s.entries.with(wanted.Key, func(e *entry) {
			if err != nil {
				e.prefetchFailedLocked(namespace)
			}
			s.accounts.enforceLocked()
		})
		return err
	})
}

// CancelPrefetch ends a prefetch, whose waiting calls get ErrReleased. A key that is not prefetched is no error.
func (s *Store) CancelPrefetch(key content.Key) {
	s.entries.with(key, func(e *entry) {
		if h := e.prefetch; h != nil {
			e.prefetch = nil
			clear(e.prefetchers)
			h.dropLocked(ErrReleased)
		}
	})
}

// acquisition is one call that waits for a hold's entries.
type acquisition struct {
	hold *hold
	fill FillFunc
	// refusal is the hold's from when the call began.
	refusal *error
	// only, if set, is the key of the one item to wait for, until it is whole.
	only content.Key
}

func (a *acquisition) bindings() []*binding {
	if a.only == "" {
		return a.hold.bindings
	}
	return slices.DeleteFunc(slices.Clone(a.hold.bindings), func(b *binding) bool { return b.item.Key != a.only })
}

// waitForOne is wait for a caller that knows which item an error is about.
func (a *acquisition) waitForOne(ctx context.Context) error {
	_, err := a.wait(ctx)
	if failed, ok := errors.AsType[*EntryError](err); ok {
		return failed.Err
	}
	return err
}

// wait returns the directory of each item, once they are all whole and verified. A Streaming item's may be a staging.
func (a *acquisition) wait(ctx context.Context) ([]*directory, error) {
	h, s := a.hold, a.hold.store
	s.mu.Lock()
	defer s.unlock()
	for !s.closed() {
		if err := a.advanceLocked(ctx); err != nil {
			return nil, err
		}
		var dirs, whole []*directory
		var withheld error
		bindings := a.bindings()
		for _, b := range bindings {
			switch dir, f := b.entry.ready, b.entry.fill; {
			case dir != nil && h.mayUseLocked(dir):
				dirs, whole = append(dirs, dir), append(whole, dir)
			case dir != nil:
				withheld = &EntryError{Item: b.item, Err: dir.withheldFor}
			case b.item.Streaming && a.only == "" && f != nil && f.readable && f.spec.Key == b.item.Key:
				dirs = append(dirs, f.dir)
			}
		}
		if len(dirs) < len(bindings) {
			if s.waitLocked(ctx) != nil && !s.closed() {
				return nil, cmp.Or(withheld, ctx.Err())
			}
			continue
		}
		var damaged bool
		s.unlocked(func() { damaged = slices.ContainsFunc(whole, func(dir *directory) bool { return dir.verify() != nil }) })
		if !damaged {
			return dirs, nil
		}
	}
	return nil, ErrClosed
}

// advanceLocked starts the fills that the hold still needs.
func (a *acquisition) advanceLocked(ctx context.Context) (failed error) {
	h := a.hold
	if *a.refusal != nil {
		return *a.refusal
	}
	var missing []*binding
	tooLarge := false
	for _, b := range a.bindings() {
		// A pod that reads an entry as it comes stays with that entry, even if a mirror's is ready first.
		ownKey := b.entry.spec.Key == b.item.Key
		stays := ownKey && (b.entry.fill != nil || b.item.Streaming && h.granted())
		if !h.isPrefetch() && b.entry.ready == nil && !stays {
			if err := h.rebindLocked(b); err != nil {
				return err
			}
		}
		if b.entry.ready != nil {
			continue
		}
		b.hit = false
		if f := b.entry.fill; f != nil && !h.isPrefetch() {
			newlyStreamed := b.item.Streaming && !f.streamed
			f.streamed = f.streamed || b.item.Streaming
			if !f.hasSlot && (!f.podSeen || newlyStreamed) {
				h.store.assignSlotsLocked() // The fill was queued for a prefetch, or for an Eager item.
			}
		}
		err := h.failureLocked(b)
		listed := slices.ContainsFunc(missing, func(other *binding) bool { return other.entry == b.entry })
		if err == nil && b.entry.fill == nil && !listed {
			missing = append(missing, b)
		}
		if err != nil && failed == nil {
			failed = &EntryError{Item: b.item, Err: err}
		}
		tooLarge = tooLarge || fault.ReasonOf(err) == fault.TooLarge
	}
	// After any other failure, the remaining items are fetched while the failed one waits for its next try.
	if len(missing) > 0 && !tooLarge {
		return cmp.Or(a.startFillsLocked(ctx, missing), failed)
	}
	return failed
}

// failureLocked returns why the hold cannot have an entry that is not ready, or nil if it may wait or fill it.
func (h *hold) failureLocked(b *binding) error {
	e := b.entry
	err := e.recentFailure(h.scope(), h.store.config.now())
	switch {
	case e.fill != nil && h.isPrefetch():
		return nil
	case err != nil:
		e.showLossLocked(err)
	case e.fill == nil:
		err = h.store.allocator.tooLargeLocked(b.leastSize())
		if err != nil {
			e.failLocked(everyone, err)
		}
	}
	return err
}

// startFillsLocked reserves room for all of the missing entries and starts their fills, or does neither.
// If it does neither and returns nil, the caller must wait and try again.
func (a *acquisition) startFillsLocked(ctx context.Context, missing []*binding) error {
	h, s := a.hold, a.hold.store
	purpose := room.ForPod
	if h.isPrefetch() {
		purpose = room.ForPrefetch
	}
	requests := make([]room.Request, len(missing))
	for i, b := range missing {
		requests[i] = b.requestLocked()
		requests[i].Tenant = h.Job.Namespace
	}
	plan, final := s.allocator.planLocked(requests, purpose)
	if !final {
		return nil
	}
	if plan.Cost == room.NoRoom {
		err := s.allocator.snapshotLocked().Shortage(requests, purpose, s.accounts.allLocked())
		h.refuseLocked(err)
		return err
	}
	s.allocator.evictLocked(plan.Victims)
	for i, b := range missing {
		a.startFillLocked(ctx, b, s.disks[plan.Disks[i]], requests[i].Size)
	}
	s.assignSlotsLocked()
	s.accounts.enforceLocked()
	return nil
}

// leastSize returns the room that the item is known to need.
func (b *binding) leastSize() room.Space {
	return entryOverhead.Plus(room.Space{Bytes: bounded(b.item.EagerSize())}).AtLeast(b.entry.demand.size)
}

// requestLocked asks for the disk that saves the most work: the one with the staging, or with the previous version.
func (b *binding) requestLocked() room.Request {
	e, r := b.entry, room.Request{Size: b.leastSize(), Listing: b.item.OnDemand}
	if previous := e.store.entries.byLineage.newest(b.item.Lineage, b.item.Entry, nil); previous != nil {
		r.Disk, r.Affinity = previous.disk.index, room.Prefers
		// The fill will link to its files. That counts as a use, so other entries are evicted before it.
		previous.disk.queues.touch(previous, e.store.config.now())
	}
	if e.staged != nil {
		r.Disk, r.Affinity, r.Staged = e.staged.disk.index, room.Prefers, e.staged.size
	} else if full := e.demand.fullDisk; full != nil {
		r.Disk, r.Affinity = full.index, room.Avoids
	}
	return r
}
