package room

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/jobcache/jobcache/internal/fault"
)

// BytesText formats a size for a message.
func BytesText(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// Shortage returns NoSpace, with figures from which a reader can work out that the requests do not fit.
func (s Snapshot) Shortage(requests []Request, purpose Purpose) error {
	need, obtainable := totalOf(requests), s.obtainable(requests, purpose)
	return fault.New(fault.NoSpace, "no room for %s in this node's cache (%s), "+
		"counting unused entries as free and running downloads as complete: "+
		"wait for other jobs to end, add to cache.disks, or lower cache.minFree",
		obtainable.needText(need), s.describe(obtainable, need, purpose))
}

// NeverFits returns NoSpace if the requests would not fit even on empty disks. It is nil while a disk is offline.
func (s Snapshot) NeverFits(requests []Request, purpose Purpose) error {
	var empty Snapshot
	for _, d := range s.Disks {
		d.Used, d.Free, d.Unwritten, d.Queues = 0, d.Size.AtLeast(d.Free), Space{}, nil
		empty.Disks = append(empty.Disks, d)
	}
	if len(s.Offline) > 0 || empty.Plan(requests, purpose).Cost != NoRoom {
		return nil
	}
	need := totalOf(requests)
	return fault.New(fault.NoSpace, "the items need %s together, and can never fit this node's cache (%s): "+
		"raise the capacity in cache.disks, lower cache.minFree, or use fewer items",
		empty.budget(purpose).needText(need), s.Describe(need, purpose))
}

// Describe gives each disk's figures for a message. It mentions inodes where there are too few for need.
func (s Snapshot) Describe(need Space, purpose Purpose) string {
	return s.describe(s.obtainable(nil, purpose), need, purpose)
}

func (s Snapshot) describe(obtainable budget, need Space, purpose Purpose) string {
	var parts []string
	for disk, d := range s.Disks {
		floor := d.Floor(purpose)
		free := obtainable.onFilesystem(disk).Plus(floor)
		part := fmt.Sprintf("%s has %s in use of a capacity of %s, and its filesystem %s free with a minFree of %s",
			d.Name, BytesText(d.Capacity-obtainable.capacity[disk]), BytesText(d.Capacity),
			BytesText(free.Bytes), BytesText(floor.Bytes))
		if purpose == ForPrefetch && floor.Bytes > 0 {
			part += " for a prefetch"
		}
		if free.Inodes-floor.Inodes < need.Inodes {
			part += fmt.Sprintf(", and %d inodes free of which %d must stay free", max(free.Inodes, 0), floor.Inodes)
		}
		parts = append(parts, part)
	}
	return strings.Join(slices.Concat(parts, s.Offline), "; ")
}

// obtainable returns the room that there would be after every allowed eviction, with what the requests have staged.
func (s Snapshot) obtainable(requests []Request, purpose Purpose) budget {
	free := s.budget(purpose)
	for _, c := range s.candidates(purpose, Space{Unlimited, Unlimited}, nil) {
		free.add(c.disk, c.Size)
	}
	for _, r := range requests {
		if disk := s.index(r.StagedOn); disk >= 0 {
			free.add(disk, r.Staged)
		}
	}
	return free
}

func (b budget) needText(need Space) string {
	for _, left := range b.filesystem {
		if left.Inodes < need.Inodes {
			return fmt.Sprintf("%s and %d inodes", BytesText(need.Bytes), need.Inodes)
		}
	}
	return BytesText(need.Bytes)
}

func totalOf(requests []Request) (total Space) {
	for _, r := range requests {
		total = total.Plus(r.Size)
	}
	return total
}
