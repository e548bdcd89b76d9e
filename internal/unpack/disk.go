package unpack

import (
	"errors"
	"fmt"
	"os"
	"path"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// disk is the only way to the filesystem. Its paths are clean and relative, and the kernel refuses
// any that has a link among its directories, so a mistake in tree cannot reach outside.
// A last element is never followed either.
//
// os.Root opens each element in turn; openat2 takes a whole path in one call.
type disk struct {
	root *os.Root
	top  *os.File
	fd   int
	// modeSurvives is set once a new file is seen to get content.FileMode, whatever the umask and default ACL are.
	modeSurvives atomic.Bool
}

func openDisk(dir string) (*disk, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	top, err := root.Open(".")
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	return &disk{root: root, top: top, fd: int(top.Fd())}, nil
}

func (d *disk) close() {
	_ = d.top.Close()
	_ = d.root.Close()
}

func (d *disk) open(name string, flags int, mode uint64) (fd int, err error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Mode: mode, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	err = uninterrupted(func() error {
		fd, err = unix.Openat2(d.fd, name, &how)
		return err
	})
	return fd, err
}

// at calls do with the directory that holds name, and name's last element.
func (d *disk) at(name string, do func(dir int, base string) error) error {
	dir, err := d.open(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return uninterrupted(func() error { return do(dir, path.Base(name)) })
}

// replacing calls create, which fails if name exists; if so it removes what is there and calls it again.
// So nothing is ever written through an earlier link, hard or symbolic.
func (d *disk) replacing(name string, create func() error) error {
	if err := create(); !errors.Is(err, unix.EEXIST) {
		return err
	}
	if err := d.remove(name); err != nil {
		return err
	}
	return create()
}

func (d *disk) remove(name string) error {
	return d.root.RemoveAll(name)
}

func (d *disk) lstat(name string) (stat unix.Stat_t, err error) {
	err = d.at(name, func(dir int, base string) error { return unix.Fstatat(dir, base, &stat, unix.AT_SYMLINK_NOFOLLOW) })
	return stat, err
}

func (d *disk) readlink(name string) (text string, err error) {
	err = d.at(name, func(dir int, base string) error {
		var buf [unix.PathMax]byte
		n, err := unix.Readlinkat(dir, base, buf[:])
		text = string(buf[:max(n, 0)])
		return err
	})
	return text, err
}

func (d *disk) mkdir(name string) error {
	return d.replacing(name, func() error {
		return d.at(name, func(dir int, base string) error { return unix.Mkdirat(dir, base, content.DirectoryMode) })
	})
}

// sealDir gives a directory its mode, and its mtime unless that is zero.
func (d *disk) sealDir(name string, mtime time.Time) error {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.Fchmod(fd, content.DirectoryMode); err != nil {
		return err
	}
	return setMtime(fd, "", mtime, unix.AT_EMPTY_PATH)
}

func (d *disk) symlink(name, text string, mtime time.Time) error {
	return d.replacing(name, func() error {
		return d.at(name, func(dir int, base string) error {
			if err := unix.Symlinkat(text, dir, base); err != nil {
				return err
			}
			return setMtime(dir, base, mtime, unix.AT_SYMLINK_NOFOLLOW)
		})
	})
}

func (d *disk) link(name, target string) error {
	return d.replacing(name, func() error {
		return d.at(target, func(targetDir int, targetBase string) error {
			return d.at(name, func(dir int, base string) error { return unix.Linkat(targetDir, targetBase, dir, base, 0) })
		})
	})
}

// writeFile makes a new file, and has fill write its bytes. An error from fill is returned as it is.
func (d *disk) writeFile(name string, mtime time.Time, fill func(*output) error) error {
	out := output{name: name}
	err := d.replacing(name, func() (err error) {
		out.fd, err = d.open(name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, content.FileMode)
		return err
	})
	if err != nil {
		return diskError(name, err)
	}
	if err := fill(&out); err != nil {
		_ = unix.Close(out.fd)
		return err
	}
	out.startWriteBack(minWriteBack)
	return diskError(name, errors.Join(d.ensureMode(out.fd), setMtime(out.fd, "", mtime, unix.AT_EMPTY_PATH), unix.Close(out.fd)))
}

func (d *disk) ensureMode(fd int) error {
	if d.modeSurvives.Load() {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&^unix.S_IFMT == content.FileMode {
		d.modeSurvives.Store(true)
		return nil
	}
	return unix.Fchmod(fd, content.FileMode)
}

func setMtime(fd int, name string, mtime time.Time, flags int) error {
	if mtime.IsZero() {
		return nil
	}
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: mtime.Unix(), Nsec: int64(mtime.Nanosecond())}}
	return unix.UtimesNanoAt(fd, name, times, flags)
}

func uninterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// diskError blames the archive only for what no node could store.
func diskError(name string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENAMETOOLONG):
		return nameTooLong(name)
	case errors.Is(err, unix.EFBIG):
		return tooManyBytes(name)
	case errors.Is(err, unix.EMLINK):
		return fault.New(fault.TooLarge, "entry %s has more hard links than the node's filesystem allows; pack it with tar --hard-dereference", quote(name))
	}
	return fmt.Errorf("unpacking %s: %w", quote(name), err)
}

func nameTooLong(name string) error {
	return bad("entry %s has a name or link that is too long (the limits are 255 bytes an element and 4095 in all); shorten it", quote(name))
}
