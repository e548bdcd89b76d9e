package room

import (
	"cmp"
	"slices"
)

// maxPlacements bounds the search for a way to spread requests over several disks.
const maxPlacements = 10_000

// Request asks for room for one entry. It refers to disks by their index in the Snapshot.
type Request struct {
	// Size includes Staged, which the entry already has on Disk.
	Size, Staged Space
	Disk         int
	// Affinity says what the entry has to do with Disk.
	Affinity Affinity
	// Listing marks an on-demand entry. It may exceed the limits a little, so that its pod can start on a full disk.
	Listing bool
	// Tenant is the namespace that asks. It is the same for all requests of a plan.
	Tenant string
}

// Affinity is how much a request wants one disk.
type Affinity int

// The affinities. With the zero value, any disk will do.
const (
	// Avoids takes the disk last, since the entry has run out of room there.
	Avoids Affinity = -1
	// Prefers takes the disk even if that needs unused entries to be evicted, and another disk has room.
	Prefers Affinity = 1
	// Requires takes no other disk.
	Requires Affinity = 2
)

func (r Request) affinityFor(disk int) Affinity {
	if disk != r.Disk {
		return 0
	}
	return r.Affinity
}

func (r Request) growthOn(disk int) Space {
	if disk != r.Disk {
		return r.Size
	}
	return r.Size.Beyond(r.Staged)
}

// Cost is what it takes to fit requests. A lower one is better.
type Cost int

// The costs.
const (
	Free Cost = iota
	EvictsUnused
	// EvictsWanted evicts something that a prefetch or a deleted pod has asked for.
	EvictsWanted
	NoRoom
)

// Plan is a decision about requests.
type Plan struct {
	Cost Cost
	// Disks has the disk for each request, unless the Cost is NoRoom.
	Disks   []int
	Victims []Candidate
}

// Plan finds room for all of the requests or for none.
func (s Snapshot) Plan(requests []Request, purpose Purpose, tenants Tenants) Plan {
	var total Space
	for _, r := range requests {
		if r.Affinity == Requires {
			r.Size = r.growthOn(r.Disk)
		}
		total = Space{min(total.Bytes+r.Size.Bytes, Unlimited), min(total.Inodes+r.Size.Inodes, Unlimited)}
	}
	all := s.order(s.budget(purpose, nil).candidates(purpose, total), requests, purpose, tenants)
	first := slices.DeleteFunc(slices.Clone(all), func(c Candidate) bool { return c.Rank > LinkedFrom && !c.beyondShare })
	plan := s.planWith(first, requests, purpose)
	if plan.Cost == NoRoom && len(all) > len(first) {
		return s.planWith(all, requests, purpose)
	}
	return plan
}

// planWith places the requests as if all candidates were gone, and then evicts only as many as that placement needs.
func (s Snapshot) planWith(candidates []Candidate, requests []Request, purpose Purpose) Plan {
	p := &placer{
		disks: s, requests: requests, free: s.budget(purpose, nil), obtainable: s.budget(purpose, candidates),
		firstCandidate: make([]int, len(s)), chosen: make([]int, len(requests)),
	}
	for position, c := range slices.Backward(candidates) {
		p.firstCandidate[c.disk] = position
	}
	larger := func(a, b int) int { return cmp.Compare(requests[b].Size.Bytes, requests[a].Size.Bytes) }
	if !p.place(sortedIndexes(len(requests), larger)) {
		return Plan{Cost: NoRoom}
	}
	// Capacity comes first, because only a disk's own entries restore it, and they restore the filesystem too.
	victims, rest := p.free.evictWhile(candidates, func(disk int) bool {
		return p.free.capacity[disk] < 0 && slices.Contains(p.chosen, disk)
	})
	more, _ := p.free.evictWhile(rest, func(disk int) bool {
		sameFilesystem := func(chosen int) bool { return s[chosen].Device == s[disk].Device }
		return !p.free.filesystem[disk].Covers(Space{}) && slices.ContainsFunc(p.chosen, sameFilesystem)
	})
	plan := Plan{Cost: Free, Disks: p.chosen, Victims: append(victims, more...)}
	for _, c := range plan.Victims {
		if plan.Cost = max(plan.Cost, EvictsUnused); c.Rank > LinkedFrom {
			plan.Cost = EvictsWanted
		}
	}
	return plan
}

// placer searches for a disk for each request.
type placer struct {
	disks    Snapshot
	requests []Request
	// Both budgets shrink as requests are placed. obtainable includes the room of the candidates.
	free, obtainable budget
	// firstCandidate has the position of each disk's first candidate in the order of eviction.
	firstCandidate []int
	chosen         []int
	tries          int
}

// place puts each of the given requests on its best disk, and backtracks if a later one then fits nowhere.
func (p *placer) place(requests []int) bool {
	if len(requests) == 0 {
		return true
	}
	r := p.requests[requests[0]]
	for _, disk := range p.bestDisksFirst(r) {
		if p.tries == maxPlacements || !p.fits(r, disk) {
			continue
		}
		p.tries++
		p.chosen[requests[0]] = disk
		p.add(disk, Space{}.minus(r.growthOn(disk)))
		if p.place(requests[1:]) {
			return true
		}
		p.add(disk, r.growthOn(disk))
	}
	return false
}

func (p *placer) add(disk int, size Space) {
	p.free.add(disk, size)
	p.obtainable.add(disk, size)
}

func (p *placer) fits(r Request, disk int) bool {
	if r.Affinity == Requires && r.Disk != disk {
		return false
	}
	if !r.Listing {
		return p.obtainable.on(disk).Covers(r.growthOn(disk))
	}
	allowance := p.disks[disk].Floor(ForPod).dividedBy(listingShare)
	for _, d := range p.disks {
		if d.Device == p.disks[disk].Device {
			allowance = allowance.minus(d.Listings)
		}
	}
	return p.obtainable.filesystem[disk].AtLeast(allowance).Covers(r.growthOn(disk))
}

// bestDisksFirst orders the disks by the request's affinity. Among equals, those with room come first, by the most
// room, and then those that must evict, by whose candidate is first in the order of eviction.
func (p *placer) bestDisksFirst(r Request) []int {
	merit := func(disk int) int64 {
		if left := p.free.on(disk); left.Covers(r.growthOn(disk)) {
			return left.Bytes
		}
		return -1 - int64(p.firstCandidate[disk])
	}
	return sortedIndexes(len(p.disks), func(a, b int) int {
		return cmp.Or(
			cmp.Compare(r.affinityFor(b), r.affinityFor(a)),
			cmp.Compare(merit(b), merit(a)),
			cmp.Compare(p.free.capacity[b], p.free.capacity[a]),
		)
	})
}

func sortedIndexes(count int, compare func(a, b int) int) []int {
	indexes := make([]int, count)
	for i := range indexes {
		indexes[i] = i
	}
	slices.SortStableFunc(indexes, compare)
	return indexes
}
