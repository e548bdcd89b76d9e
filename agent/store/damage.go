package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

var errFingerprint = errors.New("a file is missing, added or of another size")

// Quarantine takes a damaged copy out of service for good. Its directory stays while granted holds pin it.
// The next Acquire, also a repeat for one of those holds, fetches a new copy.
func (s *Store) Quarantine(files Files, cause error) {
	if dir := s.entries.directoryOf(files); dir != nil {
		dir.quarantine(cause)
	}
}

// DropPacked deletes the packed archives of a copy, which stays in service.
func (s *Store) DropPacked(files Files) {
	s.entries.with(files.Entry.Key, func(e *entry) {
		if e.packed != nil && e.packed.disk.path(packedDir, e.packed.name) == files.PackedDir {
			e.packed.discardLocked()
		}
	})
}

// Withhold keeps a copy from new volumes, peers and newer versions while it is repaired in place. Granted holds keep
// it. Until release is called, the entry shows as Failed with cause, and a restart takes the copy for damaged.
// Flush the repair before release. If the repair fails, call Quarantine.
func (s *Store) Withhold(files Files, cause error) (release func()) {
	dir := s.entries.directoryOf(files)
	if dir == nil {
		return func() {}
	}
	change := func(delta int) {
		if err := dir.addWithholds(delta, cause); err != nil {
			dir.quarantine(fmt.Errorf("%w, and its repair cannot be recorded: %w", cause, err))
		}
	}
	change(1)
	return sync.OnceFunc(func() { change(-1) })
}

// addWithholds changes the count, and renames the footprint to match. Unlike a new file, that needs no room on a full
// disk. The checks at a start read no contents, so only the footprint's name tells them of the damage.
func (dir *directory) addWithholds(delta int, cause error) error {
	s := dir.store
	s.locked(func() {
		dir.withholds, dir.withheldFor = dir.withholds+delta, cause
		if dir.entry != nil {
			for _, f := range dir.usersLocked() { // They may have linked to damaged files, so they must not be resumed.
				f.dir.discardLocked()
			}
			dir.entry.changedLocked()
		}
	})
	return s.whileOpen(func() error {
		dir.footprintMu.Lock()
		defer dir.footprintMu.Unlock()
		var serving, withheld bool
		s.locked(func() { serving, withheld = dir.entry != nil, dir.withholds > 0 })
		from, to := dir.readyPath(withheldFile), dir.readyPath(footprintFile)
		if withheld {
			from, to = to, from
		} else if !serving {
			return nil
		}
		err := os.Rename(from, to)
		if errors.Is(err, fs.ErrNotExist) { // Another call has done it, or the copy was evicted.
			return nil
		}
		if err == nil && !withheld { // The renames have changed the directory's time.
			err = dir.usage.Load().write(dir.readyPath())
		}
		return cmp.Or(err, fsync(dir.readyPath()))
	})
}

// quarantine withholds a copy for good. It is deleted once no granted hold pins it.
func (dir *directory) quarantine(damage error) {
	s := dir.store
	if dir.addWithholds(1, damage) != nil && s.closed() {
		return // The checks of the next store will find it.
	}
	s.locked(func() {
		if e := dir.entry; e != nil {
			dir.log().Error(damage, "Entry is damaged")
			dir.discardLocked()
			e.showLossLocked(fmt.Errorf("the cached copy is damaged, and will be fetched again at its next use: %w", damage))
		}
	})
}

// verify precedes each use of a copy. It runs the quick check, and the first time after a start it compares the
// fingerprint too. After an error the copy is out of service, or the store is closed.
func (dir *directory) verify() error {
	return dir.store.whileOpen(func() error {
		dir.verifyOnce.Do(func() { dir.damage = dir.checkFingerprint() })
		err := cmp.Or(dir.damage, checkData(dir.readyPath(dataName), dir.footprint.Entry, dir.footprint.Size))
		if err == nil {
			return nil
		}
		// If it is the whole disk that is gone, its entries must not be taken for damaged.
		dir.disk.check(nil)
		var serving bool
		dir.store.locked(func() { serving = dir.entry != nil })
		if serving {
			dir.quarantine(err)
		}
		return err
	})
}

// checkData is the quick check of an entry: the type of its data, and a file's length.
func checkData(path string, spec content.Entry, size int64) error {
	kind := spec.Kind
	if spec.OnDemand { // Its data is the listing.
		kind, size = content.File, content.UnknownSize
	}
	info, err := os.Lstat(path)
	switch {
	case err != nil:
		return err
	case kind != content.File && !info.IsDir():
		return errors.New("its data is not a directory")
	case kind == content.File && !info.Mode().IsRegular():
		return errors.New("its data is not a regular file")
	case kind == content.File && size >= 0 && info.Size() != size:
		return fmt.Errorf("its file has %d bytes, not %d", info.Size(), size)
	}
	return nil
}

// checkFingerprint walks the copy, and compares it with its footprint.
func (dir *directory) checkFingerprint() error {
	found, err := survey(dir.store.ctx, dir.readyPath())
	switch {
	case err != nil:
		return err
	case found.fingerprint == dir.footprint.Fingerprint:
		// An old footprint does not count inodes.
		dir.store.locked(func() {
			if dir.entry != nil {
				dir.chargeLocked(room.Space{Bytes: dir.size.Bytes, Inodes: found.size.Inodes + 1})
			}
		})
		return nil
	case dir.footprint.ManifestDigest == "" && os.Remove(dir.readyPath(metaDir, ManifestFile)) == nil:
		return dir.checkFingerprint() // A crash in AddManifest has left a manifest that the footprint does not know of.
	}
	return errFingerprint
}
