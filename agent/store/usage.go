package store

import (
	"errors"
	"os"
	"time"
)

// While an entry is in use, its stored last use is one of these.
var heldMark, keptMark = time.Unix(0, 0), time.Unix(1, 0)

// usage is what survives a restart of a slot's use, in the times of two inodes, which cost no block to write or read.
// The difference of the two is the retention.
type usage struct{ lastUse, expiry time.Time }

func marked(mark time.Time, retention time.Duration) usage { return usage{mark, mark.Add(retention)} }

func (u usage) retention() time.Duration { return u.expiry.Sub(u.lastUse) }

func (u usage) write(dir string) error {
	return errors.Join(os.Chtimes(dir+"/"+footprintFile, time.Time{}, u.expiry), os.Chtimes(dir, time.Time{}, u.lastUse))
}

// stamp writes an entry's latest usage. If that fails, the entry's time after a restart is off, and no more.
func (s *Store) stamp(e *entry) {
	e.stamping.Lock()
	defer e.stamping.Unlock()
	s.config.beforeWrite("stamp")
	if err := e.usage.Load().write(e.readyPath("")); err != nil {
		s.config.Log.V(2).Info("Entry's last use is not recorded", "entry", e.name, "err", err)
	}
}

func (s *Store) noteUsageLocked(sl *slot) {
	if sl.ready == nil {
		return
	}
	now := usage{sl.lastUse, sl.expiry}
	if retention := max(sl.retention, sl.earlier.retention()); sl.keep != nil {
		now = marked(keptMark, retention)
	} else if len(sl.holds) > 0 {
		now = marked(heldMark, retention)
	}
	if before := sl.ready.usage.Swap(&now); before == nil || !before.lastUse.Equal(now.lastUse) || !before.expiry.Equal(now.expiry) {
		s.unstamped = append(s.unstamped, sl.ready)
	}
}

func (s *Store) restoreUsageLocked(sl *slot, e *entry) {
	now, stored := s.config.Now(), *e.usage.Load()
	retention, wasKept := stored.retention(), stored.lastUse.Equal(keptMark)
	wasHeld := wasKept || stored.lastUse.Equal(heldMark)
	if wasHeld && !stored.expiry.Before(e.footprint.ReadyTime) {
		// A crash came between the two writes of a release, so this is a date.
		retention = max(stored.expiry.Sub(now), 0)
	}
	if wasKept {
		s.keepLocked(sl, e.footprint.Entry, retention)
	}
	switch {
	case len(sl.holds) > 0:
		sl.lastUse = e.footprint.ReadyTime
		if wasHeld {
			sl.retention = max(sl.retention, retention)
		}
	case retention < 0 || stored.lastUse.After(now):
		sl.lastUse, sl.expiry = now, now.Add(s.config.Retention)
	case wasHeld:
		sl.lastUse, sl.expiry = now, now.Add(retention)
	default:
		sl.lastUse, sl.expiry = stored.lastUse, stored.expiry
	}
}
