package store

import (
	"context"
	"os"

	"github.com/jobcache/jobcache/internal/content"
)

// PackedDir is where a fill may leave archives as published, in room that it has reserved. The fill creates it.
// It is kept between tries, and after the commit as the first thing to evict.
func (st *Staging) PackedDir() string { return st.fill.path(packedDir) }

// FetchedFromPeer is Fetched for bytes from another node.
func (st *Staging) FetchedFromPeer(bytes int64) {
	st.Fetched(bytes)
	st.fill.fromPeers.Add(bytes)
}

// Fits reports whether Reserve would find that many bytes now, at the cost of unused entries alone.
func (st *Staging) Fits(bytes int64) bool {
	s, f := st.store, st.fill
	s.mu.Lock()
	defer s.unlock()
	total := f.total(space{bytes: bounded(bytes), inodes: f.asked.inodes})
	if f.entry.size().covers(total) {
		return true
	}
	_, ok := s.planLocked([]*request{{size: total, staged: f.entry, pinned: true}}, s.roomLocked(optional), idle, nil)
	return ok
}

// Whole is where the parts of a ready entry are. Nothing keeps them from being evicted.
type Whole struct {
	Kind              content.Kind
	DataPath, MetaDir string
	// PackedDir is empty if it has no packed bytes.
	PackedDir string
}

// Find returns a ready entry. That is no use of it: it stays no longer.
func (s *Store) Find(key content.Key) (Whole, bool) {
	s.mu.Lock()
	defer s.unlock()
	sl := s.slots[key]
	if sl == nil || sl.ready == nil {
		return Whole{}, false
	}
	whole := Whole{Kind: sl.describes.Kind, DataPath: sl.ready.readyPath(dataName), MetaDir: sl.ready.readyPath(metaDir)}
	if sl.packed != nil {
		whole.PackedDir = sl.packed.disk.path(packedDir, sl.packed.name)
	}
	return whole, true
}

// setPackedApart makes a fill's packed bytes a directory of their own, so that they can go while the entry stays.
// They are not flushed: a peer checks each piece against the hashes in the entry.
func (s *Store) setPackedApart(f *fill) error {
	from, d := f.path(packedDir), f.entry.disk
	if names, _ := namesIn(from); len(names) == 0 {
		return removeTree(f.ctx, from)
	}
	name, size := newName(f.describes.Key), sizeOf(f.ctx, from)
	s.config.beforeWrite("set packed apart")
	if os.Rename(from, d.path(packedDir, name)) != nil {
		return removeTree(f.ctx, from)
	}
	s.mu.Lock()
	defer s.unlock()
	if !f.entry.current() {
		return context.Canceled // The disk was left out, which has cancelled the fill.
	}
	f.packed = d.add(name, packedDir)
	// The fill's reservation covered them.
	f.packed.charge(size)
	f.entry.charge(f.entry.size().beyond(size))
	f.promised, f.measured.written = f.promised.beyond(size), f.measured.written.beyond(size)
	return nil
}

// attachPackedLocked puts packed bytes in line for eviction if their entry is in service, and else deletes them.
func (s *Store) attachPackedLocked(packed, of *entry) {
	if of == nil || of.slot == nil || of.slot.ready != of || of.slot.packed != nil || of.disk != packed.disk || !packed.current() {
		s.discardLocked(packed)
		return
	}
	packed.slot, of.slot.packed = of.slot, packed
	s.reportLocked(of.slot)
}

func (s *Store) adoptPackedLocked(c *scan) {
	for _, name := range c.names[packedDir] {
		packed := c.disk.add(name, packedDir)
		s.measureLocked(packed, func(size space) {
			packed.charge(size)
			var of *entry
			if namePattern.MatchString(name) && s.slots[keyOfName(name)] != nil {
				of = s.slots[keyOfName(name)].ready
			}
			s.attachPackedLocked(packed, of)
		})
	}
}
