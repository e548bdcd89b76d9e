package store

import (
	"context"
	"errors"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// Keep prefetches an entry: it marks the key as kept until Unkeep, fills it or joins the fill that runs, and waits.
//
// A kept entry does not expire and adds no reference. It takes room only from unused entries, and gives its own to a pod
// that finds no other: it is then Failed with fault.NoSpace. The mark outlasts any error, and a restart if the entry is ready.
// Only a call starts a fill, so repeat it after an error. Within a back-off that gives the same error, and changes nothing.
// The entry is kept under its own key, even if another has its digest. namespace is whose access fill has, and retention counts from Unkeep.
func (s *Store) Keep(ctx context.Context, wanted content.Entry, namespace string, retention time.Duration, fill FillFunc) error {
	if err := checkEntry(wanted); err != nil {
		return fault.New(fault.InvalidSpec, "%w", err)
	}
	if !s.enter() {
		return ErrClosed
	}
	defer s.workers.Done()
	s.mu.Lock()
	a := &acquisition{fill: fill, started: time.Now(), hold: s.keepLocked(s.slotLocked(wanted), wanted, retention)}
	a.hold.prefetchedFor = namespace
	s.unlock()
	for {
		s.mu.Lock()
		entries, progress, err := s.advanceLocked(ctx, a)
		wake := a.hold.wake.next()
		s.unlock()
		if failed, ok := errors.AsType[*EntryError](err); ok {
			return failed.Err
		}
		switch {
		case err != nil:
			return err
		case entries == nil:
			if err := s.await(ctx, wake, progress); err != nil {
				return err
			}
		case s.checkRoots(entries):
			return nil
		}
	}
}

// Unkeep ends a Keep, whose waiting calls get ErrReleased. A key that is not kept is no error.
func (s *Store) Unkeep(key content.Key) {
	s.mu.Lock()
	defer s.unlock()
	if sl := s.slots[key]; sl != nil && sl.keep != nil {
		h := sl.keep
		sl.keep = nil
		s.dropLocked(h, ErrReleased)
	}
}

// keepLocked returns the slot's hold for prefetch, which has no job, record or view.
func (s *Store) keepLocked(sl *slot, wanted content.Entry, retention time.Duration) *hold {
	if sl.keep == nil {
		w := &want{item: content.Item{Entry: wanted}, slot: sl}
		sl.keep = &hold{
			Hold:  Hold{ID: "prefetch", Revision: content.Revision{Items: []content.Item{w.item}}},
			wants: []*want{w}, byKey: map[content.Key]*want{wanted.Key: w}, prefetch: true,
		}
	}
	if _, joined := sl.holds[sl.keep]; !joined || retention > sl.retention {
		sl.keep.Revision.Retention = retention
		s.joinLocked(sl.keep, sl)
	}
	return sl.keep
}

// wantedByPod is whether the slot has a hold other than a prefetch's.
func (sl *slot) wantedByPod() bool { return len(sl.holds) > 1 || len(sl.holds) == 1 && sl.keep == nil }
