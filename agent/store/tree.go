package store

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// fewFiles is the most files and directories that are flushed one by one. Past it, one syncfs is quicker.
const fewFiles = 32

// tree is what a walk of an entry's directory found, the footprint aside.
type tree struct {
	// size counts real blocks and inodes, a hard-linked file's once. fileBytes adds up the lengths of the data's files.
	size        space
	fileBytes   int64
	fingerprint string
	// flushable lists the files and directories relative to the entry's, up to one more than fewFiles.
	flushable []string
	// hasOldModes is whether a file has oldFileMode.
	hasOldModes bool
}

// survey walks dir. It goes on past an error and returns the first, so that a tree in flux still gets a size.
func survey(ctx context.Context, dir string) (tree, error) {
	var found tree
	hash := sha256.New()
	linked := set[uint64]{}
	err := walk(ctx, unix.AT_FDCWD, dir, "", func(relative string, stat *unix.Stat_t) (enter bool) {
		// Pages come and go, and are accounted for one by one.
		if relative == "/"+footprintFile || relative == "/"+pagesDir {
			return false
		}
		kind, length := stat.Mode&unix.S_IFMT, stat.Size
		if _, counted := linked[stat.Ino]; !counted {
			found.size = found.size.plus(space{stat.Blocks * 512, 1})
		}
		if kind == unix.S_IFDIR {
			length = 0
		} else if stat.Nlink > 1 {
			linked[stat.Ino] = struct{}{}
		}
		if kind == unix.S_IFREG && strings.HasPrefix(relative, "/"+dataName) {
			found.fileBytes += length
		}
		found.hasOldModes = found.hasOldModes || stat.Mode == oldFileMode
		if (kind == unix.S_IFREG || kind == unix.S_IFDIR) && len(found.flushable) <= fewFiles {
			found.flushable = append(found.flushable, "."+relative)
		}
		_, _ = fmt.Fprintf(hash, "%o %d %s\x00", kind, length, relative)
		return true
	})
	found.fingerprint = hex.EncodeToString(hash.Sum(nil)[:16])
	return found, err
}

// sizeOf returns all that is at path, a footprint and pages too, as far as it can be read.
func sizeOf(ctx context.Context, path string) (size space) {
	linked := set[uint64]{}
	_ = walk(ctx, unix.AT_FDCWD, path, "", func(_ string, stat *unix.Stat_t) bool {
		if _, counted := linked[stat.Ino]; !counted {
			size = size.plus(space{stat.Blocks * 512, 1})
		}
		if stat.Mode&unix.S_IFMT != unix.S_IFDIR && stat.Nlink > 1 {
			linked[stat.Ino] = struct{}{}
		}
		return true
	})
	return size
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
	root, err := os.OpenRoot(dir.Name())
	if err != nil {
		return err
	}
	defer root.Close()
	for _, name := range append(t.flushable, footprintFile) {
		file, err := root.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(file.Sync(), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

func fsync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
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
