package pages

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// maxWriteBacks is how many of an entry's pages are written back at once.
	maxWriteBacks = 4
	// maxFlushing is how many pages may wait for their write-back on a disk. Each keeps a file open.
	maxFlushing = 4096
)

// Index says which Set serves each key now. Its zero value is empty.
type Index struct{ sets sync.Map }

// Publish makes the handles of a key use a set.
func (x *Index) Publish(key content.Key, set *Set) { x.sets.Store(key, set) }

// Withdraw leaves the handles of a key with no pages.
func (x *Index) Withdraw(key content.Key) { x.sets.Delete(key) }

// Handle returns the handle for a key, whether or not it has a set now.
func (x *Index) Handle(key content.Key) Handle { return Handle{x, key} }

// Handle is the pages of one entry, which the caller numbers. It is safe for concurrent use, and stays valid for ever:
// it has no pages while the entry is lost, and follows the entry to a new copy.
type Handle struct {
	index *Index
	key   content.Key
}

func (h Handle) set() *Set {
	value, _ := h.index.sets.Load(h.key)
	set, _ := value.(*Set)
	return set
}

// find returns a page that can be read, or nil.
func (h Handle) find(number int64) *page {
	set := h.set()
	if set == nil {
		return nil
	}
	value, _ := set.byNumber.Load(number)
	if p, ok := value.(*page); ok && p.state.Load() != writing {
		return p
	}
	return nil
}

// Listing opens what the entry's fill wrote as its data.
func (h Handle) Listing() (*os.File, error) {
	set := h.set()
	if set == nil {
		return nil, errors.New("the node's cache has lost the item's listing; start a new pod")
	}
	return os.Open(set.listingPath)
}

// Has reports whether a page is cached. That does not count as a use.
func (h Handle) Has(number int64) bool { return h.find(number) != nil }

// Prime has the disk start to read a cached page that will soon be wanted.
func (h Handle) Prime(number int64) {
	p := h.find(number)
	if p == nil {
		return
	}
	if fd, err := p.open(); err == nil {
		_ = unix.Fadvise(fd, 0, p.length, unix.FADV_WILLNEED) // It is only a hint.
		_ = unix.Close(fd)
	}
}

// File is a page that is open for reading. An eviction does not disturb it.
type File struct {
	// Data is the page's bytes if they had to be checked. If it is nil, read them from FD.
	Data []byte
	FD   int

	page *page
}

// Close ends the use of the page. Pass the error of a read that failed or fell short, and the page is dropped.
func (f *File) Close(failure error) {
	_ = unix.Close(f.FD)
	if failure != nil {
		f.page.drop(failure)
	}
}

// Open returns a cached page, or nil. It counts as a use.
func (h Handle) Open(number int64) *File {
	p := h.find(number)
	if p == nil {
		return nil
	}
	p.lastUse.Store(p.set.pool.Now().UnixNano())
	fd, err := p.open()
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.EIO) || errors.Is(err, unix.EUCLEAN) {
		p.drop(err) // Other errors, such as too many open files, say nothing about the page.
	}
	if err != nil {
		return nil
	}
	file := &File{FD: fd, page: p}
	if p.state.Load() != trusted {
		file.Data, err = p.readChecked(fd)
	}
	if err != nil {
		file.Close(err)
		return nil
	}
	return file
}

// Read returns a cached page that matches its checksum, or nil. It is for peers, so that damage does not spread.
func (h Handle) Read(number int64) []byte {
	file := h.Open(number)
	if file == nil {
		return nil
	}
	data, err := file.Data, error(nil)
	if data == nil {
		data, err = file.page.readChecked(file.FD)
	}
	if file.Close(err); err != nil {
		return nil
	}
	return data
}

// Put caches a page, and reports whether it is cached afterwards. It may wait briefly for room, and takes the
// store's lock, so a reader should not wait for it.
func (h Handle) Put(number int64, data []byte) bool {
	set := h.set()
	if set == nil || h.Has(number) {
		return set != nil
	}
	p := &page{
		set: set, number: number, length: int64(len(data)),
		written: set.pool.Now().UnixNano(), checksum: xxh3.HashSeed(data, uint64(number)),
	}
	done := set.pool.Admit(set, p.size(), func() bool { return h.set() == set && set.add(p) })
	if done == nil {
		return h.Has(number)
	}
	set.pool.unwritten.Add(p.length)
	file, err := os.OpenFile(p.path(), os.O_WRONLY|os.O_CREATE|os.O_EXCL|unix.O_NONBLOCK, 0o600)
	if err == nil {
		_, err = file.Write(data)
	}
	set.pool.unwritten.Add(-p.length)
	if err != nil || !p.listed() {
		defer done()
		_ = file.Close()
		p.drop(err)
		_ = os.Remove(p.path()) // An eviction may have come before the file existed.
		return false
	}
	set.fetched.Add(p.length)
	p.state.Store(flushing)
	go func() {
		defer done()
		p.flush(file)
	}()
	return true
}

// Verify compares each page, as read returns it, with its checksum. It drops those that differ or cannot be read,
// and returns how many they were. That does not count as a use. The error is that of ctx.
func (h Handle) Verify(ctx context.Context, read func(path string) ([]byte, error)) (dropped int, err error) {
	set := h.set()
	if set == nil {
		return 0, nil
	}
	for _, value := range set.byNumber.Range {
		p := value.(*page)
		if p.state.Load() == writing {
			continue
		}
		data, err := read(p.path())
		if ctx.Err() != nil {
			return dropped, ctx.Err()
		}
		err = cmp.Or(err, p.check(data))
		// The cause is not wrapped, so that one bad sector does not take the whole disk offline.
		if err != nil && p.drop(errors.New(err.Error())) {
			dropped++
		}
	}
	return dropped, nil
}

func (p *page) check(data []byte) error {
	if int64(len(data)) != p.length || xxh3.HashSeed(data, uint64(p.number)) != p.checksum {
		return errors.New("it does not match its checksum")
	}
	return nil
}

func (p *page) open() (int, error) {
	return unix.Open(p.path(), unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOATIME, 0)
}

// readChecked reads a page that is not trusted yet. An unchecked one becomes trusted.
func (p *page) readChecked(fd int) ([]byte, error) {
	wasUnchecked := p.state.Load() == unchecked
	if wasUnchecked {
		if err := writeBack(fd); err != nil {
			return nil, err
		}
	}
	data := make([]byte, p.length)
	n, err := unix.Pread(fd, data, 0)
	if err == nil {
		err = p.check(data[:n])
	}
	if err == nil && wasUnchecked {
		p.state.Store(trusted)
	}
	return data, err
}

// flush makes a new page trusted. Its file has been open since before the write, so it reports any failure.
func (p *page) flush(file *os.File) {
	var err error
	next, pool := int64(unchecked), p.set.pool
	if pool.flushing.Add(1) <= maxFlushing {
		select {
		case p.set.writeBacks <- struct{}{}:
			if p.listed() {
				next, err = trusted, writeBack(int(file.Fd()))
			}
			<-p.set.writeBacks
		case <-pool.Closed:
		}
	}
	pool.flushing.Add(-1)
	if err := errors.Join(err, file.Close()); err != nil {
		p.drop(err)
		return
	}
	p.state.Store(next)
}

// writeBack waits until the disk has taken a file's data. Unlike fsync it commits no journal, which is far cheaper.
// After a power loss, the checksum decides.
func writeBack(fd int) error {
	const flags = unix.SYNC_FILE_RANGE_WAIT_BEFORE | unix.SYNC_FILE_RANGE_WRITE | unix.SYNC_FILE_RANGE_WAIT_AFTER
	return unix.SyncFileRange(fd, 0, 0, flags)
}
