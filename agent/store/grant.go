package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// atOnce is a channel that never blocks: the wait of a caller who should simply try again.
var atOnce = func() <-chan struct{} {
	closed := make(chan struct{})
	close(closed)
	return closed
}()

// grant gives a hold its record and view. The caller has the id's turn.
// With neither a lease nor an error, the caller tries again after the channel closes.
func (s *Store) grant(h *hold, entries []*entry) (*Lease, <-chan struct{}, error) {
	if !s.checkRoots(entries) {
		return nil, atOnce, nil
	}
	s.mu.Lock()
	if s.holds[h.ID] != h || slices.ContainsFunc(entries, func(e *entry) bool { return e.slot == nil }) {
		s.unlock()
		return nil, atOnce, nil
	}
	before := h.record
	next, lease := s.draftLocked(h, entries)
	disks, needed := s.homesLocked(entries)
	s.unlock()

	if before != nil && slices.EqualFunc(before.Entries, next.Entries, func(a, b recordedEntry) bool { return a.Name == b.Name }) {
		if lease.ViewDir = findView(disks, before); lease.ViewDir != "" {
			if before.Hold.sameTerms(next.Hold) {
				return lease, nil, nil
			}
			next.View = before.View
		}
	}
	culprit, err := s.writeRecords(disks, needed, next)
	if err == nil && lease.ViewDir == "" {
		lease.ViewDir, culprit, err = s.makeView(disks, next)
	}
	if err != nil {
		retry, err := s.failGrant(h, before == nil, culprit, err)
		return nil, retry, err
	}
	s.mu.Lock()
	defer s.unlock()
	h.record = next
	for _, w := range h.wants { // Revisions has more to say now.
		s.reportLocked(w.slot)
	}
	return lease, nil, nil
}

// draftLocked pins the entries, and describes them for the disk and for the caller.
func (s *Store) draftLocked(h *hold, entries []*entry) (*record, *Lease) {
	next := &record{Version: formatVersion, Serial: s.config.Now().UnixNano(), Hold: h.Hold, View: newNonce()}
	if h.record != nil {
		next.Serial = max(next.Serial, h.record.Serial+1)
	}
	lease := &Lease{Entries: make([]Leased, len(entries))}
	names := make([]string, len(entries))
	for i, e := range entries {
		hit := h.byKey[h.Revision.Items[i].Key].hit
		names[i] = e.name
		e.slot.retryUntil = time.Time{}
		next.Entries = append(next.Entries, recordedEntry{Name: e.name, Hit: hit})
		lease.Entries[i] = Leased{Path: e.readyPath(dataName), Key: e.footprint.Entry.Key, Size: e.footprint.Size, Hit: hit, Digest: e.footprint.Digest}
	}
	s.pinLocked(h, names)
	next.Pinned = slices.Sorted(maps.Keys(h.pinned))
	return next, lease
}

// homesLocked orders the usable disks by how many of the File entries they have, and then of any kind.
// The first needed of them have an entry.
func (s *Store) homesLocked(entries []*entry) (disks []*disk, needed int) {
	score := map[*disk]int{}
	for _, e := range entries {
		score[e.disk]++
		if e.footprint.Entry.Kind == content.File {
			score[e.disk] += len(entries)
		}
	}
	disks = s.usableLocked()
	slices.SortStableFunc(disks, func(a, b *disk) int { return score[b] - score[a] })
	return disks, len(score)
}

func (s *Store) usableLocked() []*disk {
	return slices.DeleteFunc(slices.Clone(s.disks), func(d *disk) bool { return d.err != nil })
}

func findView(disks []*disk, r *record) string {
	for _, d := range disks {
		path := d.path(viewsDir, holdName(r.Hold.ID), r.View)
		if info, err := os.Lstat(path); err == nil && info.IsDir() {
			return path
		}
	}
	return ""
}

var errNoDisk = errors.New("no cache disk is usable")

// writeRecords puts a copy on each of the first needed disks, so that every entry shares its disk with a record of the hold.
// A full disk still serves its entries: any other then takes the copy.
func (s *Store) writeRecords(disks []*disk, needed int, r *record) (*disk, error) {
	data, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	var culprit *disk
	failure, written := errNoDisk, false
	for i, d := range disks {
		if i >= needed && written {
			break
		}
		switch err := s.writeRecord(d.path(holdsDir, holdName(r.Hold.ID)+recordSuffix), data); {
		case err == nil:
			written = true
		case !isFull(err):
			return d, err
		case culprit == nil:
			culprit, failure = d, err
		}
	}
	if written {
		return nil, nil
	}
	return culprit, failure
}

func (s *Store) writeRecord(path string, data []byte) error {
	s.config.beforeWrite("write record")
	draft := path + ".new"
	err := os.WriteFile(draft, data, 0o600)
	if err == nil {
		s.config.beforeWrite("rename record")
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft)
	}
	return err
}

// makeView leaves the hold's earlier views in place, since a running pod may have one mounted.
func (s *Store) makeView(disks []*disk, r *record) (path string, culprit *disk, err error) {
	for _, culprit = range disks {
		s.config.beforeWrite("make view")
		parent := culprit.path(viewsDir, holdName(r.Hold.ID))
		path = parent + "/" + r.View
		if err = makeDir(parent, 0o700); err == nil {
			err = makeDir(path, 0o755)
		}
		if !isFull(err) {
			break
		}
	}
	return path, culprit, err
}

// failGrant undoes a first grant that could not be written, and decides whether another try can succeed.
func (s *Store) failGrant(h *hold, first bool, culprit *disk, cause error) (<-chan struct{}, error) {
	leftOut := culprit != nil && s.checkDisk(culprit, cause)
	if first {
		if err := s.erase(h.ID); err != nil {
			s.config.Log.Error(err, "A hold that was not granted left files behind", "hold", h.ID)
		}
	}
	s.mu.Lock()
	defer s.unlock()
	if first {
		for name := range h.pinned {
			s.unpinLocked(name)
		}
		h.pinned = nil
	}
	switch {
	case leftOut:
		return atOnce, nil
	case isFull(cause) && (s.deleting > 0 || s.evictOneLocked(culprit, keptReady)):
		return s.settled.next(), nil
	case isFull(cause) || errors.Is(cause, errNoDisk):
		err := fault.New(fault.NoSpace, "no cache disk can take the volume's record (%s): free some space, or add to cache.disks",
			s.describeDisksLocked(forPod, nil, entryOverhead))
		s.refuseLocked(h, err)
		return nil, err
	}
	return nil, fmt.Errorf("record hold %q: %w", h.ID, cause)
}

// erase deletes a hold's views, and then its records. A disk that is left out is cleaned when it returns.
func (s *Store) erase(id string) error {
	s.mu.Lock()
	disks := s.usableLocked()
	s.unlock()
	name := holdName(id)
	for _, path := range [][2]string{{viewsDir, name}, {holdsDir, name + recordSuffix}} {
		for _, d := range disks {
			s.config.beforeWrite("erase " + path[0])
			if err := removeTree(s.ctx, d.path(path[:]...)); err != nil && !s.checkDisk(d, err) {
				return err
			}
		}
	}
	return nil
}
