// Package pages caches the parts of on-demand entries that have been read. Each page is a file of up to 1 MiB.
//
// Readers use a Handle. Finding, opening and priming a page takes no lock, so a read never waits for a download or an
// eviction. The store owns each entry's Set: it grants room for new pages, and decides which are evicted.
package pages

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	// Size is the most bytes that one page holds.
	Size = 1 << 20
	// nameBytes is charged for a page's name in its directory.
	nameBytes = 128
	// A Batch has this fraction of the pages that are evicted before it, and at least one.
	batchShare = 16
)

// Config connects a Set to the store.
type Config struct {
	// Dir holds the pages, and ListingPath is the entry's listing.
	Dir, ListingPath string
	Now              func() time.Time
	// Admit makes room for a page, and calls add before anything else can take that room. It returns nil if there
	// is no room or add returns false, and else a function to call once the page's file is closed.
	Admit func(size room.Space, add func() bool) (done func())
	// Dropped is told why a page could not be written or read. It runs in a goroutine of its own.
	Dropped func(cause error)
	// Closed ends the write-back of pages when it is closed.
	Closed <-chan struct{}
}

// Set is the cached pages of one copy of an entry.
type Set struct {
	config Config
	// byNumber holds a *page for each listed page.
	byNumber sync.Map
	// A page counts in bytes and files from when it is admitted until its file is deleted.
	bytes, files               atomic.Int64
	listed, unwritten, fetched atomic.Int64
	changed                    atomic.Bool
	writeBacks                 chan struct{}
	// sorted belongs to byLastUse.
	sorted []*page
}

// page is one file of a Set. Its name has all that a start needs to know, so that a start reads only the directory.
type page struct {
	set            *Set
	number, length int64
	// written is in Unix nanoseconds. It also tells a page that is being deleted from the one that replaces it.
	written  int64
	checksum uint64

	state, lastUse atomic.Int64
	// sortedUse is what lastUse was when the page was put into Set.sorted.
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

// Load lists the pages in config.Dir, and deletes all but the newest copy of each.
func Load(config Config) (*Set, error) {
	s := &Set{config: config, writeBacks: make(chan struct{}, maxWriteBacks)}
	files, err := os.ReadDir(config.Dir)
	var found []*page
	for _, file := range files {
		if p := s.parseName(file.Name()); p != nil {
			found = append(found, p)
		}
	}
	slices.SortFunc(found, func(a, b *page) int { return cmp.Compare(b.written, a.written) })
	for _, p := range found {
		p.state.Store(unchecked)
		if !s.add(p) {
			_ = os.Remove(p.path()) // If this fails, the next start tries again.
		}
	}
	return s, err
}

func (s *Set) parseName(name string) *page {
	var fields []uint64
	for field := range strings.SplitSeq(name, "-") {
		value, err := strconv.ParseUint(field, 16, 64)
		if err != nil {
			return nil
		}
		fields = append(fields, value)
	}
	if len(fields) != 4 || fields[1] > Size {
		return nil
	}
	return &page{set: s, number: int64(fields[0]), length: int64(fields[1]), written: int64(fields[2]), checksum: fields[3]}
}

// add lists a page, unless the set has one with its number.
func (s *Set) add(p *page) bool {
	p.lastUse.Store(p.written)
	p.sortedUse = -1
	_, exists := s.byNumber.LoadOrStore(p.number, p)
	if !exists {
		s.listed.Add(p.size().Bytes)
		s.charge(p, 1)
	}
	return !exists
}

func (s *Set) charge(p *page, sign int64) {
	s.bytes.Add(sign * p.size().Bytes)
	s.files.Add(sign)
	s.changed.Store(true)
}

// Stats is the figures of a Set.
type Stats struct {
	// Size is what the pages take, and Unwritten the part of that which is still being written.
	Size, Unwritten room.Space
	// ListedBytes leaves out the pages that are being deleted. FetchedBytes have been put since Load.
	ListedBytes, FetchedBytes int64
}

// Stats returns the set's figures. Those of a nil Set are zero.
func (s *Set) Stats() Stats {
	if s == nil {
		return Stats{}
	}
	return Stats{
		Size: room.Space{Bytes: s.bytes.Load(), Inodes: s.files.Load()}, Unwritten: room.Space{Bytes: s.unwritten.Load()},
		ListedBytes: s.listed.Load(), FetchedBytes: s.fetched.Load(),
	}
}

// Changed reports whether pages have come or gone since the last call.
func (s *Set) Changed() bool { return s.changed.Swap(false) }

// Candidates yields the pages for eviction, the least recently used first, with a Batch as each ID. Batches grow with
// the number of pages before them, so a large plan has few candidates and evicts little too much. Calls must not overlap.
func (s *Set) Candidates(yield func(room.Candidate) bool) {
	var batch Batch
	var before int
	for p := range s.byLastUse() {
		batch = append(batch, p)
		if len(batch) > before/batchShare {
			if !yield(batch.candidate()) {
				return
			}
			before, batch = before+len(batch), nil
		}
	}
	if len(batch) > 0 {
		yield(batch.candidate())
	}
}

// byLastUse yields the pages, the least recently used first.
//
// Readers only note the time, so the order is made here. A page that was used or added after the last sort is newer
// than all that were not. The sorted list therefore stays right if it skips them, and is extended when it runs out.
func (s *Set) byLastUse() iter.Seq[*page] {
	outdated := func(p *page) bool { return p.lastUse.Load() != p.sortedUse || !p.listed() }
	return func(yield func(*page) bool) {
		for len(s.sorted) > 0 && outdated(s.sorted[0]) {
			s.sorted = s.sorted[1:]
		}
		for _, p := range s.sorted {
			if !outdated(p) && !yield(p) {
				return
			}
		}
		s.sorted = slices.DeleteFunc(s.sorted, outdated)
		var newer []*page
		for _, value := range s.byNumber.Range {
			if p := value.(*page); outdated(p) {
				p.sortedUse = p.lastUse.Load()
				newer = append(newer, p)
			}
		}
		slices.SortFunc(newer, func(a, b *page) int { return cmp.Compare(a.sortedUse, b.sortedUse) })
		s.sorted = append(s.sorted, newer...)
		for _, p := range newer {
			if !yield(p) {
				return
			}
		}
	}
}

// Batch is pages that are evicted together.
type Batch []*page

func (b Batch) candidate() room.Candidate {
	return room.Candidate{ID: b, Rank: room.Unused, LastUse: time.Unix(0, b[0].sortedUse), Size: b.Size()}
}

// Size returns the room that the pages take.
func (b Batch) Size() (size room.Space) {
	for _, p := range b {
		size = size.Plus(p.size())
	}
	return size
}

// Unlist hides the pages from readers. It returns those that were still listed, which the caller must Delete.
func (b Batch) Unlist() Batch {
	return slices.DeleteFunc(b, func(p *page) bool {
		if !p.set.byNumber.CompareAndDelete(p.number, p) {
			return true
		}
		p.set.listed.Add(-p.size().Bytes)
		return false
	})
}

// Delete removes the files of unlisted pages. A reader that has one open reads on. A file that stays remains charged.
func (b Batch) Delete() {
	for _, p := range b {
		if err := os.Remove(p.path()); err == nil || errors.Is(err, fs.ErrNotExist) {
			p.set.charge(p, -1)
		}
	}
}

func (p *page) size() room.Space {
	return room.Space{Bytes: content.WholeBlocks(p.length) + nameBytes, Inodes: 1}
}

func (p *page) path() string {
	return fmt.Sprintf("%s/%x-%x-%x-%x", p.set.config.Dir, p.number, p.length, p.written, p.checksum)
}

func (p *page) listed() bool {
	current, _ := p.set.byNumber.Load(p.number)
	return current == p
}

// drop deletes a bad page, and reports whether it was still listed.
func (p *page) drop(cause error) bool {
	unlisted := Batch{p}.Unlist()
	if len(unlisted) == 0 {
		return false
	}
	unlisted.Delete()
	go p.set.config.Dropped(fmt.Errorf("page %d: %w", p.number, cause))
	return true
}
