package diskio

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Caching says whether a file's bytes go through the page cache, or past it with O_DIRECT.
type Caching int

const (
	// Always is for bytes that are read again at once.
	Always Caching = iota
	// WhileItKeepsUp is for bytes that a pod reads later. If both the network and the disk are about as fast as copying
	// into the page cache, the pod has them sooner when they go past it.
	WhileItKeepsUp
	// Never is for bytes that would push too much else out of the page cache.
	Never
)

// alignment suits the offset, length and address of a write with O_DIRECT on nearly any disk.
const alignment = 4096

// Writer writes to a file from many goroutines.
type Writer struct {
	file *os.File
	disk *disk
	// direct is the same file opened with O_DIRECT, or nil. It is used once bypassing is set, unless refused is.
	direct             *os.File
	bypassing, refused atomic.Bool
	writeBacks         errgroup.Group
}

// NewWriter returns a Writer for a file, which must have its full size unless caching is Always. The caller closes it.
func (d *Disks) NewWriter(file *os.File, caching Caching) (*Writer, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	w := &Writer{file: file, disk: d.of(info.Sys().(*syscall.Stat_t).Dev)}
	if caching != Always {
		// Some filesystems refuse the flag.
		w.direct, _ = os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", file.Fd()), os.O_WRONLY|unix.O_DIRECT, 0)
	}
	w.refused.Store(w.direct == nil)
	w.bypassing.Store(caching == Never)
	return w, nil
}

// WriteAt implements io.WriterAt. Bytes that are not aligned, such as a file's last, go through the page cache.
func (w *Writer) WriteAt(data []byte, offset int64) (int, error) {
	if !w.bypassing.Load() && w.disk.pageCache.isLimit() {
		w.bypassing.Store(true)
	}
	address := uintptr(unsafe.Pointer(unsafe.SliceData(data)))
	if w.isDirect() && (address|uintptr(len(data))|uintptr(offset))%alignment == 0 {
		done := w.disk.enqueue(int64(len(data)))
		n, err := w.direct.WriteAt(data, offset)
		done()
		if !errors.Is(err, unix.EINVAL) {
			return n, err
		}
		w.refused.Store(true) // The filesystem wants another alignment.
	}
	w.disk.pageCache.enter()
	defer w.disk.pageCache.leave(len(data))
	return w.file.WriteAt(data, offset)
}

func (w *Writer) isDirect() bool { return w.bypassing.Load() && !w.refused.Load() }

// Finish says that a part of the file is complete, and sends it to the disk. It waits while the disk's queue is full,
// so a download never runs ahead of the disk and leaves the kernel with a backlog.
func (w *Writer) Finish(offset, length int64) {
	fd := int(w.file.Fd())
	if w.isDirect() {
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
