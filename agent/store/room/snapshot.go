// Package room decides on which disk a new entry goes, and what is evicted to make room for it. docs/space.md has the
// rules. The package is pure: requests and a Snapshot go in and a Plan comes out, with no lock, I/O or clock.
//
// The eviction order is in order.go. The limits are in budget, which is where a further limit such as a quota belongs.
package room

import (
	"iter"
	"slices"
)

const (
	// Unlimited is more bytes or inodes than any disk has, and small enough that sums do not overflow.
	Unlimited = 1 << 55
	// SpareInodes stay free even if minFree is 0.
	SpareInodes = 16
	// Unless minFree is 0, one inode in inodeShare stays free. kubelet evicts pods below one in 20.
	inodeShare = 10
	// The margin above minFree is this fraction of it: an eighth.
	marginShare = 8
	// On-demand listings may together take this fraction of minFree.
	listingShare = 16
)

// Space is the two things that a filesystem can run out of.
type Space struct{ Bytes, Inodes int64 }

// Plus returns a + b.
func (a Space) Plus(b Space) Space { return Space{a.Bytes + b.Bytes, a.Inodes + b.Inodes} }

// AtLeast returns the greater bytes and the greater inodes.
func (a Space) AtLeast(b Space) Space { return Space{max(a.Bytes, b.Bytes), max(a.Inodes, b.Inodes)} }

// Beyond returns the part of a that b does not cover.
func (a Space) Beyond(b Space) Space { return a.minus(b).AtLeast(Space{}) }

// Covers reports whether b fits into a.
func (a Space) Covers(b Space) bool { return a.Bytes >= b.Bytes && a.Inodes >= b.Inodes }

func (a Space) minus(b Space) Space     { return Space{a.Bytes - b.Bytes, a.Inodes - b.Inodes} }
func (a Space) dividedBy(n int64) Space { return Space{a.Bytes / n, a.Inodes / n} }

// Snapshot is the state of a node's disks at one moment.
type Snapshot struct {
	Disks []Disk
	// Offline has a sentence about each disk that cannot be used now.
	Offline []string
}

// Disk is one usable cache disk.
type Disk struct {
	Name string
	// Capacity is the most bytes that the cache may have on the disk. Used includes reservations.
	Capacity, Used int64
	// Device is the same for disks that share a filesystem. Size, Free and MinFree are that filesystem's.
	Device     uint64
	Size, Free Space
	MinFree    int64
	// Unwritten is reserved, but still counted in Free.
	Unwritten Space
	// Listings is what on-demand entries take, without their pages.
	Listings Space
	// Queues each yield candidates in the order of Compare. They are read only as far as needed, so that a plan
	// takes no longer in a large cache.
	Queues []iter.Seq[Candidate]
}

// Floor returns what must stay free on the disk's filesystem.
func (d Disk) Floor(purpose Purpose) Space {
	if d.MinFree == 0 {
		return Space{Inodes: SpareInodes}
	}
	floor := Space{d.MinFree, max((d.Size.Inodes+inodeShare-1)/inodeShare, SpareInodes)}
	if purpose < ForRetry { // What these wrote into the margin would be evicted again at once.
		return floor.Plus(floor.dividedBy(marginShare))
	}
	return floor
}

// Headroom returns what the filesystem has free above the floor now. It is negative below the floor.
func (d Disk) Headroom(purpose Purpose) Space { return d.Free.minus(d.Floor(purpose)) }

// budget is what may still be reserved under each limit. A negative figure is an overdraft.
type budget struct {
	disks []Disk
	// capacity is by the disk's index, and filesystem by its Device.
	capacity   []int64
	filesystem map[uint64]Space
}

func (s Snapshot) emptyBudget() budget {
	return budget{s.Disks, make([]int64, len(s.Disks)), map[uint64]Space{}}
}

func (s Snapshot) budget(purpose Purpose) budget {
	b := s.emptyBudget()
	for i, d := range s.Disks {
		b.capacity[i], b.filesystem[d.Device] = d.Capacity-d.Used, d.Headroom(purpose)
	}
	for _, d := range s.Disks {
		b.filesystem[d.Device] = b.filesystem[d.Device].minus(d.Unwritten)
	}
	return b
}

// Available returns what a disk can give without evicting anything.
func (s Snapshot) Available(disk string, purpose Purpose) Space {
	return s.budget(purpose).on(s.index(disk))
}

func (s Snapshot) index(disk string) int {
	return slices.IndexFunc(s.Disks, func(d Disk) bool { return d.Name == disk })
}

func (b budget) onFilesystem(disk int) Space { return b.filesystem[b.disks[disk].Device] }

// on returns what is left on a disk under all limits.
func (b budget) on(disk int) Space {
	left := b.onFilesystem(disk)
	return Space{min(left.Bytes, b.capacity[disk]), left.Inodes}
}

func (b budget) add(disk int, size Space) {
	b.capacity[disk] += size.Bytes
	b.filesystem[b.disks[disk].Device] = b.onFilesystem(disk).Plus(size)
}

// shortfall returns enough room for any one disk to cover its overdraft and take all that is wanted.
func (b budget) shortfall(wanted Space) (most Space) {
	for disk := range b.disks {
		most = most.AtLeast(wanted.minus(b.on(disk)))
	}
	return most
}

// evictWhile takes candidates in order for as long as their disk is short, and adds their room to the budget.
func (b budget) evictWhile(candidates []Candidate, short func(disk int) bool) (victims, rest []Candidate) {
	for _, c := range candidates {
		if short(c.disk) {
			victims = append(victims, c)
			b.add(c.disk, c.Size)
		} else {
			rest = append(rest, c)
		}
	}
	return victims, rest
}

// candidates merges the front of every queue, as far as each is needed to free enough, in the order of eviction.
// Earlier versions of what is requested go later, because the download will link to their files.
func (s Snapshot) candidates(purpose Purpose, enough Space, requests []Request) (merged []Candidate) {
	for disk, d := range s.Disks {
		for _, queue := range d.Queues {
			var found Space
			for c := range queue {
				related := func(r Request) bool { return r.Lineage != "" && r.Lineage == c.Lineage }
				postponed := c.Rank == Unused && slices.ContainsFunc(requests, related)
				if postponed {
					c.Rank = LinkedFrom
				}
				if !c.evictableFor(purpose) {
					continue
				}
				c.disk = disk
				merged = append(merged, c)
				if !postponed {
					found = found.Plus(c.Size)
				}
				if found.Covers(enough) {
					break
				}
			}
		}
	}
	slices.SortStableFunc(merged, Compare)
	return merged
}
