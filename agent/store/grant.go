package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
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
	// Path is the file or directory.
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
	errNoDisk     = errors.New("no cache disk is usable")
)

// grant is one try at giving a hold its record and its view.
type grant struct {
	store *Store
	hold  *hold
	// dirs has the directory of each item.
	dirs   []*directory
	record *record
	lease  Lease
	// disks are the online disks, the best for the view first. The first withEntries of them have one of dirs.
	disks       []*disk
	withEntries int
	// failedOn is the disk on which a write has failed.
	failedOn *disk
}

// run returns errGrantAgain if the caller must wait for the entries again.
func (g *grant) run(ctx context.Context) (*Lease, error) {
	s, h := g.store, g.hold
	err := s.holds.withFiles(h.ID, func() (err error) {
		s.mu.Lock()
		defer s.unlock()
		gone := func(dir *directory) bool { return dir.entry == nil || !h.mayUseLocked(dir) }
		if s.holds.byID[h.ID] != h || slices.ContainsFunc(g.dirs, gone) {
			return errGrantAgain
		}
		before := h.record
		g.prepareLocked()
		s.unlocked(func() { err = g.write(before) })
		if err != nil {
			return g.undoLocked(ctx, before == nil, err)
		}
		if h.record != g.record {
			h.record = g.record
			for _, b := range h.bindings { // Holders has changed.
				b.entry.changedLocked()
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return &g.lease, nil
}

// prepareLocked pins the directories, and makes the record, the lease and the list of disks.
func (g *grant) prepareLocked() {
	h := g.hold
	g.record = &record{Version: formatVersion, Serial: g.store.config.now().UnixNano(), Hold: h.Hold, View: newNonce()}
	if h.record != nil {
		g.record.Serial = max(g.record.Serial, h.record.Serial+1)
	}
	var names []string
	score := map[*disk]int{}
	for i, dir := range g.dirs {
		has, hit := &dir.footprint, h.byKey[h.Revision.Items[i].Key].hit
		dir.entry.retryUntil = time.Time{}
		names = append(names, dir.name)
		g.record.Entries = append(g.record.Entries, recordedEntry{Name: dir.name, Hit: hit})
		g.lease.Entries = append(g.lease.Entries,
			Leased{Path: dir.readyPath(dataName), Key: has.Entry.Key, Size: has.Size, Hit: hit, Digest: has.Digest})
		score[dir.disk]++
		if has.Entry.Kind == content.File { // A file on the view's disk is linked into it, and needs no mount.
			score[dir.disk] += len(g.dirs)
		}
	}
	h.pinLocked(names)
	g.record.Pinned = slices.Sorted(maps.Keys(h.pinned))
	g.disks, g.withEntries = onlineDisks(g.store.disks), len(score)
	slices.SortStableFunc(g.disks, func(a, b *disk) int { return score[b] - score[a] })
}

// write keeps the view of the record before if the directories are the same, and that record too if the terms are.
func (g *grant) write(before *record) error {
	sameName := func(a, b recordedEntry) bool { return a.Name == b.Name }
	if before == nil || !slices.EqualFunc(before.Entries, g.record.Entries, sameName) || !g.findView(before.View) {
		if err := g.writeRecords(); err != nil {
			return err
		}
		return g.makeView()
	}
	if before.Hold.sameTerms(g.record.Hold) {
		g.record = before
		return nil
	}
	g.record.View = before.View
	return g.writeRecords()
}

func (g *grant) findView(view string) bool {
	for _, d := range g.disks {
		g.lease.ViewDir = d.path(viewsDir, holdName(g.hold.ID), view)
		if info, err := os.Lstat(g.lease.ViewDir); err == nil && info.IsDir() {
			return true
		}
	}
	return false
}

// writeRecords puts a copy on each disk that has one of the entries, so that the loss of one disk leaves those on the
// others protected. A full disk must still serve its entries, so any other disk then takes the copy.
func (g *grant) writeRecords() error {
	data, err := json.Marshal(g.record)
	if err != nil {
		return err
	}
	failure, written := errNoDisk, false
	for i, d := range g.disks {
		if i >= g.withEntries && written {
			break
		}
		err := g.writeRecord(d.path(holdsDir, holdName(g.hold.ID)+recordSuffix), data)
		switch {
		case err == nil:
			written = true
		case !isFull(err):
			g.failedOn = d
			return err
		case g.failedOn == nil:
			g.failedOn, failure = d, err
		}
	}
	if written {
		return nil
	}
	return failure
}

func (g *grant) writeRecord(path string, data []byte) error {
	g.store.config.beforeWrite("write record")
	draft := path + ".new"
	err := os.WriteFile(draft, data, 0o600)
	if err == nil {
		g.store.config.beforeWrite("rename record")
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
	}
	return err
}

// makeView leaves the hold's earlier views in place, since a running pod may have one mounted.
func (g *grant) makeView() (err error) {
	for _, d := range g.disks {
		g.store.config.beforeWrite("make view")
		parent := d.path(viewsDir, holdName(g.hold.ID))
		g.lease.ViewDir, g.failedOn = parent+"/"+g.record.View, d
		err = cmp.Or(makeDir(parent, 0o700), makeDir(g.lease.ViewDir, 0o755))
		if !isFull(err) {
			break
		}
	}
	return err
}

// undoLocked cleans up after a failed write, and returns errGrantAgain if another try can succeed.
func (g *grant) undoLocked(ctx context.Context, first bool, cause error) error {
	s, h := g.store, g.hold
	var offline bool
	s.unlocked(func() {
		offline = g.failedOn != nil && g.failedOn.check(cause)
		if !first {
			return
		}
		if err := s.holds.erase(h.ID); err != nil {
			s.config.Log.Error(err, "A hold that was not granted left files behind",
				"hold", h.ID, "namespace", h.Job.Namespace, "jobCache", h.Claim.JobCache)
		}
	})
	if first {
		h.unpinLocked()
	}
	switch {
	case offline:
		return errGrantAgain
	case isFull(cause) && (s.deleter.running > 0 || s.allocator.evictOneLocked(g.failedOn, room.ForPod)):
		return cmp.Or(s.waitLocked(ctx), errGrantAgain)
	case isFull(cause) || errors.Is(cause, errNoDisk):
		err := fault.New(fault.NoSpace,
			"no cache disk can take the volume's record (%s): free some space, or add to cache.disks",
			s.allocator.snapshotLocked().Describe(entryOverhead, room.ForPod))
		h.refuseLocked(err)
		return err
	}
	return fmt.Errorf("record hold %q: %w", h.ID, cause)
}
