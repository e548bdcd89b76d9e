package unpack

import (
	"cmp"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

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
}

func (o *output) write(data []byte) error {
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
