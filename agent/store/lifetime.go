package store

import (
	"cmp"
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
	retention time.Duration
	// The expiry stays set while there are holds, since one with a shorter retention must not bring it forward.
	usage
	// retryUntil is set while a pod that was deleted before it could start may be replaced by another.
	retryUntil time.Time
}

// usage is the part of a lifetime that survives a restart. It is stored as two modification times, which can be
// written on a full disk. Their difference is the retention.
type usage struct{ lastUse, expiry time.Time }

func markedUsage(mark time.Time, retention time.Duration) usage {
	return usage{mark, mark.Add(retention)}
}

func (u usage) write(dir string) error {
	return errors.Join(os.Chtimes(dir+"/"+footprintFile, time.Time{}, u.expiry), os.Chtimes(dir, time.Time{}, u.lastUse))
}

// addHoldLocked may be repeated for a hold, to raise the retention.
func (e *entry) addHoldLocked(h *hold) {
	if len(e.holds) == 0 {
		e.retention = 0
		if e.ready == nil { // The expiry is that of a failure or a staging.
			e.expiry = time.Time{}
		}
	}
	e.holds[h], e.lastUse, e.retention = true, e.store.config.now(), max(e.retention, h.Revision.Retention)
	e.retention = min(e.retention, e.store.config.MaxRetention)
	e.usedByLocked(h.Job.Namespace)
	e.changedLocked()
}

func (e *entry) removeHoldLocked(h *hold) {
	if !e.holds[h] {
		return
	}
	delete(e.holds, h)
	e.lastUse = e.store.config.now()
	if len(e.holds) == 0 {
		e.expiry = e.lastUse.Add(e.remainingRetention())
		if !e.retryUntil.After(e.lastUse) {
			e.retryUntil = time.Time{}
		}
		if e.ready == nil {
			e.abandonLocked()
		}
		e.purgeIfDueLocked()
	}
	e.changedLocked()
}

// remainingRetention is how long the entry would stay if its last hold had gone at its last use.
func (l *lifetime) remainingRetention() time.Duration {
	return max(l.retention, l.expiry.Sub(l.lastUse))
}

// expectRetryLocked keeps an entry that a deleted pod was waiting for. A launcher that gives up on a pod usually
// creates another.
func (e *entry) expectRetryLocked(retention time.Duration) {
	if until := e.store.config.now().Add(min(retention, e.store.config.MaxRetention)); until.After(e.retryUntil) {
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
		e.staged.discardLocked()
	default:
		e.expiry = e.retryUntil
		if e.fill != nil {
			e.fill.moveToBackgroundLocked()
		}
	}
}

// recordUsageLocked has the next unlock save the usage, if it has changed.
func (e *entry) recordUsageLocked() {
	next := e.usage
	if e.prefetch != nil {
		next = markedUsage(prefetchedMark, e.remainingRetention())
	} else if len(e.holds) > 0 {
		next = markedUsage(heldMark, e.remainingRetention())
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
	retention, wasPrefetched := stored.expiry.Sub(stored.lastUse), stored.lastUse.Equal(prefetchedMark)
	wasHeld := wasPrefetched || stored.lastUse.Equal(heldMark)
	if wasHeld && !stored.expiry.Before(dir.footprint.ReadyTime) {
		// A crash came between the two writes of a release, so the expiry is already a date.
		retention = max(stored.expiry.Sub(now), 0)
	}
	retention = min(retention, e.store.config.MaxRetention)
	e.usedByLocked(cmp.Or(dir.footprint.Tenant, dir.footprint.Entry.Namespace))
	if wasPrefetched {
		e.prefetchers[e.tenant] = true // until its real requesters ask again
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
		e.usage = usage{stored.lastUse, stored.lastUse.Add(retention)}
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
