package pages

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
)

// A Batch has this fraction of the pages that are evicted before it, and at least one.
const batchShare = 16

// Group is the pages on one disk that count for one tenant. Calls of the methods in this file must not overlap.
type Group struct {
	tenant string
	sets   map[*Set]bool
	bytes  atomic.Int64
	// sorted belongs to byLastUse.
	sorted []*page
}

// Groups yields each tenant that has a set, with its pages.
func (pool *Pool) Groups() iter.Seq2[string, *Group] { return maps.All(pool.groups) }

// BytesOf returns what a tenant's listed pages take.
func (pool *Pool) BytesOf(tenant string) int64 {
	if g := pool.groups[tenant]; g != nil {
		return g.Bytes()
	}
	return 0
}

// Tenant returns whom the set's pages count for.
func (s *Set) Tenant() string {
	if s.group == nil {
		return ""
	}
	return s.group.tenant
}

// Assign makes the set's pages count for a tenant. Only then can they be evicted.
func (s *Set) Assign(tenant string) {
	g := s.pool.groups[tenant]
	if g != nil && g == s.group {
		return
	}
	s.Unassign()
	if g == nil {
		g = &Group{tenant: tenant, sets: map[*Set]bool{}}
		if s.pool.groups == nil {
			s.pool.groups = map[string]*Group{}
		}
		s.pool.groups[tenant] = g
	}
	g.sets[s] = true
	for _, p := range s.byNumber.Range {
		p.(*page).sortedUse = -1
	}
	s.setGroup(g)
}

// Unassign undoes Assign.
func (s *Set) Unassign() {
	g := s.group
	if g == nil {
		return
	}
	s.setGroup(nil)
	g.sorted = slices.DeleteFunc(g.sorted, func(p *page) bool { return p.set == s })
	if delete(g.sets, s); len(g.sets) == 0 {
		delete(s.pool.groups, g.tenant)
	}
}

func (s *Set) setGroup(g *Group) {
	s.counting.Lock()
	defer s.counting.Unlock()
	if s.group != nil {
		s.group.bytes.Add(-s.bytes.Load())
	}
	if s.group = g; g != nil {
		g.bytes.Add(s.bytes.Load())
	}
}

// Bytes returns what the group's listed pages take.
func (g *Group) Bytes() int64 { return g.bytes.Load() }

// Candidates yields the pages for eviction, the least recently used first, with a Batch as each ID. Batches grow with
// the number of pages before them, so a large plan has few candidates and evicts little too much.
func (g *Group) Candidates(yield func(room.Candidate) bool) {
	var batch Batch
	var before int
	for p := range g.byLastUse {
		batch = append(batch, p)
		if len(batch) > before/batchShare {
			if !yield(g.candidate(batch)) {
				return
			}
			before, batch = before+len(batch), nil
		}
	}
	if len(batch) > 0 {
		yield(g.candidate(batch))
	}
}

func (g *Group) candidate(b Batch) room.Candidate {
	c := room.Candidate{ID: b, Rank: room.Unused, LastUse: time.Unix(0, b[0].sortedUse), Tenant: g.tenant}
	for _, p := range b {
		c.Size = c.Size.Plus(p.size())
	}
	return c
}

// byLastUse yields the pages, the least recently used first.
//
// Readers only note the time, so the order is made here. A page that was used or added after the last sort is newer
// than all that were not. The sorted list therefore stays right if it skips them, and is extended when it runs out.
func (g *Group) byLastUse(yield func(*page) bool) {
	outdated := func(p *page) bool { return p.lastUse.Load() != p.sortedUse || !p.listed() }
	for len(g.sorted) > 0 && outdated(g.sorted[0]) {
		g.sorted = g.sorted[1:]
	}
	for _, p := range g.sorted {
		if !outdated(p) && !yield(p) {
			return
		}
	}
	g.sorted = slices.DeleteFunc(g.sorted, outdated)
	var newer []*page
	for set := range g.sets {
		for _, value := range set.byNumber.Range {
			if p := value.(*page); outdated(p) {
				p.sortedUse = p.lastUse.Load()
				newer = append(newer, p)
			}
		}
	}
	slices.SortFunc(newer, func(a, b *page) int { return cmp.Compare(a.sortedUse, b.sortedUse) })
	g.sorted = append(g.sorted, newer...)
	slices.Values(newer)(yield)
}
