package store

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// maxFlushes is how many pages are written back at once, and maxUnflushed how many may wait for that, each with an open file.
	maxFlushes, maxUnflushed = 4, 4096
)

// pageName is all that a page's file name says, so that a start reads only the directory.
type pageName struct {
	number int64
	// written, in Unix nanoseconds, also keeps a page that is going apart from the one that replaces it.
	written int64
	sum     uint64
	size    int32
}

func (n pageName) String() string {
	return fmt.Sprintf("%x-%x-%x-%x", n.number, n.size, n.written, n.sum)
}

func parsePageName(text string) (pageName, bool) {
	var fields []uint64
	for field := range strings.SplitSeq(text, "-") {
		value, err := strconv.ParseUint(field, 16, 64)
		if err != nil {
			return pageName{}, false
		}
		fields = append(fields, value)
	}
	if len(fields) != 4 || fields[1] > PageSize {
		return pageName{}, false
	}
	return pageName{number: int64(fields[0]), size: int32(fields[1]), written: int64(fields[2]), sum: fields[3]}, true
}

func checksum(number int64, data []byte) uint64 { return xxh3.HashSeed(data, uint64(number)) }

// readPageNames lists an entry's pages, and deletes all but the newest copy of each.
func readPageNames(dir string) ([]pageName, error) {
	texts, err := namesIn(dir)
	names := make([]pageName, 0, len(texts))
	for _, text := range texts {
		if name, ok := parsePageName(text); ok {
			names = append(names, name)
		}
	}
	slices.SortFunc(names, func(a, b pageName) int {
		return cmp.Or(cmp.Compare(a.number, b.number), cmp.Compare(b.written, a.written))
	})
	newest := names[:0]
	for _, name := range names {
		if len(newest) > 0 && newest[len(newest)-1].number == name.number {
			_ = os.Remove(dir + "/" + name.String()) // or else at the next start
		} else {
			newest = append(newest, name)
		}
	}
	return newest, err
}

// Listing returns what the fill of an on-demand entry wrote as its data.
func (s *Store) Listing(key content.Key) (*os.File, error) {
	s.mu.Lock()
	e := s.pagedLocked(key)
	s.unlock()
	if e == nil {
		return nil, errors.New("the node's cache has lost the item's listing; start a new pod")
	}
	return os.Open(e.readyPath(dataName))
}

// PutPage caches one page of an on-demand entry, and reports whether there was room. The caller numbers the pages.
func (s *Store) PutPage(key content.Key, number int64, data []byte) bool {
	if !s.enter() {
		return false
	}
	defer s.workers.Done()
	p := s.admitPage(key, pageName{number: number, written: s.config.Now().UnixNano(), sum: checksum(number, data), size: int32(len(data))})
	if p == nil {
		return s.HasPage(key, number)
	}
	d := p.entry.disk
	file, err := os.OpenFile(p.path(), os.O_WRONLY|os.O_CREATE|os.O_EXCL|unix.O_NONBLOCK, 0o600)
	if err == nil {
		_, err = file.Write(data)
	}

	s.mu.Lock()
	d.pageWrites -= p.bytes()
	kept := err == nil && p.listed()
	if kept {
		p.state = unproven
		p.entry.pages.fetched += int64(len(data))
	}
	if kept && d.unflushed < maxUnflushed && !s.closed {
		p.state = flushing
		d.unflushed++
		s.startLocked(d, func() { s.flushPage(p, file) })
		s.unlock()
		return true
	}
	s.unlock()
	_ = file.Close() // the checksum finds what this would report
	if !kept {
		s.dropPage(p, err)
		_ = os.Remove(p.path()) // an eviction may have come before the file did
	}
	return kept
}

// flushPage proves a new page. Its file has been open since before the write, and so hears of any failure.
func (s *Store) flushPage(p *page, file *os.File) {
	d, next := p.entry.disk, unproven
	var err error
	if takeTurn(s.ctx, d.flushTurns) {
		s.mu.Lock()
		wanted := p.listed()
		s.unlock()
		if wanted {
			next, err = proven, writeBack(int(file.Fd()))
		}
		<-d.flushTurns
	}
	if err = errors.Join(err, file.Close()); err != nil {
		s.dropPage(p, err)
	}
	s.mu.Lock()
	defer s.unlock()
	p.state = next
	d.unflushed--
}

// writeBack waits until the disk has taken a file's data. Unlike fsync it commits no journal: after a power loss the checksum decides.
func writeBack(fd int) error {
	return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE|unix.SYNC_FILE_RANGE_WRITE|unix.SYNC_FILE_RANGE_WAIT_AFTER)
}

// dropPage deletes a page that could not be written or read.
func (s *Store) dropPage(p *page, cause error) {
	s.mu.Lock()
	listed := p.listed()
	if listed {
		p.unlist()
	}
	s.unlock()
	if listed {
		s.config.Log.V(2).Info("Page is dropped", "entry", p.entry.name, "page", p.number, "err", cause)
		s.deletePages(p)
		s.checkDisk(p.entry.disk, cause)
	}
}

// Page is a cached page, open for reading. Eviction does not disturb it.
type Page struct {
	// Data is the page's bytes if they had to be checked. If it is nil, they are to be read from FD.
	Data []byte
	FD   int

	store *Store
	page  *page
}

// Close ends the use of the page. With the error of a read from FD that failed or fell short, it also drops the page.
func (p *Page) Close(failure error) {
	_ = unix.Close(p.FD)
	if failure != nil {
		p.store.dropPage(p.page, failure)
	}
}

// OpenPage returns a cached page, or nil, and counts as a use of it.
func (s *Store) OpenPage(key content.Key, number int64) *Page {
	p, state := s.usePage(key, number)
	if p == nil {
		return nil
	}
	fd, err := unix.Open(p.path(), unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOATIME, 0)
	if err != nil {
		if errors.Is(err, fs.ErrNotExist) || isDiskFailure(err) {
			s.dropPage(p, err)
		}
		return nil
	}
	open := &Page{FD: fd, store: s, page: p}
	if state == unproven {
		err = writeBack(fd)
	}
	if state != proven && err == nil {
		open.Data, err = readChecked(fd, p.pageName)
	}
	if err != nil {
		open.Close(err)
		return nil
	}
	if state == unproven {
		s.mu.Lock()
		defer s.unlock()
		p.state = proven
	}
	return open
}

func (s *Store) usePage(key content.Key, number int64) (*page, pageState) {
	s.mu.Lock()
	defer s.unlock()
	p := s.pageLocked(key, number)
	if p == nil {
		return nil, 0
	}
	p.lastUse = s.config.Now().UnixNano()
	p.entry.disk.pages.remove(p)
	p.entry.disk.pages.push(p)
	return p, p.state
}

// PrimePage has the disk start to read a cached page that will soon be wanted.
func (s *Store) PrimePage(key content.Key, number int64) {
	s.mu.Lock()
	p := s.pageLocked(key, number)
	s.unlock()
	if p == nil {
		return
	}
	if fd, err := unix.Open(p.path(), unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NOATIME, 0); err == nil {
		_ = unix.Fadvise(fd, 0, int64(p.size), unix.FADV_WILLNEED) // only a hint
		_ = unix.Close(fd)
	}
}

func readChecked(fd int, name pageName) ([]byte, error) {
	data := make([]byte, name.size)
	switch n, err := unix.Pread(fd, data, 0); {
	case err != nil:
		return nil, err
	case n < len(data):
		return nil, io.ErrUnexpectedEOF
	case checksum(name.number, data) != name.sum:
		return nil, errors.New("it does not match its checksum")
	}
	return data, nil
}
