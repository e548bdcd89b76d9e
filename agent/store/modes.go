package store

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

// oldFileMode is what earlier releases gave to files. A copy of such a file cannot be edited.
const oldFileMode = unix.S_IFREG | 0o555

// upgradeFileModes gives content.FileMode to each file at or below path that has oldFileMode. Modes are no part of the
// fingerprint and pods can read either, so it needs no lock or flush: the next start finishes what a crash has left.
func upgradeFileModes(ctx context.Context, path string) error {
	var upgrade func(parent int, name string) error
	upgrade = func(parent int, name string) error {
		var stat unix.Stat_t
		err := unix.Fstatat(parent, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
		switch {
		case err == nil && stat.Mode == oldFileMode:
			return unix.Fchmodat(parent, name, content.FileMode, 0)
		case err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR:
			return eachChild(ctx, parent, name, upgrade)
		}
		return err
	}
	return upgrade(unix.AT_FDCWD, path)
}
