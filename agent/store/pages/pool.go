// Package pages caches the parts of on-demand entries that have been read. Each page is a file of up to 1 MiB.
//
// Readers use a Handle. Finding, opening and priming a page takes no lock, so a read never waits for a download or an
// eviction. The store owns each disk's Pool: it grants room for new pages, and decides which are evicted.
package pages

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	// Size is the most bytes that one page holds.
	Size = 1 << 20
	// nameFormat has all that a start needs to know about a page, so that a start reads only the directory.
	nameFormat = "%x-%x-%x-%x"
	// nameBytes is charged for a page's name in its directory.
	nameBytes = 128
)

// Pool is the pages of all entries on one disk. Its exported fields connect it to the store.
type Pool struct {
	Now func() time.Time
	// Admit makes room for a page, and calls add before anything else can take that room. It returns nil if there
	// is no room or add returns false, and else a function to call once the page's file is closed.
	Admit func(set *Set, size room.Space, add func() bool) (done func())
	// Dropped is told why a page could not be written or read. It runs in a goroutine of its own.
	Dropped func(cause error)
	// Closed ends the write-back of pages when it is closed.
	Closed <-chan struct{}

	// A page counts in bytes from when it is admitted until its file is deleted.
	bytes, unwritten, flushing atomic.Int64
	groups                     map[string]*Group
}

// Usage returns what the pages take, and the part of that which is still being written.
func (pool *Pool) Usage() (bytes, unwritten int64) { return pool.bytes.Load(), pool.unwritten.Load() }

// Set is the cached pages of one copy of an entry.
type Set struct {
	pool             *Pool
	dir, listingPath string
	// byNumber holds a *page for each listed page.
	byNumber       sync.Map
	bytes, fetched atomic.Int64
	writeBacks     chan struct{}
	// counting keeps bytes in step with those of group. Readers take it only to drop a bad page.
	counting sync.Mutex
	group    *Group
}

// page is one file of a Set.
type page struct {
	set            *Set
	number, length int64
	// written is in Unix nanoseconds. It also tells a page that is being deleted from the one that replaces it.
	written  int64
	checksum uint64

	state, lastUse atomic.Int64
	// sortedUse is what lastUse was when the page was put into Group.sorted.
	sortedUse int64
}

// The states of a page. One that is not yet trusted is compared with its checksum at each read.
const (
	// writing has its room, but no whole file yet.
	writing = iota
	// flushing waits for its write-back in the background.
	flushing
	// unchecked was found at a start, or was written while too many pages were flushing.
	unchecked
	// trusted has reached the disk with the right bytes.
	trusted
)

// Load adds the pages in dir to the pool. It returns a set even with an error.
func (pool *Pool) Load(dir, listingPath string) (*Set, error) {
	s := &Set{pool: pool, dir: dir, listingPath: listingPath, writeBacks: make(chan struct{}, maxWriteBacks)}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		p := &page{set: s}
		p.state.Store(unchecked)
		_, err := fmt.Sscanf(file.Name(), nameFormat, &p.number, &p.length, &p.written, &p.checksum)
		if err == nil && p.length >= 0 && p.length <= Size && !s.add(p) {
			_ = os.Remove(p.path()) // A crash has left two copies. If this fails, the next start tries again.
		}
	}
	return s, err
}

// add lists a page, unless the set has one with its number.
func (s *Set) add(p *page) bool {
	p.lastUse.Store(p.written)
	p.sortedUse = -1
	_, exists := s.byNumber.LoadOrStore(p.number, p)
	if !exists {
		s.count(p.size().Bytes)
		s.pool.bytes.Add(p.size().Bytes)
	}
	return !exists
}

func (s *Set) count(bytes int64) {
	s.counting.Lock()
	defer s.counting.Unlock()
	if s.bytes.Add(bytes); s.group != nil {
		s.group.bytes.Add(bytes)
	}
}

// Stats returns what the listed pages take, and the bytes that have been put since Load. A nil Set has none.
func (s *Set) Stats() (bytes, fetched int64) {
	if s == nil {
		return 0, 0
	}
	return s.bytes.Load(), s.fetched.Load()
}

// Delete removes a set that no Index has any more, with its pages.
func (s *Set) Delete() {
	for _, p := range s.byNumber.Range {
		Batch{p.(*page)}.Unlist().Delete()
	}
}

// Batch is pages that are evicted together.
type Batch []*page

// Unlist hides the pages from readers. It returns those that were still listed, which the caller must Delete.
func (b Batch) Unlist() Batch {
	return slices.DeleteFunc(b, func(p *page) bool {
		if !p.set.byNumber.CompareAndDelete(p.number, p) {
			return true
		}
		p.set.count(-p.size().Bytes)
		return false
	})
}

// Delete removes the files of unlisted pages. A reader that has one open reads on.
func (b Batch) Delete() {
	for _, p := range b {
		_ = os.Remove(p.path()) // A file that stays goes with its entry, or is found again at the next start.
		p.set.pool.bytes.Add(-p.size().Bytes)
	}
}

func (p *page) size() room.Space {
	return room.Space{Bytes: content.WholeBlocks(p.length) + nameBytes, Inodes: 1}
}

func (p *page) path() string {
	return fmt.Sprintf("%s/"+nameFormat, p.set.dir, p.number, p.length, p.written, p.checksum)
}

func (p *page) listed() bool {
	current, _ := p.set.byNumber.Load(p.number)
	return current == p
}

// drop deletes a bad page, and reports whether it was still listed.
func (p *page) drop(cause error) bool {
	unlisted := Batch{p}.Unlist()
	if len(unlisted) > 0 {
		unlisted.Delete()
		go p.set.pool.Dropped(fmt.Errorf("page %s: %w", p.path(), cause))
	}
	return len(unlisted) > 0
}
