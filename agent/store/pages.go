package store

import (
	"cmp"
	"slices"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// PageSize is the most that one page holds.
	PageSize = 1 << 20
	// pageBlock is what a page's length is rounded up to when it is charged, and pageEntry the room of its name in the directory.
	pageBlock, pageEntry = 4 << 10, 128
	// batches is into how many parts the pages are cut that stand in line with entries.
	batches = 16
	// roomPatience is how long a page waits for deletions under way.
	roomPatience = 250 * time.Millisecond
)

// pageSet is the cached pages of one on-demand entry. They are charged to its disk, but are not in its bytes.
type pageSet struct {
	byNumber       map[int64]*page
	bytes, fetched int64
	// changed is set until the owner has heard of the new figures.
	changed bool
}

type pageState uint8

const (
	// writing is a page that has its room, and no whole file yet.
	writing pageState = iota
	// flushing and unproven pages are compared with their checksum at each read: the disk may not have them.
	flushing
	unproven
	// proven is a page that matched its checksum, and that the disk has taken.
	proven
)

// page is one file in an entry's pages directory. All but the name's fields belong to the store's mutex.
type page struct {
	pageName
	entry        *entry
	older, newer *page
	lastUse      int64
	state        pageState
}

func (p *page) bytes() int64 { return (int64(p.size)+pageBlock-1)/pageBlock*pageBlock + pageEntry }

func (p *page) space() space { return space{p.bytes(), 1} }

func (p *page) path() string {
	return p.entry.disk.path(entriesDir, p.entry.name, pagesDir, p.String())
}

func (p *page) listed() bool { return p.entry.pages.byNumber[p.number] == p }

// pageLine is a disk's pages, by last use.
type pageLine struct{ oldest, newest *page }

func (l *pageLine) push(p *page) {
	if p.older, p.newer = l.newest, nil; l.newest != nil {
		l.newest.newer = p
	} else {
		l.oldest = p
	}
	l.newest = p
}

func (l *pageLine) remove(p *page) {
	if p.older != nil {
		p.older.newer = p.newer
	} else {
		l.oldest = p.newer
	}
	if p.newer != nil {
		p.newer.older = p.older
	} else {
		l.newest = p.older
	}
	p.older, p.newer = nil, nil
}

func (p *page) list() {
	e := p.entry
	if e.pages.byNumber == nil {
		e.pages.byNumber = map[int64]*page{}
	}
	e.pages.byNumber[p.number], e.pages.changed = p, true
	e.pages.bytes += p.bytes()
	e.disk.charged += p.bytes()
	e.disk.pages.push(p)
}

// unlist leaves the disk charged, for as long as the file is there. deletePages must follow.
func (p *page) unlist() {
	e := p.entry
	delete(e.pages.byNumber, p.number)
	e.pages.bytes, e.pages.changed = e.pages.bytes-p.bytes(), true
	e.disk.pages.remove(p)
	e.disk.pageDeletions++
}

// absorbPages makes the pages part of an entry that is leaving service, to be deleted with it.
func (e *entry) absorbPages() {
	for _, p := range e.pages.byNumber {
		e.disk.pages.remove(p)
	}
	e.bytes += e.pages.bytes
	e.inodes += int64(len(e.pages.byNumber))
	e.pages = pageSet{}
}

// adoptPagesLocked lists the pages that a scan found, in the order in which they were written.
func (s *Store) adoptPagesLocked(c *scan) {
	var pages []*page
	for _, found := range c.entries {
		if e := c.disk.entries[found.name]; e != nil && e.slot != nil {
			for _, name := range found.pages {
				pages = append(pages, &page{pageName: name, entry: e, lastUse: name.written, state: unproven})
			}
		}
	}
	slices.SortFunc(pages, func(a, b *page) int { return cmp.Compare(a.written, b.written) })
	for _, p := range pages {
		p.list()
	}
}

func (s *Store) pagedLocked(key content.Key) *entry {
	if sl := s.slots[key]; sl != nil && sl.ready != nil && sl.ready.footprint.Entry.OnDemand {
		return sl.ready
	}
	return nil
}

func (s *Store) pageLocked(key content.Key, number int64) *page {
	if e := s.pagedLocked(key); e != nil {
		if p := e.pages.byNumber[number]; p != nil && p.state != writing {
			return p
		}
	}
	return nil
}

// HasPage reports whether a page is cached. That is no use of it.
func (s *Store) HasPage(key content.Key, number int64) bool {
	s.mu.Lock()
	defer s.unlock()
	return s.pageLocked(key, number) != nil
}

// pagePlaces puts a disk's oldest pages in line with its entries, as entries that stand for a batch each.
func (d *disk) pagePlaces(enough space) (places []place) {
	var batch *entry
	var found space
	for p := d.pages.oldest; p != nil && !found.covers(enough); p = p.newer {
		if batch == nil || batch.size().covers(enough.part(batches)) {
			batch = &entry{disk: d}
			places = append(places, place{idle, time.Unix(0, p.lastUse), batch})
		}
		batch.batch = append(batch.batch, p)
		batch.bytes += p.bytes()
		batch.inodes++
		found = found.plus(p.space())
	}
	return places
}

// takePagesLocked evicts those of a batch that have not gone with their entry. The caller must delete them.
func (s *Store) takePagesLocked(batch []*page) []*page {
	batch = slices.DeleteFunc(batch, func(p *page) bool { return !p.listed() })
	for _, p := range batch {
		p.unlist()
		s.evictedBytes += p.bytes()
	}
	return batch
}

// evictPagesLocked is evictLocked for a batch.
func (s *Store) evictPagesLocked(batch *entry) {
	pages := s.takePagesLocked(batch.batch)
	s.deleting++
	s.startLocked(batch.disk, func() {
		s.deletePages(pages...)
		s.mu.Lock()
		defer s.unlock()
		s.deleting--
		s.settled.fire()
	})
}

// deletePages ends pages that were unlisted. A reader that has one open reads on.
func (s *Store) deletePages(pages ...*page) {
	stays := make([]bool, len(pages))
	for i, p := range pages {
		stays[i] = removeFile(p.path()) != nil
	}
	s.mu.Lock()
	defer s.unlock()
	for i, p := range pages {
		e := p.entry
		e.disk.pageDeletions--
		s.freed = s.freed.plus(p.space())
		// An entry that has gone since took its own charge along, which did not include this.
		if e.disk.epoch == e.epoch {
			e.disk.charged -= p.bytes()
		}
		if stays[i] { // It goes with its entry, or is found again at the next start.
			e.charge(e.size().plus(p.space()))
		}
	}
	s.settled.fire()
}

// admitPage makes room for a page on its entry's disk, out of older pages and unused entries, and lists it as being written.
func (s *Store) admitPage(key content.Key, name pageName) *page {
	s.lastPage.Store(time.Now().UnixNano())
	s.mu.Lock()
	e := s.pagedLocked(key)
	s.unlock()
	if e == nil {
		return nil
	}
	p, d := &page{pageName: name, entry: e}, e.disk
	timeout := time.After(roomPatience)
	// One at a time, so that the room that one has made is not taken by another.
	d.admitting.Lock()
	defer d.admitting.Unlock()
	s.mu.Lock()
	defer s.unlock()
	for roomMade := false; ; {
		if s.pagedLocked(key) != e || e.pages.byNumber[p.number] != nil {
			return nil
		}
		free := s.roomLocked(optional)
		free.add(d, p.space().negated())
		// A filesystem may show freed blocks late, and more evictions would not hurry it.
		if !free.of(d).overdrawn() || roomMade && free.onDisk[d] >= 0 {
			break
		}
		if s.deleting+s.measuring > 0 {
			if !s.awaitSettledLocked(timeout) {
				return nil
			}
			continue
		}
		// To evict what a fill uses would cancel it.
		unused := slices.DeleteFunc(s.evictableLocked(idle, free.of(d).negated(), nil), func(e *entry) bool { return len(e.users) > 0 })
		victims, _ := takeVictims(unused, free, func(other *disk) bool {
			return other == d && free.onDisk[d] < 0 || other.device == d.device && free.onDevice[d.device].overdrawn()
		})
		if free.of(d).overdrawn() {
			return nil
		}
		roomMade = s.evictForPageLocked(victims)
	}
	p.lastUse = s.config.Now().UnixNano()
	p.list()
	d.pageWrites += p.bytes()
	return p
}

func (s *Store) awaitSettledLocked(timeout <-chan time.Time) bool {
	settled := s.settled.next()
	s.unlock()
	defer s.mu.Lock()
	select {
	case <-settled:
		return true
	case <-timeout:
		return false
	}
}

// evictForPageLocked reports whether the victims' room is free already. It deletes pages itself, letting go of the
// mutex: a reservation waits for background deletions to end, and a busy reader would never let them.
func (s *Store) evictForPageLocked(victims []*entry) (freed bool) {
	var pages []*page
	freed = true
	for _, e := range victims {
		if e.batch != nil {
			pages = append(pages, s.takePagesLocked(e.batch)...)
		} else {
			s.evictLocked(e)
			freed = false
		}
	}
	s.unlock()
	defer s.mu.Lock()
	s.deletePages(pages...)
	return freed
}
