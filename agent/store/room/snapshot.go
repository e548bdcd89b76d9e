// Package room decides on which disk a new entry goes, and what is evicted to make room for it. docs/space.md has the
// rules. The package is pure: requests and a Snapshot go in and a Plan comes out, with no lock, I/O or clock.
//
// The eviction order is in order.go, and between tenants in fair.go. The disks' limits are in this file's type budget,
// and the tenants' in quota.go.
package room

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// Unlimited is more bytes or inodes than any disk has, and small enough that sums do not overflow.
	Unlimited = amount.Unlimited
	// spareInodes stay free even if minFree is 0.
	spareInodes = 16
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
type Snapshot []Disk

// Disk is one cache disk.
type Disk struct {
	Name string
	// Offline is why the disk cannot be used now. Its figures are then zero, so nothing fits on it.
	Offline error
	// Capacity is the most bytes that the cache may have on the disk. Used includes reservations.
	Capacity, Used int64
	// Device is the same for disks that share a filesystem. Size, Free and MinFree are that filesystem's.
	Device     uint64
	Size, Free Space
	MinFree    int64
	// Unwritten is reserved, but still counted in Free. Listings is what on-demand entries take, without their pages.
	Unwritten, Listings Space
	// Queues each yield one tenant's candidates in the order of Compare. They are read only as far as needed, so that a plan
	// takes no longer in a large cache.
	Queues []iter.Seq[Candidate]
}

// Floor returns what must stay free on the disk's filesystem.
func (d Disk) Floor(purpose Purpose) Space {
	if d.MinFree == 0 {
		return Space{Inodes: spareInodes}
	}
	floor := Space{d.MinFree, max((d.Size.Inodes+inodeShare-1)/inodeShare, spareInodes)}
	if purpose < ForRetry { // What these wrote into the margin would be evicted again at once.
		return floor.Plus(floor.dividedBy(marginShare))
	}
	return floor
}

// Headroom returns what the filesystem has free above the floor now. It is negative below the floor.
func (d Disk) Headroom(purpose Purpose) Space { return d.Free.minus(d.Floor(purpose)) }

// Unreserved returns the headroom of a disk's filesystem once all that is reserved on it has been written.
func (s Snapshot) Unreserved(disk int, purpose Purpose) Space {
	left := s[disk].Headroom(purpose)
	for _, d := range s {
		if d.Device == s[disk].Device {
			left = left.minus(d.Unwritten)
		}
	}
	return left
}

// budget is what may still be reserved under each limit, by the disk's index. A negative figure is an overdraft.
type budget struct {
	disks      Snapshot
	capacity   []int64
	filesystem []Space
}

// budget returns the room that there would be after some evictions.
func (s Snapshot) budget(purpose Purpose, evicted []Candidate) budget {
	b := budget{s, make([]int64, len(s)), make([]Space, len(s))}
	for i, d := range s {
		b.capacity[i], b.filesystem[i] = d.Capacity-d.Used, s.Unreserved(i, purpose)
	}
	for _, c := range evicted {
		b.add(c.disk, c.Size)
	}
	return b
}

// on returns what is left on a disk under all limits.
func (b budget) on(disk int) Space {
	return Space{min(b.filesystem[disk].Bytes, b.capacity[disk]), b.filesystem[disk].Inodes}
}

func (b budget) add(disk int, size Space) {
	b.capacity[disk] += size.Bytes
	for i, d := range b.disks {
		if d.Device == b.disks[disk].Device {
			b.filesystem[i] = b.filesystem[i].Plus(size)
		}
	}
}

// Obtainable returns what a pod could take in all and on one disk, if that many bytes were evicted from each disk.
func (s Snapshot) Obtainable(evictable []int64) (total, largest int64) {
	b := s.budget(ForPod, nil)
	for disk, bytes := range evictable {
		b.add(disk, Space{Bytes: bytes})
	}
	for disk := range s {
		largest = max(largest, b.on(disk).Bytes)
	}
	return b.takeAll(), largest
}

// takeAll uses up the budget's bytes, and returns how many they were.
func (b budget) takeAll() (total int64) {
	for disk := range b.disks {
		taken := max(b.on(disk).Bytes, 0)
		b.add(disk, Space{Bytes: -taken})
		total += taken
	}
	return total
}

// BytesText formats a size for a message.
func BytesText(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// Shortage returns NoSpace, with figures from which a reader can work out that the requests do not fit.
func (s Snapshot) Shortage(requests []Request, purpose Purpose, tenants Tenants) error {
	var need Space
	all := s.budget(purpose, nil).candidates(purpose, Space{Unlimited, Unlimited})
	evictable, except := s.order(all, requests, purpose, tenants), ""
	kept := func(c Candidate) bool { return c.onlyBeyondShare }
	if len(slices.DeleteFunc(slices.Clone(evictable), kept)) < len(slices.DeleteFunc(all, kept)) {
		except = ", except those within other namespaces' fair shares,"
	}
	obtainable := s.budget(purpose, evictable)
	for _, r := range requests {
		need = need.Plus(r.Size)
		obtainable.add(r.Disk, r.Staged)
	}
	parts := make([]string, len(s))
	for i, d := range s {
		floor := d.Floor(purpose)
		free := obtainable.filesystem[i].Plus(floor)
		parts[i] = fmt.Sprintf("%s has %s in use of a capacity of %s, and its filesystem %s free with a minFree of %s",
			d.Name, BytesText(d.Capacity-obtainable.capacity[i]), BytesText(d.Capacity),
			BytesText(free.Bytes), BytesText(floor.Bytes))
		if purpose == ForPrefetch && floor.Bytes > 0 {
			parts[i] += " for a prefetch"
		}
		if d.Offline != nil {
			parts[i] = fmt.Sprintf("%s is left out: %v", d.Name, d.Offline)
		} else if obtainable.filesystem[i].Inodes < need.Inodes {
			parts[i] += fmt.Sprintf(", and %d inodes free of which %d must stay free, while %d are needed",
				max(free.Inodes, 0), floor.Inodes, need.Inodes)
		}
	}
	return fault.New(fault.NoSpace, "no room for %s in this node's cache (%s), "+
		"counting unused entries as free%s and running downloads as complete: "+
		"wait for other jobs to end, add to cache.disks, or lower cache.minFree",
		BytesText(need.Bytes), strings.Join(parts, "; "), except)
}
