package store

import (
	"errors"
	"os"
	"time"
)

// resumeWindow is the least time that a staging which is found at a start waits for a pod to resume it.
const resumeWindow = 10 * time.Minute

// While an entry is in use, the last use that is stored for it is one of these marks.
var heldMark, prefetchedMark = time.Unix(0, 0), time.Unix(1, 0)

// lifetime says how long an entry stays once it has no holds.
type lifetime struct {
	// retention is the longest of any hold since the entry was last unused.
	retention       time.Duration
	lastUse, expiry time.Time
	// earlier is what applied before those holds came. A hold with a shorter retention must not bring it forward.
	earlier usage
	// retryUntil is set while a pod that was deleted before it could start may be replaced by another.
	retryUntil time.Time
}

// usage is the part of a lifetime that survives a restart. It is stored as two modification times, which can be
// written on a full disk. Their difference is the retention.
type usage struct{ lastUse, expiry time.Time }

func markedUsage(mark time.Time, retention time.Duration) usage {
	return usage{mark, mark.Add(retention)}
}

func (u usage) retention() time.Duration { return u.expiry.Sub(u.lastUse) }

func (u usage) write(dir string) error {
	return errors.Join(os.Chtimes(dir+"/"+footprintFile, time.Time{}, u.expiry), os.Chtimes(dir, time.Time{}, u.lastUse))
}

// addHoldLocked may be repeated for a hold, to raise the retention.
func (e *entry) addHoldLocked(h *hold) {
	now := e.store.config.now()
	if len(e.holds) == 0 {
		e.retention, e.earlier = 0, usage{}
		if e.ready != nil && e.expiry.After(now) {
			e.earlier = usage{e.lastUse, e.expiry}
		}
	}
	e.holds[h], e.lastUse, e.retention = true, now, max(e.retention, h.Revision.Retention)
	e.recordUsageLocked()
	e.changedLocked()
}

func (e *entry) removeHoldLocked(h *hold) {
	if !e.holds[h] {
		return
	}
	now := e.store.config.now()
	delete(e.holds, h)
	e.lastUse = now
	if len(e.holds) == 0 {
		e.expiry = now.Add(max(e.retention, e.earlier.expiry.Sub(now)))
		if !e.retryUntil.After(now) {
			e.retryUntil = time.Time{}
		}
		if e.ready == nil {
			e.abandonLocked()
		}
		e.purgeIfDueLocked()
	}
	e.recordUsageLocked()
	e.changedLocked()
}

// expectRetryLocked keeps an entry that a deleted pod was waiting for. A launcher that gives up on a pod usually
// creates another.
func (e *entry) expectRetryLocked(retention time.Duration) {
	if until := e.store.config.now().Add(retention); until.After(e.retryUntil) {
		e.retryUntil = until
	}
	if e.fill != nil {
		e.fill.outlivedPod = true
	}
}

// abandonLocked decides what becomes of an entry that is not ready when its last hold goes.
func (e *entry) abandonLocked() {
	e.shownUntil = e.lastUse.Add(failureLinger)
	e.expiry = e.shownUntil
	switch {
	case e.staged == nil:
	case e.retryUntil.IsZero():
		e.store.deleter.discardLocked(e.staged)
	default:
		e.expiry = e.retryUntil
		if e.fill != nil {
			e.fill.moveToBackgroundLocked()
		}
	}
}

// expireLocked removes whatever of the entry has had its time.
func (e *entry) expireLocked(now time.Time) {
	if !e.inUse() && !now.Before(e.expiry) && (e.ready != nil || e.staged != nil || e.shown != nil) {
		e.clearLocked()
	}
	changed := e.expireFailures(now, e.inUse())
	if e.demand != (demand{}) && now.After(e.demand.forgetAt) {
		e.demand, changed = demand{}, true
	}
	if changed {
		e.changedLocked()
	}
}

// recordUsageLocked has the next unlock save the usage, if it has changed.
func (e *entry) recordUsageLocked() {
	if e.ready == nil {
		return
	}
	next, retention := usage{e.lastUse, e.expiry}, max(e.retention, e.earlier.retention())
	if e.prefetch != nil {
		next = markedUsage(prefetchedMark, retention)
	} else if len(e.holds) > 0 {
		next = markedUsage(heldMark, retention)
	}
	before := e.ready.usage.Swap(&next)
	if before == nil || !before.lastUse.Equal(next.lastUse) || !before.expiry.Equal(next.expiry) {
		e.store.unsaved = append(e.store.unsaved, e.ready)
	}
}

// saveUsage writes the latest usage. If that fails, the worst outcome is a wrong eviction time after a restart.
func (dir *directory) saveUsage() {
	dir.footprintMu.Lock()
	defer dir.footprintMu.Unlock()
	dir.store.config.beforeWrite("save usage")
	if err := dir.usage.Load().write(dir.readyPath()); err != nil {
		dir.log().V(2).Info("Entry's last use is not recorded", "err", err)
	}
}

// restoreUsageLocked sets the lifetime from what a scan has found in dir.
func (e *entry) restoreUsageLocked(dir *directory) {
	now, stored := e.store.config.now(), *dir.usage.Load()
	retention, wasPrefetched := stored.retention(), stored.lastUse.Equal(prefetchedMark)
	wasHeld := wasPrefetched || stored.lastUse.Equal(heldMark)
	if wasHeld && !stored.expiry.Before(dir.footprint.ReadyTime) {
		// A crash came between the two writes of a release, so the expiry is already a date.
		retention = max(stored.expiry.Sub(now), 0)
	}
	if wasPrefetched {
		e.addPrefetchLocked(dir.footprint.Entry, retention)
	}
	switch {
	case len(e.holds) > 0:
		e.lastUse = dir.footprint.ReadyTime
		if wasHeld {
			e.retention = max(e.retention, retention)
		}
	case retention < 0 || stored.lastUse.After(now):
		e.lastUse, e.expiry = now, now.Add(e.store.config.Retention)
	case wasHeld:
		e.lastUse, e.expiry = now, now.Add(retention)
	default:
		e.lastUse, e.expiry = stored.lastUse, stored.expiry
	}
}

// writeRetention tells the next agent how long to keep a staging. The file is empty, and its time is the retention.
func writeRetention(path string, retention time.Duration) error {
	if retention <= resumeWindow {
		return nil
	}
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	return os.Chtimes(path, time.Time{}, heldMark.Add(retention))
}

// readRetention returns how long a staging that is found at a start waits to be resumed.
func readRetention(path string) time.Duration {
	// A crash may have left the file with the time of its creation, which is decades after the mark.
	const longest = 10 * 365 * 24 * time.Hour
	info, err := os.Lstat(path)
	if err != nil || info.ModTime().Sub(heldMark) > longest {
		return resumeWindow
	}
	return max(info.ModTime().Sub(heldMark), resumeWindow)
}
