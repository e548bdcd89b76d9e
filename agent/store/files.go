package store

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// Files is where the parts of one copy of an entry are. Nothing keeps them from being evicted.
// The methods that take a Files do nothing once that copy no longer serves the entry.
type Files struct {
	Entry             content.Entry
	DataPath, MetaDir string
	// PackedDir is empty if the entry has no packed archives, and ManifestDigest if it has no manifest.
	PackedDir, ManifestDigest string
}

// Files returns the copy that serves a key, unless it is withheld. That does not count as a use.
func (s *Store) Files(key content.Key) (files Files, ok bool) {
	s.entries.with(key, func(e *entry) {
		dir := e.ready
		if dir == nil || dir.withholds > 0 {
			return
		}
		files, ok = Files{e.spec, dir.readyPath(dataName), dir.readyPath(metaDir), "", dir.footprint.ManifestDigest}, true
		if e.packed != nil {
			files.PackedDir = dir.disk.path(packedDir, e.packed.name)
		}
	})
	return files, ok
}

// TempDir returns a directory on an entry's disk, for files that have no name.
func (s *Store) TempDir(key content.Key) (path string, ok bool) {
	s.entries.with(key, func(e *entry) {
		if dir := cmp.Or(e.ready, e.staged); dir != nil {
			path, ok = dir.disk.path(trashDir), true
		}
	})
	return path, ok
}

// directoryOf returns the copy that files stands for, or nil if it no longer serves its entry.
func (t *entryTable) directoryOf(files Files) (dir *directory) {
	t.with(files.Entry.Key, func(e *entry) {
		if e.ready != nil && e.ready.readyPath(dataName) == files.DataPath {
			dir = e.ready
		}
	})
	return dir
}

// AddManifest gives a manifest to a copy that has none. write creates the file at the path that it is given, and
// returns its digest. The error is fault.NoSpace if the manifest would take the filesystem below minFree.
// A copy that does not match its fingerprint is quarantined.
func (s *Store) AddManifest(files Files, write func(path string) (digest string, err error)) error {
	dir := s.entries.directoryOf(files)
	if dir == nil {
		return nil
	}
	dir.manifestMu.Lock()
	defer dir.manifestMu.Unlock()
	err := s.whileOpen(func() error { return dir.addManifest(write) })
	if errors.Is(err, errFingerprint) {
		dir.quarantine(err)
	} else if s.entries.directoryOf(files) != dir { // It was evicted meanwhile, which explains any error.
		return nil
	}
	return err
}

func (dir *directory) addManifest(write func(path string) (digest string, err error)) (err error) {
	s, next := dir.store, dir.footprint
	if next.ManifestDigest != "" {
		return nil
	}
	// This allows for a line for each file, and a hash for each MiB.
	if err := cmp.Or(dir.verify(), dir.disk.checkRoom(256*next.TreeInodes+next.TreeBytes>>13)); err != nil {
		return err
	}
	// What a crash leaves in the trash is deleted at the next start.
	draft, manifest := dir.disk.path(trashDir, newName(next.Entry.Key)), dir.readyPath(metaDir, ManifestFile)
	defer os.Remove(draft)
	next.ManifestDigest, err = write(draft)
	if err != nil {
		return err
	}
	// The new fingerprint must not approve damage that came after the copy was verified.
	if err := cmp.Or(fsync(draft), dir.disk.checkRoom(0), dir.checkFingerprint()); err != nil {
		return err
	}
	s.config.beforeWrite("rename manifest")
	if err := os.Rename(draft, manifest); err != nil {
		return err
	}
	found, err := survey(s.ctx, dir.readyPath())
	next.setTree(found)
	size, writeErr := next.write(draft)
	err = cmp.Or(err, writeErr, fsync(dir.readyPath(metaDir)), fsync(draft))
	if err == nil {
		err = dir.replaceFootprint(draft)
	}
	if err != nil {
		return errors.Join(err, os.Remove(manifest))
	}
	s.locked(func() {
		dir.footprint.setTree(found)
		dir.footprint.ManifestDigest = next.ManifestDigest
		if dir.entry != nil {
			dir.chargeLocked(size)
			dir.entry.changedLocked()
		}
	})
	return nil
}

// checkRoom ignores the disk's capacity, so that entries in use get a manifest too. The next sweep then evicts.
func (d *disk) checkRoom(bytes int64) error {
	d.store.mu.Lock()
	defer d.store.unlock()
	if d.offline != nil || d.store.allocator.snapshotLocked().Unreserved(d.index, room.ForPod).Bytes >= bytes {
		return d.offline
	}
	return fault.New(fault.NoSpace, "no room for a manifest on %s: free some space, or lower cache.minFree", d.Name)
}

func (dir *directory) replaceFootprint(draft string) error {
	dir.footprintMu.Lock()
	defer dir.footprintMu.Unlock()
	// A copy that is withheld or quarantined has no footprint, and must not get one.
	if _, err := os.Lstat(dir.readyPath(footprintFile)); err != nil {
		return fmt.Errorf("the entry is withheld or damaged: %w", err)
	}
	dir.store.config.beforeWrite("replace footprint")
	// As in saveUsage, a failure to set a time costs only the eviction time.
	usage := dir.usage.Load()
	_ = os.Chtimes(draft, time.Time{}, usage.expiry)
	err := os.Rename(draft, dir.readyPath(footprintFile))
	_ = usage.write(dir.readyPath())
	return err
}
