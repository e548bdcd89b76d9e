package store

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/fault"
)

// tooLargeLocked returns TooLarge if no disk could ever take that many bytes. A disk that is left out may return.
func (s *Store) tooLargeLocked(bytes int64) error {
	largest := slices.MaxFunc(s.disks, func(a, b *disk) int { return cmp.Compare(a.capacity, b.capacity) })
	if bytes <= largest.capacity {
		return nil
	}
	return fault.New(fault.TooLarge, "it needs at least %s, and the largest cache disk, %s, has a capacity of %s: raise that in cache.disks",
		sizeText(bytes), largest.Name, sizeText(largest.capacity))
}

func (s *Store) noSpaceLocked(requests []*request, h *hold, p priority) error {
	// Would the whole revision fit if the disks held nothing else of ours?
	var whole []*request
	var total space
	counted := set[*slot]{}
	for _, w := range h.wants {
		if _, ok := counted[w.slot]; ok {
			continue
		}
		counted[w.slot] = struct{}{}
		r := &request{size: s.leastLocked(w.item.Entry)}
		if w.slot.ready != nil {
			r.size = w.slot.ready.size()
		}
		whole, total = append(whole, r), total.plus(r.size)
	}
	empty, usable := newRoom(), s.usableLocked()
	for _, d := range usable {
		fs := d.filesystemLocked()
		most := fs.size
		most.inodes = max(most.inodes, fs.free.inodes)
		empty.onDisk[d], empty.onDevice[d.device] = d.capacity, most.minus(s.minFree(fs, p))
	}
	if len(usable) == len(s.disks) && !s.placeLocked(whole, empty, newRoom()) {
		return fault.New(fault.NoSpace, "the items need %s together, and can never fit this node's cache (%s): "+
			"raise the capacity in cache.disks, lower cache.minFree, or use fewer items",
			s.needTextLocked(total, empty), s.describeDisksLocked(p, requests, total))
	}
	return s.shortLocked(requests, p)
}

// shortLocked returns NoSpace, with figures from which a reader can work out that the requests do not fit.
func (s *Store) shortLocked(requests []*request, p priority) error {
	var need space
	for _, r := range requests {
		need = need.plus(r.size)
	}
	return fault.New(fault.NoSpace, "no room for %s in this node's cache (%s), counting unused entries as free and running downloads as complete: "+
		"wait for other jobs to end, add to cache.disks, or lower cache.minFree",
		s.needTextLocked(need, s.obtainableLocked(p, requests)), s.describeDisksLocked(p, requests, need))
}

// needTextLocked mentions inodes only if a filesystem lacks them.
func (s *Store) needTextLocked(need space, free room) string {
	for _, d := range s.usableLocked() {
		if free.onDevice[d.device].inodes < need.inodes {
			return fmt.Sprintf("%s and %d inodes", sizeText(need.bytes), need.inodes)
		}
	}
	return sizeText(need.bytes)
}

// obtainableLocked is the room that requests could have after every eviction that their priority allows.
// It includes what they have staged themselves.
func (s *Store) obtainableLocked(p priority, requests []*request) room {
	free := s.roomLocked(p)
	evictable := s.evictableLocked(p.reach(), noLimit, nil)
	for _, r := range requests {
		if r.staged != nil && !slices.Contains(evictable, r.staged) {
			evictable = append(evictable, r.staged)
		}
	}
	for _, e := range evictable {
		free.add(e.disk, e.size())
	}
	return free
}

func (s *Store) describeDisksLocked(p priority, requests []*request, need space) string {
	obtainable := s.obtainableLocked(p, requests)
	var parts []string
	for _, d := range s.disks {
		if d.err != nil {
			parts = append(parts, fmt.Sprintf("%s is left out: %v", d.Name, d.err))
			continue
		}
		minFree := s.minFree(d.filesystemLocked(), p)
		free := obtainable.onDevice[d.device].plus(minFree)
		part := fmt.Sprintf("%s has %s in use of a capacity of %s, and its filesystem %s free with a minFree of %s", d.Name,
			sizeText(d.capacity-obtainable.onDisk[d]), sizeText(d.capacity), sizeText(free.bytes), sizeText(minFree.bytes))
		if p == optional && minFree.bytes > 0 {
			part += " for a prefetch"
		}
		if free.inodes-minFree.inodes < need.inodes {
			part += fmt.Sprintf(", and %d inodes free of which %d must stay free", max(free.inodes, 0), minFree.inodes)
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, "; ")
}
