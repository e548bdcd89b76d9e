package store

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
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
func (s *Store) Files(key content.Key) (Files, bool) {
	s.mu.Lock()
	defer s.unlock()
	e := s.entries.byKey[key]
	if e == nil || e.ready == nil || e.ready.withholds > 0 {
		return Files{}, false
	}
	files := Files{
		Entry: e.spec, DataPath: e.ready.readyPath(dataName), MetaDir: e.ready.readyPath(metaDir),
		ManifestDigest: e.ready.footprint.ManifestDigest,
	}
	if e.packed != nil {
		files.PackedDir = e.packed.disk.path(packedDir, e.packed.name)
	}
	return files, true
}

// directoryOf returns the copy that files stands for, or nil if it no longer serves its entry.
func (t *entryTable) directoryOf(files Files) *directory {
	t.store.mu.Lock()
	defer t.store.unlock()
	if e := t.byKey[files.Entry.Key]; e != nil && e.ready != nil && e.ready.readyPath(dataName) == files.DataPath {
		return e.ready
	}
	return nil
}

// Quarantine takes a damaged copy out of service for good. Its directory stays while granted holds pin it.
// The next Acquire, also a repeat for one of those holds, fetches a new copy.
func (s *Store) Quarantine(files Files, cause error) {
	if dir := s.entries.directoryOf(files); dir != nil {
		dir.quarantine(cause)
	}
}

// Withhold keeps a copy from new volumes, peers and newer versions while it is repaired in place. Granted holds keep
// it. Until release is called, the entry shows as Failed with cause, and a restart takes the copy for damaged.
// Flush the repair before release. If the repair fails, call Quarantine.
func (s *Store) Withhold(files Files, cause error) (release func()) {
	dir := s.entries.directoryOf(files)
	if dir == nil {
		return func() {}
	}
	dir.addWithholds(1, cause)
	return sync.OnceFunc(func() { dir.addWithholds(-1, cause) })
}

func (dir *directory) addWithholds(delta int, cause error) {
	s := dir.store
	s.locked(func() {
		dir.withholds, dir.withheldFor = dir.withholds+delta, cause
		if dir.entry != nil {
			dir.cancelUsersLocked() // They would link to damaged files.
			dir.entry.changedLocked()
		}
	})
	err := s.whileOpen(dir.saveWithheld)
	if err != nil {
		dir.quarantine(fmt.Errorf("%w, and its repair cannot be recorded: %w", cause, err))
	}
}

// saveWithheld renames the footprint to match dir.withholds. Unlike a new file, that needs no room on a full disk.
func (dir *directory) saveWithheld() error {
	dir.footprintMu.Lock()
	defer dir.footprintMu.Unlock()
	var serving, withheld bool
	dir.store.locked(func() { serving, withheld = dir.entry != nil, dir.withholds > 0 })
	if !serving {
		return nil
	}
	from, to := dir.readyPath(withheldFile), dir.readyPath(footprintFile)
	if withheld {
		from, to = to, from
	}
	err := os.Rename(from, to)
	if errors.Is(err, fs.ErrNotExist) { // Another call has done it.
		return nil
	}
	if err == nil && !withheld { // The renames have changed the directory's time.
		err = dir.usage.Load().write(dir.readyPath())
	}
	return cmp.Or(err, fsync(dir.readyPath()))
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
	s := dir.store
	var verified bool
	s.locked(func() {
		dir.awaitVerifyLocked(s.ctx)
		verified = dir.verified
	})
	if s.closed() {
		return ErrClosed
	}
	if !verified {
		return errFingerprint
	}
	next := dir.footprint
	if next.ManifestDigest != "" {
		return nil
	}
	// This allows for a line for each file, and a hash for each MiB.
	if err := dir.checkHeadroom(256*next.TreeInodes + next.TreeBytes>>13); err != nil {
		return err
	}
	// What a crash leaves in the trash is deleted at the next start.
	draft := dir.disk.path(trashDir, newName(next.Entry.Key))
	defer os.Remove(draft)
	next.ManifestDigest, err = write(draft)
	if err != nil {
		return err
	}
	// The new fingerprint must not approve damage that came after the copy was verified.
	_, err = dir.checkFingerprint()
	if err := cmp.Or(err, dir.checkHeadroom(0), fsync(draft)); err != nil {
		return err
	}
	s.config.beforeWrite("rename manifest")
	manifest := dir.readyPath(metaDir, ManifestFile)
	if err := os.Rename(draft, manifest); err != nil {
		return err
	}
	if err := dir.replaceFootprint(next, draft); err != nil {
		return errors.Join(err, os.Remove(manifest))
	}
	return nil
}

// checkHeadroom ignores the disk's capacity, so that entries in use get a manifest too. The sweeper then evicts.
func (dir *directory) checkHeadroom(bytes int64) error {
	dir.store.mu.Lock()
	defer dir.store.unlock()
	if dir.disk.offline != nil || dir.disk.stateLocked().Headroom(room.ForPod).Bytes >= bytes {
		return dir.disk.offline
	}
	return fault.New(fault.NoSpace, "no room for a manifest on %s: free some space, or lower cache.minFree", dir.disk.Name)
}

// replaceFootprint completes next with a new walk, writes it at the path draft, and renames it into place.
func (dir *directory) replaceFootprint(next footprint, draft string) error {
	s := dir.store
	found, err := survey(s.ctx, dir.readyPath())
	if err := cmp.Or(err, fsync(dir.readyPath(metaDir))); err != nil {
		return err
	}
	next.setTree(found)
	size, err := next.write(draft)
	if err := cmp.Or(err, fsync(draft)); err != nil {
		return err
	}
	if err := dir.renameFootprint(draft); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.unlock()
	dir.footprint.setTree(found)
	dir.footprint.ManifestDigest = next.ManifestDigest
	if dir.entry != nil {
		dir.chargeLocked(size)
		dir.entry.changedLocked()
	}
	return nil
}

func (dir *directory) renameFootprint(draft string) error {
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
	if err := os.Rename(draft, dir.readyPath(footprintFile)); err != nil {
		return err
	}
	_ = usage.write(dir.readyPath())
	return nil
}
