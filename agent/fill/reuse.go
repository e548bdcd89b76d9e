package fill

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
)

// sameBytes reports whether two blobs of one path are known to be equal.
func sameBytes(a, b content.Blob) bool {
	if a.Size != b.Size {
		return false
	}
	if a.Digest != "" && b.Digest != "" {
		return a.Digest == b.Digest
	}
	return a.Version != "" && a.Version == b.Version
}

// reuse calls take with each record in a file whose blob is still wanted. If take puts it in place, it is not fetched.
func (t *tree) reuse(ctx context.Context, records string, take func(manifest.Record) bool) error {
	for old := range manifest.ReadRecords(records) {
		if ctx.Err() != nil {
			break
		}
		wanted, err := t.find(ctx, old.Path)
		if err != nil {
			return err
		}
		if !wanted.isFile || old.Unpack || t.have[wanted.index] || !sameBytes(old.Blob, wanted.blob) || !take(old) {
			continue
		}
		t.have[wanted.index] = true
		if err := t.record(wanted.blob, old.Hashes()); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// keepFinished keeps the files of an earlier try. They were never flushed, so each is hashed again.
func (t *tree) keepFinished(ctx context.Context, records string) error {
	return t.reuse(ctx, records, func(old manifest.Record) bool {
		info, err := t.root.Lstat(old.Path)
		if err != nil || !unshared(info) || old.ModTime != 0 && info.ModTime().Unix() != old.ModTime {
			return false
		}
		hashes, err := manifest.Tree{}.Hash(ctx, t.root, old.Path)
		// A crash, or an earlier release, may have left the file with another mode.
		return err == nil && slices.Equal(hashes.Pieces, old.Pieces) && t.root.Chmod(old.Path, content.FileMode) == nil
	})
}

// unshared reports whether a file may be written to without harm to the predecessor.
func unshared(info fs.FileInfo) bool {
	return info.Mode().IsRegular() && info.Sys().(*syscall.Stat_t).Nlink == 1
}

// prune removes what an earlier try left in dir, except finished files and large ones that may be resumed.
func (t *tree) prune(ctx context.Context, dir string) error {
	return eachChild(ctx, t.root, dir, func(name string, child fs.DirEntry) error {
		wanted, err := t.find(ctx, name)
		switch {
		case err != nil:
			return err
		case child.IsDir() && wanted.isDir:
			return t.prune(ctx, name)
		case wanted.isFile && t.worthKeeping(wanted):
			return nil
		}
		return t.root.RemoveAll(name)
	})
}

func (t *tree) worthKeeping(file listed) bool {
	if t.have[file.index] {
		return true
	}
	info, err := t.root.Lstat(file.blob.Path)
	return err == nil && unshared(info) && file.blob.Size >= journalFrom
}

// linkUnchanged hard-links the predecessor's files. One that cannot be linked is fetched.
func (t *tree) linkUnchanged(ctx context.Context) error {
	dataPath, metaDir, ok := t.staging.Predecessor()
	if !ok {
		return nil
	}
	predecessor, err := os.OpenRoot(dataPath)
	if err != nil {
		return nil // Then all is fetched.
	}
	defer predecessor.Close()
	return t.reuse(ctx, filepath.Join(metaDir, manifest.RecordsFile), func(old manifest.Record) bool {
		info, err := predecessor.Lstat(old.Path)
		if err != nil || info.Mode() != content.FileMode || info.Size() != old.Size {
			return false
		}
		err = link(predecessor, t.root, old.Path)
		if errors.Is(err, fs.ErrExist) && t.root.Remove(old.Path) == nil {
			err = link(predecessor, t.root, old.Path)
		}
		if err == nil && t.lastCheck.IsZero() {
			t.lastCheck = manifest.LastCheck(metaDir)
		}
		return err == nil
	})
}

// link does what os.Root.Link does, between two roots.
func link(from, to *os.Root, name string) error {
	return across(from, to, name, func(fromDir, toDir int, base string) error { return unix.Linkat(fromDir, base, toDir, base, 0) })
}

// across calls do with the directory that holds name in each root, and name's last element.
func across(from, to *os.Root, name string, do func(fromDir, toDir int, base string) error) error {
	fromDir, err := from.Open(path.Dir(name))
	if err != nil {
		return err
	}
	defer fromDir.Close()
	toDir, err := to.Open(path.Dir(name))
	if err != nil {
		return err
	}
	defer toDir.Close()
	return do(int(fromDir.Fd()), int(toDir.Fd()), path.Base(name))
}
