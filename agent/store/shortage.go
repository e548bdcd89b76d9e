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

func (s *Store) noSpaceLocked(requests []*request, h *hold) error {
	var missing int64
	for _, r := range requests {
		missing += r.bytes
	}
	// Would the whole revision fit if the disks held nothing else of ours?
	var whole []*request
	var total int64
	counted := set[*slot]{}
	for _, w := range h.wants {
		if _, ok := counted[w.slot]; ok {
			continue
		}
		counted[w.slot] = struct{}{}
		r := &request{bytes: s.leastLocked(w.item.Entry)}
		if w.slot.ready != nil {
			r.bytes = w.slot.ready.bytes
		}
		whole, total = append(whole, r), total+r.bytes
	}
	empty, usable := newRoom(), s.usableLocked()
	for _, d := range usable {
		size := d.filesystemLocked().size
		empty.onDisk[d], empty.onDevice[d.device] = d.capacity, size-s.config.MinFree.Of(size)
	}
	if len(usable) == len(s.disks) && !s.placeLocked(whole, empty, newRoom()) {
		return fault.New(fault.NoSpace, "the items need %s together, and can never fit this node's cache (%s): raise the capacity in cache.disks, lower cache.minFree, or use fewer items",
			sizeText(total), s.describeDisksLocked())
	}
	return s.shortLocked(missing)
}

func (s *Store) shortLocked(bytes int64) error {
	return fault.New(fault.NoSpace, "no room for %s in this node's cache (%s): wait for other jobs to end, add to cache.disks, or lower cache.minFree",
		sizeText(bytes), s.describeDisksLocked())
}

func (s *Store) describeDisksLocked() string {
	spare := newRoom()
	for _, e := range s.evictableLocked(linkedFrom, maxBytes, nil) {
		spare.add(e.disk, e.bytes)
	}
	var parts []string
	for _, d := range s.disks {
		if d.err != nil {
			parts = append(parts, fmt.Sprintf("%s is left out: %v", d.Name, d.err))
			continue
		}
		fs := d.filesystemLocked()
		parts = append(parts, fmt.Sprintf("%s has %s in use of a capacity of %s, and its filesystem %s free with a minFree of %s", d.Name,
			sizeText(d.charged-spare.onDisk[d]), sizeText(d.capacity), sizeText(fs.free), sizeText(s.config.MinFree.Of(fs.size))))
	}
	return strings.Join(parts, "; ")
}
