package store

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

// sweepInterval is how late housekeeping may be.
const sweepInterval = time.Second

// Run keeps house until ctx ends or the store is closed: it calls sweep every second,
// and checks, one at a time, the entries that have not been verified since their disk was loaded.
func (s *Store) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	var loops sync.WaitGroup
	loops.Go(func() { repeat(ctx, func() { s.verifyAll(ctx) }) })
	repeat(ctx, s.sweep)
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

// sweep is one round of housekeeping: the disks' health, holds whose anchor is gone, expiry, lack of space, and progress.
// The deletions that it starts go on in the background.
func (s *Store) sweep() {
	if !s.enter() {
		return
	}
	defer s.workers.Done()
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	for _, d := range s.disks {
		if s.checkDisk(d, nil) {
			s.takeBack(d)
		}
	}
	s.releaseDeadHolds()

	s.mu.Lock()
	defer s.unlock()
	s.relieveLocked()
	s.expireLocked()
	for f := range s.fills {
		if fetched := f.fetched.Load(); fetched != f.reported {
			f.reported = fetched
			s.changed = append(s.changed, f.describes.Key)
		}
	}
	for _, d := range s.disks {
		for _, e := range d.entries {
			if e.pages.changed {
				e.pages.changed = false
				s.changed = append(s.changed, e.footprint.Entry.Key)
			}
			if e.stuck {
				s.discardLocked(e)
			}
		}
	}
}

func (s *Store) releaseDeadHolds() {
	s.mu.Lock()
	holds := make([]Hold, 0, len(s.holds))
	for _, h := range s.holds {
		holds = append(holds, h.Hold)
	}
	s.unlock()
	for _, h := range holds {
		if !h.dead() {
			continue
		}
		if err := s.releaseIf(h.ID, Hold.dead); err != nil && s.ctx.Err() == nil {
			s.config.Log.Error(err, "Hold of a pod that is gone cannot be released yet", "hold", h.ID)
		}
	}
}

// dead needs a definite answer: any other error might hide a running pod.
func (h Hold) dead() bool {
	if h.Anchor == "" {
		return false
	}
	_, err := os.Lstat(h.Anchor)
	return errors.Is(err, fs.ErrNotExist)
}

func (s *Store) expireLocked() {
	now := s.config.Now()
	for _, sl := range s.slots {
		if !sl.inUse() && !now.Before(sl.expiry) && (sl.ready != nil || sl.staged != nil || sl.err != nil) {
			s.clearLocked(sl)
		}
		if !sl.inUse() && sl.err != nil && !now.Before(sl.errExpiry) {
			sl.err = nil
			s.reportLocked(sl)
		}
		s.forgetFailuresLocked(sl, now)
	}
	for _, n := range s.demands {
		if n.rivals != nil && !now.Before(n.yieldUntil) {
			n.rivals = nil
			s.settled.fire()
		}
	}
	maps.DeleteFunc(s.demands, func(_ content.Key, n *demand) bool { return now.After(n.until) })
}

func (s *Store) verifyAll(ctx context.Context) {
	s.mu.Lock()
	var unverified []*entry
	for _, sl := range s.slots {
		if sl.ready != nil && !sl.ready.verified {
			unverified = append(unverified, sl.ready)
		}
	}
	s.unlock()
	for _, e := range unverified {
		done := atOnce
		s.mu.Lock()
		if e.slot != nil {
			done = s.verifyLocked(e)
		}
		s.unlock()
		select {
		case <-done:
		case <-ctx.Done():
			return
		}
	}
}
