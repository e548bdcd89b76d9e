package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// Lease is a granted hold's entries.
type Lease struct {
	// ViewDir is a directory of mode 0755 that belongs to the hold, on the disk that has most of its File entries.
	// A repeat with the same revision and entries gets the same one, untouched. Otherwise it is new and empty.
	ViewDir string
	// Entries are in the order of the revision's items.
	Entries []Leased
}

// Leased is the entry that serves one item.
type Leased struct {
	// Path is the file or directory. It is empty for a Streaming item whose entry is still being filled.
	Path string
	// Key differs from the item's if the entry was found by its digest.
	Key content.Key
	// Size is that of the bytes as published, also if the item's was unknown.
	Size int64
	// Hit is whether the entry was ready when the hold first asked.
	Hit bool
	// Digest is that of the fill's Result.
	Digest string
}

var (
	errGrantAgain = errors.New("the hold's entries have changed")
	errDisksFull  = fault.New(fault.NoSpace,
		"no cache disk can take the volume's record, since each is full or left out: free some space, or add to cache.disks")
)

// grant is one try at giving a hold its record and its view.
type grant struct {
	record *record
	lease  Lease
	// disks are the online disks, the best for the view first. The first withEntries of them have one of the entries.
	disks       []*disk
	withEntries int
}

// grantLocked needs withFiles, and the directory of each item. After errGrantAgain the caller waits for them again.
func (h *hold) grantLocked(ctx context.Context, dirs []*directory) (*Lease, error) {
	s, before := h.store, h.record
	if s.holds.byID[h.ID] != h || slices.ContainsFunc(dirs, func(dir *directory) bool { return !h.mayUseLocked(dir) }) {
		return nil, errGrantAgain
	}
	g := h.prepareGrantLocked(dirs)
	var err error
	s.unlocked(func() { err = g.write(before) })
	if err == nil {
		h.record = g.record
		for _, b := range h.bindings { // Holders may have changed.
			b.entry.changedLocked()
		}
		s.accounts.enforceLocked()
		return &g.lease, nil
	}
	if before == nil {
		if err := h.eraseLocked(); err != nil {
			s.config.Log.Error(err, "A hold that was not granted left files behind",
				"hold", h.ID, "namespace", h.Job.Namespace, "jobCache", h.Claim.JobCache)
		}
		h.unpinLocked()
	}
	if !errors.Is(err, errDisksFull) {
		return nil, fmt.Errorf("record hold %q: %w", h.ID, err)
	}
	if s.allocator.deleting == 0 && len(g.disks) > 0 {
		s.allocator.evictLocked(s.allocator.snapshotLocked().NextVictim(g.disks[0].index))
	}
	if s.allocator.deleting > 0 {
		return nil, cmp.Or(s.waitLocked(ctx), errGrantAgain)
	}
	h.refuseLocked(err)
	return nil, err
}

// prepareGrantLocked pins the directories, and makes the record, the lease and the list of disks.
func (h *hold) prepareGrantLocked(dirs []*directory) *grant {
	r := &record{Version: formatVersion, Serial: h.store.config.now().UnixNano(), Hold: h.Hold, View: newNonce()}
	if h.record != nil {
		r.Serial = max(r.Serial, h.record.Serial+1)
	}
	g, score := &grant{record: r, disks: onlineDisks(h.store.disks)}, map[*disk]int{}
	for i, dir := range dirs {
		has, hit := &dir.footprint, h.bindings[i].hit
		dir.entry.retryUntil = time.Time{}
		h.pinLocked([]string{dir.name})
		r.Entries = append(r.Entries, recordedEntry{Name: dir.name, Hit: hit})
		leased := Leased{Path: dir.readyPath(dataName), Key: has.Entry.Key, Size: has.Size, Hit: hit, Digest: has.Digest}
		if dir != dir.entry.ready {
			leased = Leased{Key: has.Entry.Key, Size: has.Entry.Size}
		}
		g.lease.Entries = append(g.lease.Entries, leased)
		score[dir.disk]++
		if has.Entry.Kind == content.File { // A file on the view's disk is linked into it, and needs no mount.
			score[dir.disk] += len(dirs)
		}
	}
	r.Pinned, g.withEntries = slices.Sorted(slices.Values(h.pinned)), len(score)
	slices.SortStableFunc(g.disks, func(a, b *disk) int { return score[b] - score[a] })
	return g
}

// write keeps the view of the record before if the directories are the same, and that record too if the terms are.
// Each disk with one of the entries gets a record, so that the loss of one disk leaves those on the others protected.
func (g *grant) write(before *record) error {
	sameName := func(a, b recordedEntry) bool { return a.Name == b.Name }
	hasView := func(d *disk) bool {
		g.lease.ViewDir = d.path(viewsDir, holdName(before.Hold.ID), before.View)
		info, err := os.Lstat(g.lease.ViewDir)
		return err == nil && info.IsDir()
	}
	switch {
	case before == nil || !slices.EqualFunc(before.Entries, g.record.Entries, sameName) ||
		!slices.ContainsFunc(g.disks, hasView):
		if err := g.onDisks(g.withEntries, g.writeRecord); err != nil {
			return err
		}
		return g.onDisks(1, g.makeView)
	case before.Hold.sameTerms(g.record.Hold):
		g.record = before
		return nil
	}
	g.record.View = before.View
	return g.onDisks(g.withEntries, g.writeRecord)
}

// onDisks writes to the first count disks. Full ones must still serve their entries, so any other disk then stands in.
func (g *grant) onDisks(count int, write func(*disk) error) error {
	var failure error = errDisksFull
	for i, d := range g.disks {
		if i >= count && failure == nil {
			break
		}
		switch err := write(d); {
		case err == nil:
			failure = nil
		case isFull(err):
		case d.check(err):
			return errGrantAgain
		default:
			return err
		}
	}
	return failure
}

func (g *grant) writeRecord(d *disk) error {
	path := d.path(holdsDir, holdName(g.record.Hold.ID)+recordSuffix)
	d.store.config.beforeWrite("write record")
	err := writeJSON(path+".new", g.record)
	if err == nil {
		d.store.config.beforeWrite("rename record")
		err = os.Rename(path+".new", path)
	}
	if err != nil {
		_ = os.Remove(path + ".new")
	}
	return err
}

// makeView leaves the hold's earlier views in place, since a running pod may have one mounted.
func (g *grant) makeView(d *disk) error {
	d.store.config.beforeWrite("make view")
	parent := d.path(viewsDir, holdName(g.record.Hold.ID))
	g.lease.ViewDir = parent + "/" + g.record.View
	return cmp.Or(makeDir(parent, 0o700), makeDir(g.lease.ViewDir, 0o755))
}

// eraseLocked deletes a granted hold's views, and then its records. An offline disk is cleaned up when it returns.
func (h *hold) eraseLocked() error {
	if !h.granted() {
		return nil
	}
	s, disks, name := h.store, onlineDisks(h.store.disks), holdName(h.ID)
	defer s.mu.Lock()
	s.unlock()
	for _, path := range [][]string{{viewsDir, name}, {holdsDir, name + recordSuffix}} {
		for _, d := range disks {
			s.config.beforeWrite("erase " + path[0])
			if err := removeTree(s.ctx, d.path(path...)); err != nil && !d.check(err) {
				return err
			}
		}
	}
	return nil
}

func onlineDisks(disks []*disk) []*disk {
	return slices.DeleteFunc(slices.Clone(disks), func(d *disk) bool { return d.offline != nil })
}
