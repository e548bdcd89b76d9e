package store

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// maxDeletions is how many directories are deleted at once on a disk.
const maxDeletions = 4

// Purge evicts an entry now if it is unused, and else as soon as it is. A kept one is in use.
func (s *Store) Purge(key content.Key) {
	s.mu.Lock()
	defer s.unlock()
	if sl := s.slots[key]; sl != nil {
		sl.purge = true
		s.purgeIfDueLocked(sl)
	}
}

// Spare undoes a Purge that still waits.
func (s *Store) Spare(key content.Key) {
	s.mu.Lock()
	defer s.unlock()
	if sl := s.slots[key]; sl != nil {
		sl.purge = false
	}
}

func (s *Store) purgeIfDueLocked(sl *slot) {
	if sl.purge && !sl.inUse() {
		sl.failures, sl.purge = nil, false
		delete(s.demands, sl.describes.Key)
		s.clearLocked(sl)
	}
}

func (sl *slot) inUse() bool {
	return len(sl.holds) > 0 || sl.ready != nil && len(sl.ready.users) > 0
}

// clearLocked removes all that an unused slot has and shows.
func (s *Store) clearLocked(sl *slot) {
	sl.err, sl.retryUntil = nil, time.Time{}
	switch {
	case sl.ready != nil:
		s.evictLocked(sl.ready)
	case sl.staged != nil:
		s.discardLocked(sl.staged)
	default:
		s.reportLocked(sl)
	}
}

func (s *Store) evictLocked(e *entry) {
	if e.batch != nil {
		s.evictPagesLocked(e)
		return
	}
	if e.area == entriesDir {
		s.evictedBytes += e.bytes + e.pages.bytes
		s.config.Log.V(2).Info("Evicting entry", "entry", e.name, "disk", e.disk.Name, "bytes", e.bytes)
	}
	sl := e.slot
	s.discardLocked(e)
	if sl != nil && sl.keep != nil && e.area != packedDir {
		s.refuseLocked(sl.keep, fault.New(fault.NoSpace, "the prefetched copy gave up its room on %s: wait for other jobs to end, or add to cache.disks", e.disk.Name))
	}
}

// evictOneLocked evicts the first in line on a disk's filesystem, and reports whether there was one.
func (s *Store) evictOneLocked(d *disk, last rank) bool {
	for _, e := range s.evictableLocked(last, space{bytes: 1}, nil) {
		if e.disk.device == d.device {
			s.evictLocked(e)
			return true
		}
	}
	return false
}

// discardLocked takes an entry out of service, and deletes it unless a granted hold pins it; unpinLocked then does.
// Its bytes stay charged until they are really free.
func (s *Store) discardLocked(e *entry) {
	s.unlistLocked(e)
	if e.discarded || !e.current() || s.pins[e.name] > 0 {
		return
	}
	e.discarded = true
	s.deleting++
	if len(e.users) == 0 {
		s.startLocked(e.disk, func() { s.delete(e) })
	}
}

// leaveLocked ends a fill's use of an entry.
func (s *Store) leaveLocked(e *entry, f *fill) {
	delete(e.users, f)
	if e.discarded && len(e.users) == 0 {
		s.startLocked(e.disk, func() { s.delete(e) })
	} else if e.slot != nil {
		s.purgeIfDueLocked(e.slot)
	}
}

func (s *Store) unpinLocked(name string) {
	if s.pins[name]--; s.pins[name] > 0 {
		return
	}
	delete(s.pins, name)
	for _, d := range s.disks {
		if e := d.entries[name]; e != nil && e.slot == nil {
			s.discardLocked(e)
		}
	}
}

// delete removes an entry. Whatever happens, the disk is then charged for exactly what is left of it.
func (s *Store) delete(e *entry) {
	d := e.disk
	if !takeTurn(s.ctx, d.deleteTurns) {
		return
	}
	defer func() { <-d.deleteTurns }()
	s.mu.Lock()
	current, area := e.current(), e.area
	s.unlock()

	var err error
	if current {
		err = s.removeThroughTrash(d, area, e.name)
	}
	var remains space
	if err != nil && s.ctx.Err() == nil {
		s.checkDisk(d, err)
		remains = sizeOf(s.ctx, d.path(trashDir, e.name))
		if area != trashDir {
			remains = remains.plus(sizeOf(s.ctx, d.path(area, e.name)))
		}
	}

	s.mu.Lock()
	defer s.unlock()
	if err != nil && !e.stuck && !s.closed {
		s.config.Log.Error(err, "Deletion failed, and will be tried again", "entry", e.name, "disk", d.Name)
	}
	s.freed = s.freed.plus(e.size().beyond(remains))
	e.charge(remains)
	e.stuck = err != nil
	if e.stuck {
		e.discarded = false
	} else if e.current() {
		delete(d.entries, e.name)
	}
	s.deleting--
	s.settled.fire()
}

// removeThroughTrash renames first, so that a crash leaves nothing half-deleted under its own name.
func (s *Store) removeThroughTrash(d *disk, area, name string) error {
	path := d.path(trashDir, name)
	if area != trashDir {
		s.config.beforeWrite("move to trash")
		switch err := os.Rename(d.path(area, name), path); {
		case isFull(err):
			// A rename can need a block. Without its footprint, the entry is debris where it is.
			path = d.path(area, name)
			if err := removeTree(s.ctx, d.path(area, name, footprintFile)); err != nil {
				return err
			}
		case err != nil && !errors.Is(err, fs.ErrNotExist):
			return err
		}
	}
	s.config.beforeWrite("delete")
	return removeTree(s.ctx, path)
}
