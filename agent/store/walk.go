package store

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// An archive's path may be 4,095 bytes long, and so too long for the kernel with the entry's own path before it.
// The functions here therefore name each file relative to its open directory.

// walk visits name and then, if visit returns true, all below it in the order of the names. It follows no link.
// It goes on past an error, and returns the first. relative is what visit is told for name.
func walk(ctx context.Context, parent int, name, relative string, visit func(relative string, stat *unix.Stat_t) bool) error {
	var stat unix.Stat_t
	if err := uninterrupted(func() error { return unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW) }); err != nil {
		return &fs.PathError{Op: "lstat", Path: name, Err: err}
	}
	if !visit(relative, &stat) || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		return nil
	}
	return eachChild(ctx, parent, name, func(dir int, child string) error {
		return walk(ctx, dir, child, relative+"/"+child, visit)
	})
}

// eachChild calls do for each name in a directory, in order. It goes on past an error, and returns the first.
func eachChild(ctx context.Context, parent int, name string, do func(dir int, child string) error) error {
	var fd int
	err := uninterrupted(func() (err error) {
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

// removeTree is os.RemoveAll, except that it stops with ctx and never enters a mount point:
// one left in a view leads into an entry that others use. Removing a mount point gives EBUSY, not ENOTEMPTY.
func removeTree(ctx context.Context, path string) error { return removeAt(ctx, unix.AT_FDCWD, path) }

func removeAt(ctx context.Context, parent int, name string) error {
	unlink := func(flags int) error {
		return uninterrupted(func() error { return unix.Unlinkat(parent, name, flags) })
	}
	err := unlink(0)
	if errors.Is(err, unix.EISDIR) {
		err = unlink(unix.AT_REMOVEDIR)
	}
	if errors.Is(err, unix.ENOTEMPTY) {
		_ = unix.Fchmodat(parent, name, 0o700, 0) // An archive may hold read-only directories.
		if err := eachChild(ctx, parent, name, func(dir int, child string) error { return removeAt(ctx, dir, child) }); err != nil {
			return err
		}
		err = unlink(unix.AT_REMOVEDIR)
	}
	if err == nil || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return &fs.PathError{Op: "remove", Path: name, Err: err}
}

// removeFile succeeds if the file is not there.
func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func uninterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
