package diskio

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Caching says whether a file's bytes go through the page cache, or past it with O_DIRECT.
type Caching int

const (
	// Always is for bytes that are read again at once.
	Always Caching = iota
	// IfDiskIsSlow is for bytes that a pod reads later. A fast disk gives them back sooner than the page cache takes them.
	IfDiskIsSlow
	// Never is for bytes that would push too much else out of the page cache.
	Never
)

const (
	// Alignment suits the offset, length and address of a write with O_DIRECT on any disk.
	Alignment = 4096
	// fastRate, in bytes a second for a single write, is reached by local NVMe and not by network disks.
	fastRate = 750e6
	// trialWrites is how many writes a disk gets to show that it is fast.
	trialWrites = 64
)

// Writer writes to a file from many goroutines.
type Writer struct {
	file *os.File
	disk *disk
	// direct is the same file, opened with O_DIRECT. It is used until cached is set.
	direct     *os.File
	cached     atomic.Bool
	caching    Caching
	slowWrites atomic.Int64
	writeBacks errgroup.Group
}

// NewWriter returns a Writer for a file, which must have its full size unless caching is Always. The caller closes it.
func (d *Disks) NewWriter(file *os.File, caching Caching) (*Writer, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	w := &Writer{file: file, disk: d.of(info.Sys().(*syscall.Stat_t).Dev), caching: caching}
	if caching != Always {
		// Some filesystems refuse the flag.
		w.direct, _ = os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", file.Fd()), os.O_WRONLY|unix.O_DIRECT, 0)
	}
	w.cached.Store(w.direct == nil)
	return w, nil
}

// WriteAt implements io.WriterAt. Bytes that are not aligned, such as a file's last, go through the page cache.
func (w *Writer) WriteAt(data []byte, offset int64) (int, error) {
	address := uintptr(unsafe.Pointer(unsafe.SliceData(data)))
	if w.cached.Load() || (address|uintptr(len(data))|uintptr(offset))%Alignment != 0 {
		return w.file.WriteAt(data, offset)
	}
	done := w.disk.enqueue(int64(len(data)))
	began := time.Now()
	n, err := w.direct.WriteAt(data, offset)
	took := time.Since(began)
	done()
	switch {
	case errors.Is(err, unix.EINVAL): // The filesystem wants another alignment.
		w.cached.Store(true)
		return w.file.WriteAt(data, offset)
	case w.disk.fast.Load():
	case float64(n) > fastRate*took.Seconds():
		w.disk.fast.Store(true)
	case w.caching == IfDiskIsSlow && w.slowWrites.Add(1) >= trialWrites:
		w.cached.Store(true)
	}
	return n, err
}

// Finish says that a part of the file is complete, and sends it to the disk. It waits while the disk's queue is full,
// so a download never runs ahead of the disk and leaves the kernel with a backlog.
func (w *Writer) Finish(offset, length int64) {
	fd := int(w.file.Fd())
	if !w.cached.Load() {
		// This drops what a reader's read-ahead has cached, which may be from before the bytes were written.
		_ = unix.Fadvise(fd, offset, length, unix.FADV_DONTNEED)
		return
	}
	done := w.disk.enqueue(length)
	w.writeBacks.Go(func() error {
		defer done()
		err := unix.SyncFileRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
		if err != nil && !errors.Is(err, unix.ENOSYS) {
			return &os.PathError{Op: "write back", Path: w.file.Name(), Err: err}
		}
		return nil
	})
}

// Close waits for the disk, and leaves the file open. The kernel reports a failed write once, so do not drop the error.
func (w *Writer) Close() error {
	err := w.writeBacks.Wait()
	if w.direct != nil {
		err = errors.Join(err, w.direct.Close())
	}
	return err
}
