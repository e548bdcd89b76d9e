package store

import (
	"context"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// FillFunc puts an entry's data at staging.DataPath. It must return soon after ctx ends, and write nothing afterwards.
type FillFunc func(ctx context.Context, entry content.Entry, staging *Staging) error

// Lease is a granted hold's entries.
type Lease struct {
	// ViewDir is a directory of mode 0755 that belongs to the hold, on the disk that has most of its File entries.
	// It is the same, and untouched, on a repeat with the same revision and entries, and else new and empty.
	ViewDir string
	// Entries are in the order of the revision's items.
	Entries []Leased
}

// Leased is the entry that serves one item.
type Leased struct {
	// Path is the file or directory.
	Path string
	// Key differs from the item's if the entry was found by its digest.
	Key content.Key
	// Size is that of the bytes as published, also if the item's was unknown.
	Size int64
	// Hit is whether the entry was ready when the hold first asked.
	Hit bool
	// Digest is what the fill gave to Describe.
	Digest string
}

// EntryError says which item could not be had. It unwraps to the fault.
type EntryError struct {
	Item content.Item
	Err  error
}

func (e *EntryError) Error() string { return e.Item.Name + ": " + e.Err.Error() }

func (e *EntryError) Unwrap() error { return e.Err }

// acquisition is one call of Acquire.
type acquisition struct {
	fill    FillFunc
	started time.Time
	hold    *hold
	// refusal is the hold's when the call began, and so meant for earlier calls.
	refusal *refusal
}

// Acquire registers a hold, reserves room for all of its missing entries or for none, fills them, and waits.
//
// When ctx ends, the hold stays pending and its fills go on; a repeat joins them. After an *EntryError the hold stays too,
// and repeats get the same error until a back-off has passed. After fault.NoSpace a pending hold is gone.
// A repeat with another revision replaces the hold, and deletes its views.
func (s *Store) Acquire(ctx context.Context, asked Hold, fill FillFunc) (*Lease, error) {
	if err := checkHold(asked); err != nil {
		return nil, fault.New(fault.InvalidSpec, "%w", err)
	}
	a := &acquisition{fill: fill, started: time.Now()}
	for {
		var lease *Lease
		var wake, progress <-chan struct{}
		err := s.withTurn(asked.ID, func() (err error) {
			if a.hold == nil {
				if a.hold, a.refusal, err = s.register(asked); err != nil {
					return err
				}
			}
			s.mu.Lock()
			entries, waitFor, err := s.advanceLocked(ctx, a)
			wake, progress = a.hold.wake.next(), waitFor
			s.unlock()
			if entries != nil {
				lease, progress, err = s.grant(a.hold, entries)
			}
			return err
		})
		if lease != nil || err != nil {
			return lease, err
		}
		if err := s.await(ctx, wake, progress); err != nil {
			return nil, err
		}
	}
}

func (s *Store) await(ctx context.Context, wake, progress <-chan struct{}) error {
	select {
	case <-wake:
	case <-progress:
	case <-ctx.Done():
		return ctx.Err()
	case <-s.ctx.Done():
		return ErrClosed
	}
	return nil
}

// advanceLocked starts what the hold lacks. Once all are ready and verified it returns the entries, in the items' order.
// Until then the caller waits for the hold's signal, and for the channel if there is one.
func (s *Store) advanceLocked(ctx context.Context, a *acquisition) ([]*entry, <-chan struct{}, error) {
	h := a.hold
	if s.closed {
		return nil, nil, ErrClosed
	}
	if h.refusal != a.refusal {
		return nil, nil, h.refusal.err
	}
	var missing []*want
	var failed error
	var checking <-chan struct{}
	whole, hopeless := true, false
	for _, w := range h.wants {
		if !h.prefetch && w.slot.ready == nil && (w.slot.fill == nil || w.slot.describes.Key != w.item.Key) {
			s.refindLocked(h, w)
		}
		if e := w.slot.ready; e != nil {
			if !e.verified {
				checking = s.verifyLocked(e)
			}
			continue
		}
		whole, w.hit = false, false
		err := s.failureLocked(h, w)
		if err == nil && w.slot.fill == nil {
			missing = append(missing, w)
		}
		if err != nil && failed == nil {
			failed = &EntryError{Item: w.item, Err: err}
		}
		hopeless = hopeless || fault.ReasonOf(err) == fault.TooLarge
	}
	if len(missing) > 0 && !hopeless {
		settled, err := s.startFillsLocked(ctx, a, missing)
		if err != nil {
			s.refuseLocked(h, err)
			return nil, nil, err
		}
		if settled != nil {
			return nil, settled, failed
		}
	}
	if !whole || checking != nil {
		return nil, checking, failed
	}
	entries := make([]*entry, len(h.Revision.Items))
	for i, item := range h.Revision.Items {
		entries[i] = h.byKey[item.Key].slot.ready
	}
	return entries, nil, nil
}

// startFillsLocked reserves room for all of the wants and starts their fills, or does neither:
// it then returns a channel to wait for before another try, or NoSpace.
func (s *Store) startFillsLocked(ctx context.Context, a *acquisition, missing []*want) (<-chan struct{}, error) {
	p := forPod
	if a.hold.prefetch {
		p = optional
	}
	requests := make([]*request, len(missing))
	for i, w := range missing {
		requests[i] = s.requestLocked(w)
	}
	victims, settled, ok := s.findRoomLocked(requests, a.started, p)
	if settled != nil {
		return settled, nil
	}
	if !ok {
		return nil, s.noSpaceLocked(requests, a.hold, p)
	}
	// Coming back for just what it had, an entry would starve its rival in turn. Doubling ends that in a few rounds.
	doubled := false
	for i, w := range missing {
		if s.hasRivalLocked(w.item.Key, p) {
			requests[i].size, doubled = requests[i].size.plus(requests[i].size), true
		}
	}
	if doubled {
		if victims, _, ok = s.findRoomLocked(requests, a.started, p); !ok {
			return s.settled.next(), nil // There is room, so this is no NoSpace. The rival's end fires it, or rivalPatience.
		}
	}
	for _, e := range victims {
		s.evictLocked(e)
	}
	fills := make([]*fill, len(missing))
	for i, w := range missing {
		fills[i] = s.startFillLocked(ctx, a, w, requests[i])
	}
	for _, f := range fills {
		s.addEstimateLocked(f)
	}
	return nil, nil
}
