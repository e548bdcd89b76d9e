package store

import (
	"math"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// spareInodes is the fewest free inodes with which a filesystem is not full, even if minFree is 0.
	spareInodes = 16
	// Unless minFree is 0, one inode in this many stays free. kubelet evicts pods below one in 20.
	inodeShare = 10
	// What no pod needs gives way while minFree and this part of it more is free: at 19.1% for a minFree of 17%.
	marginShare = 8
	// On-demand listings may together take this part of minFree: down to 15.9% for a minFree of 17%.
	listingShare = 16
	// unlimitedInodes is what a filesystem has free that does not count them, as btrfs does not.
	unlimitedInodes = math.MaxInt64 / 4
)

// space is the two things that a filesystem can run out of.
type space struct{ bytes, inodes int64 }

// entryOverhead is reserved with each entry, for its directories, its footprint and its journal.
var entryOverhead = space{overhead, 10}

// noLimit is more than any cache holds.
var noLimit = space{maxBytes, maxBytes}

func (a space) plus(b space) space    { return space{a.bytes + b.bytes, a.inodes + b.inodes} }
func (a space) minus(b space) space   { return space{a.bytes - b.bytes, a.inodes - b.inodes} }
func (a space) negated() space        { return space{-a.bytes, -a.inodes} }
func (a space) part(n int64) space    { return space{a.bytes / n, a.inodes / n} }
func (a space) atLeast(b space) space { return space{max(a.bytes, b.bytes), max(a.inodes, b.inodes)} }
func (a space) atMost(b space) space  { return space{min(a.bytes, b.bytes), min(a.inodes, b.inodes)} }
func (a space) covers(b space) bool   { return a.bytes >= b.bytes && a.inodes >= b.inodes }
func (a space) overdrawn() bool       { return !a.covers(space{}) }

// beyond returns the part of a that b does not cover.
func (a space) beyond(b space) space { return a.minus(b).atLeast(space{}) }

// priority is on whose behalf room is asked for.
type priority int

const (
	// optional is a prefetch or a page. It leaves the margin above minFree alone, or the next sweep would evict it.
	optional priority = iota
	// forRetry is a download that has outlived its pod.
	forRetry
	forPod
)

// reach is the last rank that may be evicted at this priority.
func (p priority) reach() rank {
	if p == forPod {
		return keptReady
	}
	return linkedFrom
}

// minFree returns what a write of that priority must leave free on a filesystem.
func (s *Store) minFree(fs filesystem, p priority) space {
	if s.config.MinFree == (Amount{}) {
		return space{inodes: spareInodes}
	}
	least := space{s.config.MinFree.Of(fs.size.bytes), max((fs.size.inodes+inodeShare-1)/inodeShare, spareInodes)}
	if p == optional {
		return least.plus(least.part(marginShare))
	}
	return least
}

// room is what may still be reserved: on each disk by its capacity, and on each filesystem by minFree. Either may be negative.
type room struct {
	onDisk   map[*disk]int64
	onDevice map[uint64]space
	// In room that evictions would make, staleness is highest for the disk whose entry is first in line.
	staleness map[*disk]int64
}

func newRoom() room { return room{map[*disk]int64{}, map[uint64]space{}, map[*disk]int64{}} }

func (r room) of(d *disk) space {
	return r.onDevice[d.device].atMost(space{r.onDisk[d], unlimitedInodes})
}

// deficit is the most by which any disk or filesystem is overdrawn.
func (r room) deficit() (most space) {
	for d := range r.onDisk {
		most = most.atLeast(r.of(d).negated())
	}
	return most
}

func (r room) add(d *disk, size space) {
	r.onDisk[d] += size.bytes
	r.addToDevice(d, size)
}

func (r room) addToDevice(d *disk, size space) {
	r.onDevice[d.device] = r.onDevice[d.device].plus(size)
}

// unreservedRoomLocked is the room that the filesystems show now, before running fills have written the rest.
func (s *Store) unreservedRoomLocked(p priority) room {
	r := newRoom()
	for _, d := range s.usableLocked() {
		fs := d.filesystemLocked()
		r.onDisk[d] = d.capacity - d.charged
		r.onDevice[d.device] = fs.free.minus(s.minFree(fs, p))
	}
	return r
}

func (s *Store) roomLocked(p priority) room {
	r := s.unreservedRoomLocked(p)
	for _, d := range s.usableLocked() {
		r.addToDevice(d, space{bytes: -d.pageWrites})
	}
	for f := range s.fills {
		if f.current() {
			r.addToDevice(f.entry.disk, f.unwritten().negated())
		}
	}
	return r
}

// listingFitsLocked reports whether an on-demand entry may grow though there is no room, so that its pod can start
// and read from the source. All such entries of a filesystem together must stay within a small part of minFree.
func (s *Store) listingFitsLocked(d *disk, growth, onDevice space) bool {
	if onDevice.covers(growth) { // only the capacity is short
		return true
	}
	total := growth
	for _, sl := range s.slots {
		for _, e := range []*entry{sl.ready, sl.staged} {
			if e != nil && sl.describes.OnDemand && e.disk.device == d.device {
				total = total.plus(e.size())
			}
		}
	}
	allowed := s.minFree(d.filesystemLocked(), forPod).part(listingShare)
	return (onDevice.bytes >= growth.bytes || total.bytes <= allowed.bytes) &&
		(onDevice.inodes >= growth.inodes || total.inodes <= allowed.inodes)
}

// leastOf is what an entry needs by its description alone.
func leastOf(e content.Entry) space { return entryOverhead.plus(space{bytes: bounded(e.EagerSize())}) }

func bounded(amount int64) int64 { return min(max(amount, 0), maxBytes) }
