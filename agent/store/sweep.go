package store

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"
)

// sweepInterval is how late the periodic work may be.
const sweepInterval = time.Second

// Run does the store's periodic work until ctx ends or the store is closed. Call it once.
func (s *Store) Run(ctx context.Context) error {
	for ticks := time.Tick(sweepInterval); ctx.Err() == nil && !s.closed(); {
		go s.verifyAll(ctx)
		_ = s.whileOpen(s.sweep)
		select {
		case <-ticks:
		case <-ctx.Done():
		case <-s.ctx.Done():
		}
	}
	return nil
}

// sweep checks the disks, the anchors of holds, the limits and expiry, and reports progress.
// Its deletions go on in the background.
func (s *Store) sweep() error {
	for _, d := range s.disks {
		if d.check(nil) {
			d.bringOnline()
		}
	}
	for _, h := range s.Holds() {
		if !h.orphaned() {
			continue
		}
		if err := s.holds.releaseIf(h.ID, Hold.orphaned); err != nil && !s.closed() {
			s.config.Log.Error(err, "Hold of a pod that is gone cannot be released yet",
				"hold", h.ID, "namespace", h.Job.Namespace, "jobCache", h.Claim.JobCache)
		}
	}

	s.mu.Lock()
	defer s.unlock()
	s.allocator.restoreLimitsLocked()
	s.allocator.retryDeletionsLocked()
	s.accounts.enforceLocked()
	now := s.config.now()
	for key, e := range s.entries.byKey {
		if !now.Before(e.expiry) && (e.visible() || e.staged != nil) && !e.inUseLocked() {
			e.clearLocked()
		}
		e.expireFailuresLocked(now)
		e.rebalanceLocked()
		diskBytes, fetchedBytes := e.progress()
		if progress := [2]int64{diskBytes, fetchedBytes}; progress != e.reported {
			e.reported, s.changed = progress, append(s.changed, key)
		}
	}
	s.wakeLocked() // Other programs may have made room.
	return nil
}

// orphaned needs a definite answer, because any other error might hide a running pod.
func (h Hold) orphaned() bool {
	_, err := os.Lstat(h.Anchor)
	return h.Anchor != "" && errors.Is(err, fs.ErrNotExist)
}

// verifyAll checks the copies that scans have found since the last call, one at a time.
func (s *Store) verifyAll(ctx context.Context) {
	var unverified []*directory
	s.locked(func() { unverified, s.unverified = s.unverified, nil })
	for _, dir := range unverified {
		if ctx.Err() == nil {
			_ = dir.verify() // It deals with any damage.
		}
	}
}
