package store

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

var errFingerprint = errors.New("a file is missing, added or of another size")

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

// quarantineIfDataIsMissing runs the quick check, and reports whether it failed.
func (dir *directory) quarantineIfDataIsMissing() bool {
	err := checkData(dir.readyPath(dataName), dir.footprint.Entry, dir.footprint.Size)
	if err != nil {
		dir.quarantine(err)
	}
	return err != nil
}

// checkFingerprint walks the copy, and compares it with its footprint.
func (dir *directory) checkFingerprint() (tree, error) {
	found, err := survey(dir.store.ctx, dir.readyPath())
	if err != nil || found.fingerprint == dir.footprint.Fingerprint {
		return found, err
	}
	// A crash in AddManifest can leave a manifest that the footprint does not know of.
	if dir.footprint.ManifestDigest == "" && os.Remove(dir.readyPath(metaDir, ManifestFile)) == nil {
		return dir.checkFingerprint()
	}
	return found, errFingerprint
}

// startVerifyLocked checks a copy that was found at a start against its fingerprint, once and in the background.
func (dir *directory) startVerifyLocked() {
	if dir.verified || dir.verifying {
		return
	}
	dir.verifying = true
	s := dir.store
	dir.disk.goLocked(func() {
		found, err := dir.checkFingerprint()
		if err != nil {
			dir.quarantine(err)
			return
		}
		if found.hasOldModes {
			if err := upgradeFileModes(s.ctx, dir.readyPath(dataName)); err != nil {
				dir.log().Error(err, "Entry keeps its old file modes until the next start")
			}
		}
		s.mu.Lock()
		defer s.unlock()
		dir.verified = true
		if dir.entry != nil && dir.footprint.TreeInodes == 0 { // It was written before inodes were counted.
			dir.size.Inodes = found.size.Inodes + 1
		}
		s.wakeLocked()
	})
}

// awaitVerifyLocked waits until the copy is verified or out of service, or ctx ends.
func (dir *directory) awaitVerifyLocked(ctx context.Context) {
	for dir.entry != nil && !dir.verified {
		dir.startVerifyLocked()
		if dir.store.waitLocked(ctx) != nil {
			return
		}
	}
}

// quarantine takes a damaged copy out of service. It is deleted once no granted hold pins it.
func (dir *directory) quarantine(damage error) {
	s := dir.store
	_ = s.whileOpen(func() error { // A closed store leaves the copy to the checks of the next one.
		// If it is the whole disk that is gone, its entries must not be taken for damaged.
		dir.disk.check(nil)
		s.mu.Lock()
		defer s.unlock()
		e := dir.entry
		if e == nil {
			return nil
		}
		dir.log().Error(damage, "Entry is damaged")
		s.deleter.discardLocked(dir)
		e.showLossLocked(fmt.Errorf("the cached copy is damaged, and will be fetched again at its next use: %w", damage))
		var removed bool
		s.unlocked(func() { removed = dir.removeFootprint() })
		if removed && dir.pinnedLocked() {
			dir.chargeLocked(room.Space{Bytes: dir.footprint.TreeBytes, Inodes: dir.size.Inodes - 1})
		}
		return nil
	})
}

// removeFootprint keeps the copy from being served after a restart, since the start-up checks read no contents.
func (dir *directory) removeFootprint() bool {
	dir.footprintMu.Lock()
	defer dir.footprintMu.Unlock()
	dir.store.config.beforeWrite("mark damaged")
	removed := os.Remove(dir.readyPath(footprintFile)) == nil || os.Remove(dir.readyPath(withheldFile)) == nil
	_ = fsync(dir.readyPath()) // The directory may be in the trash already.
	return removed
}
