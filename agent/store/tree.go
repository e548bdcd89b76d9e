package store

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// fewFiles is the most files and directories that are flushed one by one. Past it, one syncfs is quicker.
const fewFiles = 32

// tree is what a walk of an entry's directory found, the footprint aside.
type tree struct {
	// diskBytes counts real blocks, a hard-linked file's once. fileBytes adds up the lengths of the data's files.
	diskBytes, fileBytes int64
	fingerprint          string
	// flushable lists the files and directories, up to one more than fewFiles.
	flushable []string
}

// survey walks dir. It goes on past an error and returns the first, so that a tree in flux still gets a size.
func survey(ctx context.Context, dir string) (tree, error) {
	var found tree
	var firstErr error
	hash := sha256.New()
	linked := set[uint64]{}
	data := filepath.Join(dir, dataName)
	err := filepath.WalkDir(dir, func(path string, item fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = item.Info()
		}
		if err != nil {
			if firstErr == nil {
				firstErr = err
			}
			return ctx.Err()
		}
		relative := path[len(dir):]
		if relative == "/"+footprintFile {
			return nil
		}
		if relative == "/"+pagesDir { // Pages come and go, and are accounted for one by one.
			return fs.SkipDir
		}
		stat := info.Sys().(*syscall.Stat_t)
		kind, size := stat.Mode&unix.S_IFMT, info.Size()
		if _, counted := linked[stat.Ino]; !counted {
			found.diskBytes += blockBytes(info)
		}
		if info.IsDir() {
			size = 0
		} else if stat.Nlink > 1 {
			linked[stat.Ino] = struct{}{}
		}
		if kind == unix.S_IFREG && strings.HasPrefix(path, data) {
			found.fileBytes += size
		}
		if (kind == unix.S_IFREG || kind == unix.S_IFDIR) && len(found.flushable) <= fewFiles {
			found.flushable = append(found.flushable, path)
		}
		_, _ = fmt.Fprintf(hash, "%o %d %s\x00", kind, size, relative)
		return ctx.Err()
	})
	found.fingerprint = hex.EncodeToString(hash.Sum(nil)[:16])
	return found, errors.Join(err, firstErr)
}

// sizeOf returns the blocks under dir, its footprint's too, as far as they can be read.
func sizeOf(ctx context.Context, dir string) int64 {
	found, _ := survey(ctx, dir)
	if info, err := os.Lstat(filepath.Join(dir, footprintFile)); err == nil {
		return found.diskBytes + blockBytes(info)
	}
	return found.diskBytes
}

// flush makes the tree and its footprint durable. dir must have been open since before the first write,
// as syncfs reports only the write-back errors that came after that.
func (t tree) flush(dir *os.File) error {
	if len(t.flushable) > fewFiles {
		if err := unix.Syncfs(int(dir.Fd())); err != nil {
			return &fs.PathError{Op: "syncfs", Path: dir.Name(), Err: err}
		}
		return nil
	}
	for _, path := range t.flushable {
		if err := fsync(path); err != nil {
			return err
		}
	}
	return fsync(filepath.Join(dir.Name(), footprintFile))
}

func fsync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// removeTree is os.RemoveAll, except that it stops with ctx and never enters a mount point:
// one left in a view leads into an entry that others use. Removing a mount point gives EBUSY, not ENOTEMPTY.
func removeTree(ctx context.Context, path string) error {
	err := os.Remove(path)
	if errors.Is(err, unix.ENOTEMPTY) {
		_ = os.Chmod(path, 0o700) // An archive may hold read-only directories.
		children, readErr := os.ReadDir(path)
		for _, child := range children {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err := removeTree(ctx, filepath.Join(path, child.Name())); readErr == nil {
				readErr = err
			}
		}
		if readErr != nil {
			return readErr
		}
		err = os.Remove(path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// makeDir creates a directory of exactly this mode, whatever the umask, or takes the one that is there.
func makeDir(path string, mode fs.FileMode) error {
	if err := os.Mkdir(path, mode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return os.Chmod(path, mode)
}

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

func isDiskFailure(err error) bool {
	return errors.Is(err, unix.EIO) || errors.Is(err, unix.EROFS) || errors.Is(err, unix.EUCLEAN)
}

func blockBytes(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }
