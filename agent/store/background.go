package store

import (
	"os"
	"slices"
	"time"
)

// A background fill is one that goes on after its last pod was deleted, since a launcher that gives up on a pod
// usually tries another. It lasts for the retention, and gives its room, its turn and its connections to pods.

const (
	// maxBackgroundFills bounds the memory of fills that hold no turn.
	maxBackgroundFills = maxFills
	// stalledAfter is how long a pod's download may bring nothing before background fills stop pausing for it.
	stalledAfter = 10 * time.Second
	// retentionFile is in a staging whose retention is longer than resumeWindow. It is empty, and its time is the retention.
	retentionFile = "retention"
)

// priority is that of the slot's fill.
func (sl *slot) priority() priority {
	switch {
	case sl.wantedByPod():
		return forPod
	case sl.keep == nil:
		return forRetry
	}
	return optional
}

// expectRetryLocked keeps what a pod waited for in vain, whole or not, for the pod that replaces it.
func (s *Store) expectRetryLocked(h *hold) {
	until := s.config.Now().Add(h.Revision.Retention)
	for _, w := range h.wants {
		if until.After(w.slot.retryUntil) {
			w.slot.retryUntil = until
		}
		if w.slot.fill != nil {
			w.slot.fill.outlivedPod = true
		}
	}
}

// leaveUnfinishedLocked decides what becomes of a slot with no ready entry, whose last hold has gone.
func (s *Store) leaveUnfinishedLocked(sl *slot) {
	sl.errExpiry = sl.lastUse.Add(failureLinger)
	if sl.staged == nil || sl.retryUntil.IsZero() {
		sl.expiry = sl.errExpiry
		if sl.staged != nil {
			s.discardLocked(sl.staged)
		}
		return
	}
	sl.expiry = sl.retryUntil
	if f := sl.fill; f != nil {
		s.moveToBackgroundLocked(f)
	}
}

func (s *Store) moveToBackgroundLocked(f *fill) {
	if !f.begun { // It has no access to its source yet, and can get none without a pod.
		f.cancel()
		return
	}
	giveBack(f.turns)
	f.turns = nil
	var running []*fill
	for other := range s.fills {
		if other.inBackground() && other.ctx.Err() == nil {
			running = append(running, other)
		}
	}
	if len(running) > maxBackgroundFills {
		// What the one with the least progress has staged stays, to be resumed.
		slices.MinFunc(running, func(a, b *fill) int { return int(a.fetched.Load() - b.fetched.Load()) }).cancel()
	}
}

func (f *fill) inBackground() bool { return f.current() && len(f.slot.holds) == 0 }

// MustPause reports whether no pod waits for this fill any more, while a download that one does wait for is running.
// The fill should then leave the network alone, as far as it can without losing its progress.
func (st *Staging) MustPause() bool {
	s := st.store
	s.mu.Lock()
	defer s.unlock()
	if !st.fill.inBackground() {
		return false
	}
	active := func(last int64) bool { return time.Since(time.Unix(0, last)) < stalledAfter }
	for f := range s.fills {
		if f.current() && f.slot.wantedByPod() && !f.committing && active(f.lastProgress.Load()) {
			return true
		}
	}
	return active(s.lastPage.Load())
}

// noteRetention tells the next agent how long to keep a staging, should this one die.
func noteRetention(path string, retention time.Duration) error {
	if retention <= resumeWindow {
		return nil
	}
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	return os.Chtimes(path, time.Time{}, heldMark.Add(retention))
}

// resumeWindowOf returns how long a staging that was found at a start waits to be resumed.
func resumeWindowOf(path string) time.Duration {
	info, err := os.Lstat(path)
	// A crash may have left the file with the time of its creation, which is decades after the mark.
	const longest = 10 * 365 * 24 * time.Hour
	if err != nil || info.ModTime().Sub(heldMark) > longest {
		return resumeWindow
	}
	return max(info.ModTime().Sub(heldMark), resumeWindow)
}
