package ondemand

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	// linger is how long a fetch's outcome is remembered, and maxLingering for how many pages. That serves a page
	// for which there is no room, and spares the kernel's second try at a failed read another wait.
	linger       = 2 * time.Second
	maxLingering = 32
	// trust is how long a view waits for a page that another is fetching.
	trust = 5 * time.Second
	// maxUnstored bounds the demanded pages that wait for the disk. Those read ahead have their own allowance.
	maxUnstored = 64
)

type pageID struct {
	key    content.Key
	number int64
}

func (v *view) pageID(file *node, page int64) pageID { return pageID{v.Key, file.firstPage + page} }

// flight is one page on its way from the source, or lately come.
type flight struct {
	id      pageID
	by      *view
	started time.Time
	// data and err are set before done closes.
	done chan struct{}
	data []byte
	err  error
}

// doubtedBy fires when a view should fetch the page itself, since one tenant's stalled source must not fail another's reads.
func (f *flight) doubtedBy(v *view) <-chan time.Time {
	if f.by == v {
		return nil
	}
	return time.After(time.Until(f.started.Add(trust)))
}

func (f *flight) serves(v *view) bool {
	select {
	case <-f.done:
		return f.err == nil || f.by == v
	default:
		return f.by == v || time.Since(f.started) < trust
	}
}

// flights merges the node's misses on each page.
type flights struct {
	mu        sync.Mutex
	byPage    map[pageID]*flight
	lingering []*flight
	// ahead is how many pages are being read ahead.
	ahead int64
	// unstored is how many demanded pages wait for the disk.
	unstored atomic.Int64
}

func (t *flights) find(id pageID) *flight {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byPage[id]
}

func (t *flights) addLocked(v *view, id pageID) *flight {
	if t.byPage == nil {
		t.byPage = map[pageID]*flight{}
	}
	f := &flight{id: id, by: v, started: time.Now(), done: make(chan struct{})}
	t.byPage[id] = f
	return f
}

// land remembers a finished flight for a while.
func (t *flights) land(f *flight) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lingering = append(t.lingering, f); len(t.lingering) > maxLingering {
		t.forgetLocked(0)
	}
	done := f.done // The timer must not keep the data.
	time.AfterFunc(linger, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if at := slices.IndexFunc(t.lingering, func(f *flight) bool { return f.done == done }); at >= 0 {
			t.forgetLocked(at)
		}
	})
}

func (t *flights) forgetLocked(at int) {
	if f := t.lingering[at]; t.byPage[f.id] == f {
		delete(t.byPage, f.id)
	}
	t.lingering = slices.Delete(t.lingering, at, at+1)
}

// demand returns the flight that brings a page which a reader waits for.
func (v *view) demand(file *node, page int64) *flight {
	t, id := &v.flights, v.pageID(file, page)
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.byPage[id]
	if f == nil || !f.serves(v) {
		f = t.addLocked(v, id)
		go func() {
			v.fly(file, page, []*flight{f})
			if t.unstored.Add(1) <= maxUnstored {
				v.keep(f)
			}
			t.unstored.Add(-1)
			t.land(f)
		}()
	}
	return f
}

// fetchAhead starts on those of a file's pages that are neither cached nor on their way, a few to a request.
// It returns those, and how far it got within the node's allowance.
func (v *view) fetchAhead(file *node, from, to int64) (started []int64, reached int64) {
	t := &v.flights
	t.mu.Lock()
	defer t.mu.Unlock()
	for from < to && t.ahead+runPages <= maxAheadOnNode {
		var run []*flight
		first := from
		for ; from < to && len(run) < runPages; from++ {
			id := v.pageID(file, from)
			if t.byPage[id] != nil || v.pages.Has(id.number) {
				from++
				break
			}
			run, started = append(run, t.addLocked(v, id)), append(started, from)
		}
		if len(run) == 0 {
			continue
		}
		t.ahead += int64(len(run))
		go func() {
			v.fly(file, first, run)
			for _, f := range run {
				v.keep(f)
				t.land(f)
			}
			t.mu.Lock()
			defer t.mu.Unlock()
			t.ahead -= int64(len(run))
		}()
	}
	return started, from
}

// fly fetches neighbouring pages in one request. Readers get them before the disk does.
func (v *view) fly(file *node, first int64, run []*flight) {
	buffers := make([][]byte, len(run))
	for i := range buffers {
		buffers[i] = make([]byte, file.pageLength(first+int64(i)))
	}
	err := v.origin.fetch(*file.blob, first*pages.Size, buffers)
	for i, f := range run {
		if f.err = err; err == nil {
			f.data = buffers[i]
		}
		close(f.done)
	}
}

// keep caches what a flight has brought.
func (v *view) keep(f *flight) {
	if f.err == nil {
		v.noRoom.Store(!v.pages.Put(f.id.number, f.data))
	}
}
