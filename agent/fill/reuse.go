package fill

import (
	"cmp"
	"context"
	"io/fs"
	"iter"
	"os"
	"path"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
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

// oldTree is a tree whose files may save downloads: that of an earlier try, or the predecessor.
type oldTree struct {
	root *os.Root
	// records has the blob and then the hashes of each file, by path. They may not fit in memory.
	records *spill.Map
}

// openOldTree returns nil if the tree cannot be opened. Then its files are fetched.
func (t *tree) openOldTree(ctx context.Context, dataPath, recordsPath string) (*oldTree, error) {
	root, err := os.OpenRoot(dataPath)
	if err != nil {
		return nil, nil // The tree only saves work.
	}
	old := &oldTree{root: root, records: spill.Unnamed(t.staging.ScratchDir()).NewMap()}
	for record := range manifest.ReadRecords(recordsPath) {
		if record.Unpack {
			continue
		}
		value := listing.AppendBlob(nil, record.Blob)
		for _, hash := range record.Pieces {
			value = append(value, hash[:]...)
		}
		if err := cmp.Or(old.records.Put(record.Path, value), context.Cause(ctx)); err != nil {
			old.close()
			return nil, err
		}
	}
	return old, nil
}

func (old *oldTree) close() {
	if old != nil {
		old.records.Close()
		_ = old.root.Close() // It was only read.
	}
}

// find returns the record of a file, if the old tree had the same bytes at its path.
func (old *oldTree) find(file content.Blob) (record manifest.Record, same bool) {
	value, found, _ := old.records.Get(file.Path)
	if !found {
		return record, false
	}
	record.Blob, value = listing.CutBlob(value)
	for hash := range slices.Chunk(value, len(blob.Hash{})) {
		record.Pieces = append(record.Pieces, blob.Hash(hash))
	}
	return record, sameBytes(record.Blob, file)
}

// reuse makes the tree's directories, and puts in place each file that this node has already.
func (t *tree) reuse(ctx context.Context, earlierData, earlierRecords string) error {
	earlier, err := t.openOldTree(ctx, earlierData, earlierRecords)
	if err != nil {
		return err
	}
	defer earlier.close()
	var predecessor *oldTree
	dataPath, metaDir, ok := t.staging.Predecessor()
	if ok {
		predecessor, err = t.openOldTree(ctx, dataPath, filepath.Join(metaDir, manifest.RecordsFile))
		if err != nil {
			return err
		}
		defer predecessor.close()
	}
	return t.eachFile(ctx, func(index int, file content.Blob, newParents iter.Seq[string]) error {
		for dir := range newParents {
			if err := makeDirectoryIn(t.root, dir); err != nil {
				return err
			}
		}
		record, found := t.linkUnchanged(predecessor, file)
		if !found {
			record, found = t.resume(ctx, earlier, file)
		} else if t.lastCheck.IsZero() {
			t.lastCheck = manifest.LastCheck(metaDir)
		}
		if !found {
			return nil
		}
		t.progress.setWhole(index)
		return t.record(file, record.Hashes())
	})
}

// linkUnchanged hard-links a file of the predecessor, which may be nil.
func (t *tree) linkUnchanged(predecessor *oldTree, file content.Blob) (record manifest.Record, linked bool) {
	if predecessor == nil {
		return record, false
	}
	record, same := predecessor.find(file)
	if !same {
		return record, false
	}
	info, err := predecessor.root.Lstat(file.Path)
	intact := err == nil && info.Mode() == content.FileMode && info.Size() == record.Size
	return record, intact && link(predecessor.root, t.root, file.Path) == nil
}

// resume takes over a file of an earlier try, which may be nil, and reports whether the file is finished.
// A large one that is not is taken over too, since its download can go on from its journal.
func (t *tree) resume(ctx context.Context, earlier *oldTree, file content.Blob) (record manifest.Record, finished bool) {
	if earlier == nil {
		return record, false
	}
	info, err := earlier.root.Lstat(file.Path)
	if err != nil || !unshared(info) {
		return record, false
	}
	record, finished = earlier.find(file)
	finished = finished && (record.ModTime == 0 || info.ModTime().Unix() == record.ModTime)
	if finished {
		// The file was never flushed. A crash, or an earlier release, may also have left it with another mode.
		hashes, err := manifest.Tree{}.Hash(ctx, earlier.root, file.Path)
		finished = err == nil && slices.Equal(hashes.Pieces, record.Pieces) &&
			earlier.root.Chmod(file.Path, content.FileMode) == nil
	}
	moved := (finished || file.Size >= journalFrom) && move(earlier.root, t.root, file.Path) == nil
	return record, finished && moved
}

// unshared reports whether a file may be written to without harm to the predecessor.
func unshared(info fs.FileInfo) bool {
	return info.Mode().IsRegular() && info.Sys().(*syscall.Stat_t).Nlink == 1
}

// move does what os.Root.Rename does, between two roots.
func move(from, to *os.Root, name string) error { return betweenRoots(from, to, name, unix.Renameat) }

// link does what os.Root.Link does, between two roots.
func link(from, to *os.Root, name string) error {
	return betweenRoots(from, to, name, func(fromDir int, fromName string, toDir int, toName string) error {
		return unix.Linkat(fromDir, fromName, toDir, toName, 0)
	})
}

// betweenRoots calls do with the directory that holds name, and name's last element, for each of the two roots.
func betweenRoots(from, to *os.Root, name string, do func(int, string, int, string) error) error {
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
	return do(int(fromDir.Fd()), path.Base(name), int(toDir.Fd()), path.Base(name))
}
