package download

import (
	"context"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
)

// PagePeers is a peer.PageClient.
type PagePeers interface {
	Find(first int64, count int) []func(into []byte) error
}

// fetchShared gets each page of a run from a peer that has it or is getting it, and the others from the origin.
// buffers has one for each page.
func (r *PageReader) fetchShared(file File, run []*Page, buffers [][]byte) {
	getters := r.Peers.Find(run[0].id.number, len(run))
	var fetches sync.WaitGroup
	for i, page := range run {
		page.fromOrigin = getters[i] == nil
		close(page.decided)
	}
	for from, to := 0, 1; from < len(run); from, to = to, to+1 {
		for getters[from] == nil && to < len(run) && getters[to] == nil {
			to++
		}
		fetches.Go(func() {
			if get := getters[from]; get == nil || get(buffers[from]) != nil {
				r.fetchFromOrigin(file, run[from:to], buffers[from:to])
				return
			}
			run[from].data = buffers[from]
			close(run[from].done)
		})
	}
	fetches.Wait()
}

func (p *Pages) find(key content.Key, number int64) *Page {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.byID[pageID{key, number}]
}

// HasPage implements peer.PageSource. Of two nodes, the one with the lower public key is first. The other offers a page
// that is on its way only if that comes from the origin, so that nodes never wait for each other in a circle.
func (p *Pages) HasPage(ctx context.Context, key content.Key, number int64, first bool) bool {
	page := p.find(key, number)
	if page == nil {
		return p.Cache(key).Has(number)
	}
	if !first {
		select {
		case <-page.decided:
		case <-ctx.Done():
			return false
		}
	}
	select {
	case <-page.done:
		return page.err == nil
	default:
		return first || page.fromOrigin
	}
}

// Page implements peer.PageSource.
func (p *Pages) Page(ctx context.Context, key content.Key, number int64) (read func() []byte) {
	if page := p.find(key, number); page != nil {
		select {
		case <-page.done:
			if page.err == nil {
				return func() []byte { return page.data }
			}
		case <-ctx.Done():
		}
	}
	return func() []byte { return p.Cache(key).Read(number) }
}
