package store

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

// A path in an archive may be 4,095 bytes long, which is too long for the kernel once the entry's own path is put
// before it. The functions here therefore name each file relative to its open directory.

// fewFiles is the most files and directories that are flushed one by one. For more, one syncfs is quicker.
const fewFiles = 32

// oldFileMode is what earlier releases gave to files. A copy of such a file cannot be edited.
const oldFileMode = unix.S_IFREG | 0o555

// tree is what a walk of an entry has found, apart from its footprint and its pages.
type tree struct {
	size        room.Space
	fingerprint string
	// fileBytes adds up the lengths of the data's files.
	fileBytes int64
	// flushable lists files and directories relative to the entry, up to one more than fewFiles.
	flushable []string
}

// survey walks an entry's directory. On the way it gives content.FileMode to files that have oldFileMode. Modes are no
// part of the fingerprint and pods can read either, so the next start finishes what a crash or an error has left.
func survey(ctx context.Context, path string) (found tree, err error) {
	hash := sha256.New()
	found.size, err = walk(ctx, path, func(parent int, relative string, stat *unix.Stat_t) bool {
		if relative == "/"+footprintFile || relative == "/"+withheldFile || relative == "/"+pagesDir {
			return false
		}
		kind, length := stat.Mode&unix.S_IFMT, stat.Size
		if kind == unix.S_IFDIR {
			length = 0
		}
		if kind == unix.S_IFREG && strings.HasPrefix(relative, "/"+dataName) {
			found.fileBytes += length
			if stat.Mode == oldFileMode {
				_ = unix.Fchmodat(parent, filepath.Base(relative), content.FileMode, 0)
			}
		}
		if (kind == unix.S_IFREG || kind == unix.S_IFDIR) && len(found.flushable) <= fewFiles {
			found.flushable = append(found.flushable, "."+relative)
		}
		_, _ = fmt.Fprintf(hash, "%o %d %s\x00", kind, length, relative)
		return true
	})
	found.fingerprint = hex.EncodeToString(hash.Sum(nil)[:16])
	return found, err
}

// sizeOf returns the room of all that is at path, as far as it can be read.
func sizeOf(ctx context.Context, path string) room.Space {
	size, _ := walk(ctx, path, func(int, string, *unix.Stat_t) bool { return true })
	return size
}

// walk returns the room of all that include accepts at or below path, counting a hard-linked file once. It visits
// names in order and follows no link. It goes on after an error, so that a tree that is changing still gets a size.
func walk(ctx context.Context, path string, include func(int, string, *unix.Stat_t) bool) (room.Space, error) {
	var size room.Space
	linked := set[uint64]{}
	var visit func(parent int, name, relative string) error
	visit = func(parent int, name, relative string) error {
		var stat unix.Stat_t
		err := retryEINTR(func() error { return unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW) })
		if err != nil {
			return &fs.PathError{Op: "lstat", Path: name, Err: err}
		}
		if !include(parent, relative, &stat) || linked[stat.Ino] {
			return nil
		}
		size = size.Plus(room.Space{Bytes: stat.Blocks * 512, Inodes: 1})
		if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			return eachChild(ctx, parent, name, func(dir int, child string) error {
				return visit(dir, child, relative+"/"+child)
			})
		}
		if stat.Nlink > 1 {
			linked[stat.Ino] = true
		}
		return nil
	}
	err := visit(unix.AT_FDCWD, path, "")
	return size, err
}

// eachChild calls do for each name in a directory, in order. It goes on after an error, and returns the first.
func eachChild(ctx context.Context, parent int, name string, do func(dir int, child string) error) error {
	var fd int
	err := retryEINTR(func() (err error) {
		fd, err = unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	children, err := dir.Readdirnames(-1)
	slices.Sort(children)
	for _, child := range children {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		err = cmp.Or(err, do(fd, child))
	}
	return err
}

// removeTree is os.RemoveAll, except that it stops with ctx and never enters a mount point, since a mount that is
// left in a view leads into an entry that others use. Removing a mount point gives EBUSY, not ENOTEMPTY.
func removeTree(ctx context.Context, path string) error {
	var remove func(parent int, name string) error
	remove = func(parent int, name string) error {
		unlink := func(flags int) error {
			return retryEINTR(func() error { return unix.Unlinkat(parent, name, flags) })
		}
		err := unlink(0)
		if errors.Is(err, unix.EISDIR) {
			err = unlink(unix.AT_REMOVEDIR)
		}
		if errors.Is(err, unix.ENOTEMPTY) {
			_ = unix.Fchmodat(parent, name, 0o700, 0) // An archive may hold read-only directories.
			if err := eachChild(ctx, parent, name, remove); err != nil {
				return err
			}
			err = unlink(unix.AT_REMOVEDIR)
		}
		if err == nil || errors.Is(err, unix.ENOENT) {
			return nil
		}
		return &fs.PathError{Op: "remove", Path: name, Err: err}
	}
	return remove(unix.AT_FDCWD, path)
}

func retryEINTR(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// flush makes the tree and its footprint durable. dir must have been open since before the first write, because
// syncfs reports only the write-back errors that came after that.
func (t tree) flush(dir *os.File) error {
	if len(t.flushable) > fewFiles {
		return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
	}
	root, err := os.OpenRoot(dir.Name())
	if err != nil {
		return err
	}
	defer root.Close()
	for _, name := range append(t.flushable, footprintFile) {
		if err := syncAndClose(root.Open(name)); err != nil {
			return err
		}
	}
	return nil
}

func fsync(path string) error { return syncAndClose(os.Open(path)) }

func syncAndClose(file *os.File, openErr error) error {
	if openErr != nil {
		return openErr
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
