package unpack

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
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
	// written is Options.Written.
	written *blob.Index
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
	const confined = unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Mode: mode, Resolve: confined}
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
	if err := d.root.RemoveAll(name); err != nil {
		return err
	}
	return create()
}

// lstat returns the S_IFMT kind and the mtime of what is at name.
func (d *disk) lstat(name string) (kind uint32, mtime time.Time, err error) {
	fd, err := d.open(name, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return 0, mtime, err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	err = unix.Fstat(fd, &stat)
	return stat.Mode & unix.S_IFMT, time.Unix(stat.Mtim.Unix()), err
}

func (d *disk) mkdir(name string) error {
	return d.replacing(name, func() error {
		return d.at(name, func(dir int, base string) error { return unix.Mkdirat(dir, base, content.DirectoryMode) })
	})
}

// finishDir gives a directory its mode, and its mtime unless that is zero.
func (d *disk) finishDir(name string, mtime time.Time) error {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return errors.Join(unix.Fchmod(fd, content.DirectoryMode), setMtime(fd, "", mtime, unix.AT_EMPTY_PATH))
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
	return diskError(name, errors.Join(d.finishFile(&out, mtime), unix.Close(out.fd)))
}

// finishFile gives a file its mode and its mtime, and notes its hashes.
func (d *disk) finishFile(out *output, mtime time.Time) error {
	var stat unix.Stat_t
	err := unix.Fstat(out.fd, &stat)
	if err == nil && stat.Mode&^unix.S_IFMT != content.FileMode { // The umask or a default ACL has changed it.
		err = unix.Fchmod(out.fd, content.FileMode)
	}
	return errors.Join(err, setMtime(out.fd, "", mtime, unix.AT_EMPTY_PATH),
		d.written.Finish(blob.InodeName(stat.Ino), out.hasher.Finish()))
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

const (
	// writeBackStep is how much of a large file gathers in memory before the disk is told to start on it.
	writeBackStep = 4 << 20
	// minWriteBack is the least that is worth a request of its own. Smaller files wait for the caller's flush.
	minWriteBack = 128 << 10
)

// output is a file being written from start to end.
type output struct {
	name   string
	fd     int
	offset int64
	// started is the offset up to which write-back has been started.
	started int64
	hasher  blob.StreamHasher
}

func (o *output) write(data []byte) error {
	_, _ = o.hasher.Write(data)
	for len(data) > 0 {
		n, err := unix.Pwrite(o.fd, data, o.offset)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return diskError(o.name, cmp.Or(err, io.ErrShortWrite))
		}
		data = data[n:]
		o.offset += int64(n)
	}
	o.startWriteBack(writeBackStep)
	return nil
}

// writeSparse leaves holes for blocks of zeros, and calls reserve before it writes the others.
// The file has its full size already, and data starts at a block boundary.
func (o *output) writeSparse(data []byte, reserve func(bytes int64) error) error {
	for len(data) > 0 {
		n := min(content.BlockSize, len(data))
		hole := allZero(data[:n])
		for n < len(data) {
			next := min(n+content.BlockSize, len(data))
			if allZero(data[n:next]) != hole {
				break
			}
			n = next
		}
		if hole {
			o.offset += int64(n)
		} else if err := reserve(int64(n)); err != nil {
			return err
		} else if err := o.write(data[:n]); err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

func (o *output) setSize(size int64) error {
	return diskError(o.name, uninterrupted(func() error { return unix.Ftruncate(o.fd, size) }))
}

// startWriteBack lets the disk work while we decode, which shortens the caller's flush.
func (o *output) startWriteBack(atLeast int64) {
	if n := o.offset - o.started; n >= atLeast {
		// This is only a hint: the flush reports what failed.
		_ = unix.SyncFileRange(o.fd, o.started, n, unix.SYNC_FILE_RANGE_WRITE)
		o.started = o.offset
	}
}
