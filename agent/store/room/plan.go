package room

import (
	"cmp"
	"slices"
)

// maxPlacements bounds the search for a way to spread requests over several disks.
const maxPlacements = 10_000

// Request asks for room for one entry. It refers to disks by name.
type Request struct {
	// Size includes Staged, which the entry already has on the disk StagedOn. If Fixed, no other disk will do.
	Size, Staged Space
	StagedOn     string
	Fixed        bool
	// Listing marks an on-demand entry. It may exceed the limits a little, so that its pod can start on a full disk.
	Listing bool
	// LineageOn are the disks that have an earlier version with the same Lineage, whose files need no download.
	Lineage   string
	LineageOn []string
	// Avoid is a disk on which the entry has run out of room before.
	Avoid string
}

func (r Request) growthOn(d Disk) Space {
	if r.StagedOn == d.Name {
		return r.Size.Beyond(r.Staged)
	}
	return r.Size
}

// preference is higher for a disk that saves more work.
func (r Request) preference(d Disk) int {
	switch {
	case d.Name == r.Avoid:
		return -1
	case d.Name == r.StagedOn:
		return 2
	case slices.Contains(r.LineageOn, d.Name):
		return 1
	}
	return 0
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
	// Disks names the disk for each request, unless the Cost is NoRoom.
	Disks   []string
	Victims []Candidate
}

// Plan finds room for all of the requests or for none.
func (s Snapshot) Plan(requests []Request, purpose Purpose) Plan {
	// A disk with an earlier version is worth evictions, even if another disk has room to spare.
	if !slices.ContainsFunc(requests, func(r Request) bool { return len(r.LineageOn) > 0 }) {
		plan := s.planWith(nil, requests, purpose)
		if plan.Cost == Free {
			return plan
		}
	}
	var wanted Space
	for _, r := range requests {
		if r.Fixed {
			r.Size = r.Size.Beyond(r.Staged)
		}
		wanted = Space{min(wanted.Bytes+r.Size.Bytes, Unlimited), min(wanted.Inodes+r.Size.Inodes, Unlimited)}
	}
	all := s.candidates(purpose, s.budget(purpose).shortfall(wanted), requests)
	unused := slices.DeleteFunc(slices.Clone(all), func(c Candidate) bool { return c.Rank > LinkedFrom })
	plan := s.planWith(unused, requests, purpose)
	if plan.Cost == NoRoom && len(all) > len(unused) {
		return s.planWith(all, requests, purpose)
	}
	return plan
}

// planWith places the requests as if all candidates were gone, and then evicts only as many as that placement needs.
func (s Snapshot) planWith(candidates []Candidate, requests []Request, purpose Purpose) Plan {
	p := newPlacer(s, candidates, requests, purpose)
	if !p.place(p.largestFirst()) {
		return Plan{Cost: NoRoom}
	}
	// Capacity comes first, because only a disk's own entries restore it, and they restore the filesystem too.
	victims, rest := p.free.evictWhile(candidates, func(disk int) bool {
		return p.free.capacity[disk] < 0 && slices.Contains(p.chosen, disk)
	})
	more, _ := p.free.evictWhile(rest, func(disk int) bool {
		sameFilesystem := func(chosen int) bool { return s.Disks[chosen].Device == s.Disks[disk].Device }
		return !p.free.onFilesystem(disk).Covers(Space{}) && slices.ContainsFunc(p.chosen, sameFilesystem)
	})
	plan := Plan{Victims: append(victims, more...)}
	for _, disk := range p.chosen {
		plan.Disks = append(plan.Disks, s.Disks[disk].Name)
	}
	if slices.ContainsFunc(plan.Victims, func(c Candidate) bool { return c.Rank > LinkedFrom }) {
		plan.Cost = EvictsWanted
	} else if len(plan.Victims) > 0 {
		plan.Cost = EvictsUnused
	}
	return plan
}

// Surplus returns what must go because other programs have written into minFree or its margin, or a capacity was
// lowered. It ignores Unwritten, since running downloads have made their own room.
func (s Snapshot) Surplus() []Candidate {
	for _, purpose := range []Purpose{ForPod, ForMargin} {
		free := s.budget(purpose)
		for _, d := range s.Disks {
			free.filesystem[d.Device] = d.Headroom(purpose)
		}
		candidates := s.candidates(purpose, free.shortfall(Space{}), nil)
		victims, _ := free.evictWhile(candidates, func(disk int) bool { return !free.on(disk).Covers(Space{}) })
		if len(victims) > 0 {
			return victims
		}
	}
	return nil
}

// NextVictim returns the first candidate on a filesystem, if it has any.
func (s Snapshot) NextVictim(device uint64, purpose Purpose) []Candidate {
	for _, c := range s.candidates(purpose, Space{}, nil) {
		if s.Disks[c.disk].Device == device {
			return []Candidate{c}
		}
	}
	return nil
}

// placer searches for a disk for each request.
type placer struct {
	disks    []Disk
	requests []Request
	// free shrinks as requests are placed. evictable is the room of the candidates.
	free, evictable budget
	// firstCandidate is the position of each disk's first candidate in the order of eviction.
	firstCandidate []int
	// listingRoom is how much of minFree listings may still take, by device.
	listingRoom map[uint64]Space
	// chosen is the disk of each request.
	chosen []int
	tries  int
}

func newPlacer(s Snapshot, candidates []Candidate, requests []Request, purpose Purpose) *placer {
	p := &placer{
		disks: s.Disks, requests: requests, free: s.budget(purpose), evictable: s.emptyBudget(),
		firstCandidate: slices.Repeat([]int{len(candidates)}, len(s.Disks)),
		listingRoom:    map[uint64]Space{}, chosen: make([]int, len(requests)),
	}
	for position, c := range slices.Backward(candidates) {
		p.evictable.add(c.disk, c.Size)
		p.firstCandidate[c.disk] = position
	}
	for _, d := range s.Disks {
		left, seen := p.listingRoom[d.Device]
		if !seen {
			left = d.Floor(ForPod).dividedBy(listingShare)
		}
		p.listingRoom[d.Device] = left.minus(d.Listings)
	}
	return p
}

func (p *placer) largestFirst() []int {
	return sortedIndexes(len(p.requests), func(a, b int) int {
		return cmp.Compare(p.requests[b].Size.Bytes, p.requests[a].Size.Bytes)
	})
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
		device, growth := p.disks[disk].Device, r.growthOn(p.disks[disk])
		listingRoom := p.listingRoom[device]
		if r.Listing {
			p.listingRoom[device] = listingRoom.minus(growth)
		}
		p.free.add(disk, Space{}.minus(growth))
		if p.place(requests[1:]) {
			return true
		}
		p.free.add(disk, growth)
		p.listingRoom[device] = listingRoom
	}
	return false
}

func (p *placer) fits(r Request, disk int) bool {
	d := p.disks[disk]
	growth, onFilesystem := r.growthOn(d), p.free.onFilesystem(disk).Plus(p.evictable.onFilesystem(disk))
	switch {
	case r.Fixed && r.StagedOn != d.Name:
		return false
	case r.Listing:
		return onFilesystem.AtLeast(p.listingRoom[d.Device]).Covers(growth)
	}
	return onFilesystem.Covers(growth) && p.free.capacity[disk]+p.evictable.capacity[disk] >= growth.Bytes
}

// bestDisksFirst orders the disks by the request's preference. Among equals, those with room come first, by the most
// room, and then those that must evict, by whose candidate is first in the order of eviction.
func (p *placer) bestDisksFirst(r Request) []int {
	merit := func(disk int) int64 {
		if left := p.free.on(disk); left.Covers(r.growthOn(p.disks[disk])) {
			return left.Bytes
		}
		return -1 - int64(p.firstCandidate[disk])
	}
	return sortedIndexes(len(p.disks), func(a, b int) int {
		return cmp.Or(
			cmp.Compare(r.preference(p.disks[b]), r.preference(p.disks[a])),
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
