// Package mount mounts cached entries into a pod's volume. Every mount in the volume is read-only.
package mount

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A runtime that binds the volume without the mounts inside it shows their mount points, if it was taken for one that
// does not. They must not pass for empty items, so only root may open them, and root finds a hint.
const (
	mountPointMode = 0o000
	// HiddenHint is a broken link in a directory's mount point, and the text of a file's.
	HiddenHint = "jobcache: this item is hidden because the runtime's bind mounts are not recursive. See the chart's runtimes.recursiveClasses"
)

// Entry is a file or directory, and its name in the volume.
type Entry struct {
	Name, Path string
}

// Attach mounts the directory view at target, with entries in it. Files become hard links in view, so that a
// hundred jars cost one mount. Other entries become bind mounts. The whole tree is attached in one step, so a target
// that is mounted is complete, and is never writable. Attach may be repeated after a failure.
func Attach(view string, entries []Entry, target string) error {
	if err := unmountAll(view); err != nil { // An earlier try may have left mounts.
		return err
	}
	var binds []Entry
	for _, entry := range entries {
		linked, err := place(view, entry)
		if err != nil {
			return err
		}
		if !linked {
			binds = append(binds, entry)
		}
	}
	tree, err := assemble(view, binds)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	if err := os.Mkdir(target, 0o750); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return attach(tree, target)
}

// place puts a hard link to entry in view, or else a mount point for it.
func place(view string, entry Entry) (linked bool, err error) {
	at := filepath.Join(view, entry.Name)
	info, err := lstat(entry.Path)
	if err != nil {
		return false, err
	}
	// What an earlier try placed is kept, since a running pod may be looking at this view.
	if placed, err := lstat(at); err == nil {
		return placed.Ino == info.Ino && placed.Dev_major == info.Dev_major && placed.Dev_minor == info.Dev_minor, nil
	}
	if info.Mode&unix.S_IFMT == unix.S_IFDIR {
		if err := os.Mkdir(at, mountPointMode); err != nil {
			return false, err
		}
		return false, os.Symlink("missing", filepath.Join(at, HiddenHint))
	}
	if err := os.Link(entry.Path, at); !errors.Is(err, unix.EXDEV) && !errors.Is(err, unix.EMLINK) {
		return true, err
	}
	return false, os.WriteFile(at, []byte(HiddenHint+"\n"), mountPointMode)
}

// assemble returns a detached copy of view with binds mounted in it.
func assemble(view string, binds []Entry) (int, error) {
	if len(binds) == 0 {
		return clone(view)
	}
	// Before Linux 6.15 nothing can be mounted on a detached tree, so it is built over view, in our own namespace.
	if err := bind(view, view); err != nil {
		return -1, err
	}
	defer func() { _ = unmountAll(view) }() // If this fails, the next Attach tries again.
	for _, entry := range binds {
		if err := bind(entry.Path, filepath.Join(view, entry.Name)); err != nil {
			return -1, err
		}
	}
	return clone(view)
}

func bind(from, to string) error {
	tree, err := clone(from)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	return attach(tree, to)
}

// clone returns a detached, read-only copy of the mounts at path.
// It is private, so that unmounting the original leaves it whole.
func clone(path string) (int, error) {
	const flags = unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_RECURSIVE | unix.AT_SYMLINK_NOFOLLOW
	tree, err := unix.OpenTree(unix.AT_FDCWD, path, flags)
	if err != nil {
		return -1, &fs.PathError{Op: "open_tree", Path: path, Err: err}
	}
	attributes := &unix.MountAttr{
		Attr_set:    unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV,
		Attr_clr:    unix.MOUNT_ATTR_NOEXEC, // Hardened nodes mount /var with noexec.
		Propagation: unix.MS_PRIVATE,
	}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attributes); err != nil {
		return -1, errors.Join(&fs.PathError{Op: "mount_setattr", Path: path, Err: err}, unix.Close(tree))
	}
	return tree, nil
}

func attach(tree int, path string) error {
	if err := unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return &fs.PathError{Op: "move_mount", Path: path, Err: err}
	}
	return nil
}

// Attached reports whether something is mounted at target.
func Attached(target string) (bool, error) {
	stat, err := lstat(target)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0, err
}

// lstat sends no request to a FUSE server, since that server may be this process.
func lstat(path string) (stat unix.Statx_t, err error) {
	const flags = unix.AT_SYMLINK_NOFOLLOW | unix.AT_STATX_DONT_SYNC
	if err := unix.Statx(unix.AT_FDCWD, path, flags, unix.STATX_TYPE|unix.STATX_INO, &stat); err != nil {
		return stat, &fs.PathError{Op: "statx", Path: path, Err: err}
	}
	return stat, nil
}

// Detach unmounts target and removes it. It is no error if target is not mounted, or does not exist.
func Detach(target string) error {
	if err := unmountAll(target); err != nil {
		return err
	}
	if err := os.Remove(target); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func unmountAll(path string) error {
	for {
		switch err := unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); {
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT):
			return nil
		case err != nil:
			return &fs.PathError{Op: "umount", Path: path, Err: err}
		}
	}
}

// Supported fails if this process cannot mount as Attach does.
func Supported() error {
	tree, err := clone(os.TempDir())
	if err != nil {
		return fmt.Errorf("the agent needs Linux 5.12 or later, and a privileged container: %w", err)
	}
	return unix.Close(tree)
}
