package diskio

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Caching says whether a file's bytes go through the page cache, or past it with O_DIRECT.
type Caching int

const (
	// CacheAlways is for bytes that are read again at once.
	CacheAlways Caching = iota
	// CacheWhileItKeepsUp is for bytes that a pod reads later. If both the network and the disk are about as fast as copying
	// into the page cache, the pod has them sooner when they go past it.
	CacheWhileItKeepsUp
	// CacheNever is for bytes that would push too much else out of the page cache.
	CacheNever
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
	writeBacks         sync.WaitGroup
	// failure is the first write-back that has failed.
	failure atomic.Pointer[error]
}

// NewWriter returns a Writer for a file, which is best preallocated. The caller closes it.
func (d *Disks) NewWriter(file *os.File, caching Caching) (*Writer, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	w := &Writer{file: file, disk: d.of(info.Sys().(*syscall.Stat_t).Dev)}
	if caching != CacheAlways {
		// Some filesystems refuse the flag.
		w.direct, _ = os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", file.Fd()), os.O_WRONLY|unix.O_DIRECT, 0)
	}
	w.refused.Store(w.direct == nil)
	w.bypassing.Store(caching == CacheNever)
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
// It returns the failure of an earlier part.
func (w *Writer) Finish(offset, length int64) error {
	fd := int(w.file.Fd())
	if w.isDirect() {
		_ = unix.Fadvise(fd, offset, length, unix.FADV_DONTNEED) // This drops what readers have cached meanwhile.
		return w.err()
	}
	done := w.disk.enqueue(length)
	w.writeBacks.Go(func() {
		defer done()
		err := unix.SyncFileRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
		if err != nil && !errors.Is(err, unix.ENOSYS) {
			w.failure.CompareAndSwap(nil, new(error(&os.PathError{Op: "write back", Path: w.file.Name(), Err: err})))
		}
	})
	return w.err()
}

func (w *Writer) err() error {
	if failure := w.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// Close waits for the disk, and leaves the file open. The kernel reports a failed write once, so do not drop the error.
func (w *Writer) Close() error {
	w.writeBacks.Wait()
	if w.direct != nil {
		return errors.Join(w.err(), w.direct.Close())
	}
	return w.err()
}
