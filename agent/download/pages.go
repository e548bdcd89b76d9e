package download

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// RunPages is the most pages of read-ahead in one request.
	RunPages = 4
	// A request's outcome is remembered for linger, and for at most maxLingering pages. That serves a page for which
	// the disk has no room, and spares the kernel's second try at a failed read another wait.
	linger       = 2 * time.Second
	maxLingering = 32
	// sharedWait is how long a reader waits for a page that is being fetched with another mount's credentials.
	sharedWait = 5 * time.Second
	// maxUnstored bounds the demanded pages that wait for the disk. Pages of read-ahead count in the node's budget.
	maxUnstored = 64
)

// PageCache is where the pages of one entry are stored.
type PageCache interface {
	Has(number int64) bool
	Put(number int64, data []byte) bool
	Read(number int64) []byte
}

// Pages merges all requests on a node for the same page of an on-demand entry. It also serves pages to peers.
type Pages struct {
	// Cache returns an entry's stored pages. Only peers need it.
	Cache func(content.Key) PageCache

	mu        sync.Mutex
	byID      map[pageID]*Page
	lingering []*Page
	unstored  atomic.Int64
}

type pageID struct {
	key    content.Key
	number int64
}

// Page is one that is on its way, or has just come.
type Page struct {
	id      pageID
	by      *PageReader
	started time.Time
	// fromOrigin is set before decided closes.
	decided    chan struct{}
	fromOrigin bool
	// data and err are set before done closes.
	done chan struct{}
	data []byte
	err  error
}

// File is one of an on-demand entry's files. Pages are numbered through all of the entry's files.
type File struct {
	Blob      content.Blob
	FirstPage int64
}

// PageReader gets the pages of one entry with the credentials of one mount. It is safe for concurrent use.
type PageReader struct {
	// Lifetime ends all requests.
	Lifetime context.Context
	Pages    *Pages
	Key      content.Key
	Cache    PageCache
	Origin   *origin.Origin
	// Peers is nil if they are turned off.
	Peers PagePeers
	// ReadAhead is the mount's share of the node's.
	ReadAhead *budget.Share
	// Patience is how long a page is tried before its readers get an error.
	Patience time.Duration

	// cacheFull is whether the last page could not be stored. Reading ahead would then be wasted.
	cacheFull atomic.Bool
}

// InMemory returns a page that is on its way or has just come, or nil. Here, index counts from the file's first page.
func (r *PageReader) InMemory(file File, index int64) *Page {
	return r.Pages.find(r.Key, file.FirstPage+index)
}

// Demand returns a page that a reader needs, and requests it unless that has been done.
func (r *PageReader) Demand(file File, index int64) *Page {
	r.Pages.mu.Lock()
	defer r.Pages.mu.Unlock()
	if page := r.Pages.byID[pageID{r.Key, file.FirstPage + index}]; page != nil && page.serves(r) {
		return page
	}
	page := r.add(file, index)
	go func() {
		r.fetch(file, index, []*Page{page})
		if r.Pages.unstored.Add(1) <= maxUnstored {
			r.store(page)
		}
		r.Pages.unstored.Add(-1)
		r.Pages.forgetLater(page)
	}()
	return page
}

// serves is false for another mount's page that has failed or is late: one tenant's source must not fail another's reads.
func (p *Page) serves(r *PageReader) bool {
	select {
	case <-p.done:
		return p.by == r || p.err == nil
	default:
		return p.by == r || time.Since(p.started) < sharedWait
	}
}

// Await returns a page's bytes. It fails only once a request with this reader's own credentials has.
func (r *PageReader) Await(file File, page *Page) ([]byte, error) {
	for ; ; page = r.Demand(file, page.id.number-file.FirstPage) {
		var late <-chan time.Time
		if page.by != r {
			late = time.After(sharedWait - time.Since(page.started))
		}
		select {
		case <-page.done:
			if page.serves(r) {
				return page.data, page.err
			}
		case <-late:
		}
	}
}

// Prefetch requests those of a file's pages that are neither cached nor on their way, several at a time.
// It returns their indexes, and how far it got within the node's budget.
func (r *PageReader) Prefetch(file File, from, to int64) (started []int64, reached int64) {
	r.Pages.mu.Lock()
	defer r.Pages.mu.Unlock()
	missing := func(index int64) bool {
		return r.Pages.byID[pageID{r.Key, file.FirstPage + index}] == nil && !r.Cache.Has(file.FirstPage+index)
	}
	for from < to && !r.cacheFull.Load() {
		if !missing(from) {
			from++
			continue
		}
		if !r.ReadAhead.TryTake(RunPages) {
			break
		}
		var run []*Page
		first := from
		for ; from < to && len(run) < RunPages && missing(from); from++ {
			run, started = append(run, r.add(file, from)), append(started, from)
		}
		go func() {
			defer r.ReadAhead.Release(RunPages)
			r.fetch(file, first, run)
			for _, page := range run {
				r.store(page)
				r.Pages.forgetLater(page)
			}
		}()
	}
	return started, from
}

// add needs Pages.mu.
func (r *PageReader) add(file File, index int64) *Page {
	if r.Pages.byID == nil {
		r.Pages.byID = map[pageID]*Page{}
	}
	page := &Page{id: pageID{r.Key, file.FirstPage + index}, by: r, started: time.Now()}
	page.decided, page.done = make(chan struct{}), make(chan struct{})
	r.Pages.byID[page.id] = page
	return page
}

// fetch gets neighbouring pages. Readers have them before the disk does.
func (r *PageReader) fetch(file File, first int64, run []*Page) {
	length := min(int64(len(run))*pages.Size, file.Blob.Size-first*pages.Size)
	buffers := slices.Collect(slices.Chunk(make([]byte, length), pages.Size))
	if r.Peers != nil {
		r.fetchShared(file, run, buffers)
		return
	}
	r.fetchFromOrigin(file, run, buffers)
}

// fetchFromOrigin makes one request.
func (r *PageReader) fetchFromOrigin(file File, run []*Page, buffers [][]byte) {
	request := origin.Request{Blob: file.Blob, Deadline: time.Now().Add(r.Patience)}
	request.Offset = (run[0].id.number - file.FirstPage) * pages.Size
	request.Length = min(int64(len(run))*pages.Size, file.Blob.Size-request.Offset)
	err := r.Origin.Read(r.Lifetime, request, &spread{buffers: buffers})
	if errors.Is(err, source.ErrNoRanges) {
		err = fault.New(fault.SourceUnavailable, "%w: use fetchPolicy Eager", err)
	}
	for i, page := range run {
		page.data, page.err = buffers[i], err
		close(page.done)
	}
}

// spread fills buffers of one page each, in order.
type spread struct {
	buffers [][]byte
	written int
}

func (s *spread) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		n := copy(s.buffers[s.written/pages.Size][s.written%pages.Size:], rest)
		s.written, rest = s.written+n, rest[n:]
	}
	return len(data), nil
}

func (r *PageReader) store(page *Page) {
	if page.err == nil {
		r.cacheFull.Store(!r.Cache.Put(page.id.number, page.data))
	}
}

// forgetLater removes a finished page from memory once it has lingered, or once too many others have come.
func (p *Pages) forgetLater(page *Page) {
	forget := func(at int) {
		if old := p.lingering[at]; p.byID[old.id] == old {
			delete(p.byID, old.id)
		}
		p.lingering = slices.Delete(p.lingering, at, at+1)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lingering = append(p.lingering, page)
	if len(p.lingering) > maxLingering {
		forget(0)
	}
	done := page.done // The timer must not keep the data in memory.
	time.AfterFunc(linger, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if at := slices.IndexFunc(p.lingering, func(other *Page) bool { return other.done == done }); at >= 0 {
			forget(at)
		}
	})
}
