package store

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"
)

// sweepInterval is how late the periodic work may be.
const sweepInterval = time.Second

// Run does the store's periodic work until ctx ends or the store is closed. Call it once.
func (s *Store) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	w := sweeper{s}
	var loops sync.WaitGroup
	loops.Go(func() { repeat(ctx, func() { w.verifyAll(ctx) }) })
	repeat(ctx, func() { _ = s.whileOpen(w.sweep) })
	loops.Wait()
	return nil
}

func repeat(ctx context.Context, work func()) {
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	for ctx.Err() == nil {
		work()
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

// sweeper does the work that no call triggers.
type sweeper struct{ store *Store }

// sweep checks the disks, the anchors of holds, the limits and expiry. Its deletions go on in the background.
func (w sweeper) sweep() error {
	s := w.store
	for _, d := range s.disks {
		if d.check(nil) {
			d.bringOnline()
		}
	}
	w.releaseOrphans()

	s.mu.Lock()
	defer s.unlock()
	s.allocator.restoreLimitsLocked()
	now := s.config.now()
	for _, e := range s.entries.byKey {
		e.expireLocked(now)
	}
	s.deleter.retryLocked()
	w.reportProgressLocked()
	s.wakeLocked() // Some wait for time to pass, as an entry does that yields to a rival.
	return nil
}

// releaseOrphans releases the holds whose anchor is gone.
func (w sweeper) releaseOrphans() {
	s := w.store
	var holds []Hold
	s.locked(func() {
		for _, h := range s.holds.byID {
			holds = append(holds, h.Hold)
		}
	})
	for _, h := range holds {
		if !h.orphaned() {
			continue
		}
		if err := s.holds.releaseIf(h.ID, Hold.orphaned); err != nil && !s.closed() {
			s.config.Log.Error(err, "Hold of a pod that is gone cannot be released yet",
				"hold", h.ID, "namespace", h.Job.Namespace, "jobCache", h.Claim.JobCache)
		}
	}
}

// orphaned needs a definite answer, because any other error might hide a running pod.
func (h Hold) orphaned() bool {
	if h.Anchor == "" {
		return false
	}
	_, err := os.Lstat(h.Anchor)
	return errors.Is(err, fs.ErrNotExist)
}

// reportProgressLocked tells the owner of the figures that change too often to report each time.
func (w sweeper) reportProgressLocked() {
	s := w.store
	for f := range s.fills {
		if fetched := f.fetched.Load(); fetched != f.reported {
			f.reported = fetched
			s.changed = append(s.changed, f.spec.Key)
		}
	}
	for _, d := range s.disks {
		for dir := range d.paged {
			if dir.pages.Changed() {
				s.changed = append(s.changed, dir.footprint.Entry.Key)
			}
		}
	}
}

// verifyAll checks the copies that have not been verified since their disk was loaded, one at a time.
func (w sweeper) verifyAll(ctx context.Context) {
	s := w.store
	var unverified []*directory
	s.locked(func() {
		for _, e := range s.entries.byKey {
			if e.ready != nil && !e.ready.verified {
				unverified = append(unverified, e.ready)
			}
		}
	})
	for _, dir := range unverified {
		if ctx.Err() == nil {
			s.locked(func() { dir.awaitVerifyLocked(ctx) })
		}
	}
}
