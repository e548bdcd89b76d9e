package store

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
)

// Hold keeps a revision's entries on the node. It is pending until they are all whole, and then granted.
type Hold struct {
	// ID is a volume's id. It may be any text.
	ID  string      `json:"id"`
	Job content.Job `json:"job,omitzero"`
	// Anchor is a path: the hold is valid while that exists. Without one, the hold lasts until Release.
	Anchor   string           `json:"anchor,omitempty"`
	Revision content.Revision `json:"revision"`
	// Claim is the pod in whose name on-demand pages are fetched.
	Claim brokerapi.Claim `json:"claim,omitzero"`
}

func (h Hold) clone() Hold {
	h.Revision.Items = slices.Clone(h.Revision.Items)
	return h
}

func (h Hold) sameRevision(other Hold) bool {
	return h.Revision.ID == other.Revision.ID && slices.Equal(h.Revision.Items, other.Revision.Items)
}

func (h Hold) sameTerms(other Hold) bool {
	return h.Job == other.Job && h.Anchor == other.Anchor && h.Revision.Retention == other.Revision.Retention
}

// Held returns a hold that has been granted, by this process or an earlier one.
func (s *Store) Held(id string) (Hold, bool) {
	s.mu.Lock()
	defer s.unlock()
	if h := s.holds.byID[id]; h != nil && h.record != nil {
		return h.clone(), true
	}
	return Hold{}, false
}

// Holds returns the pending and the granted holds of all volumes, sorted by id.
func (s *Store) Holds() []Hold {
	s.mu.Lock()
	defer s.unlock()
	return sortedHolds(slices.Collect(maps.Values(s.holds.byID)))
}

// Holders returns the granted holds that have an entry, sorted by id. That includes those that found it by its digest,
// and those whose copy of it is withheld or quarantined.
func (s *Store) Holders(key content.Key) []Hold {
	s.mu.Lock()
	defer s.unlock()
	e := s.entries.byKey[key]
	if e == nil {
		return nil
	}
	return sortedHolds(slices.DeleteFunc(slices.Collect(maps.Keys(e.holds)), func(h *hold) bool { return h.record == nil }))
}

func sortedHolds(holds []*hold) []Hold {
	sorted := make([]Hold, len(holds))
	for i, h := range holds {
		sorted[i] = h.clone()
	}
	slices.SortFunc(sorted, func(a, b Hold) int { return strings.Compare(a.ID, b.ID) })
	return sorted
}

// Release ends a hold and deletes its views, in which nothing may be mounted any more. An unknown id is no error.
// The downloads of a pending hold go on for its retention. After an error the hold stays, and Release can be repeated.
func (s *Store) Release(id string) error {
	return s.holds.releaseIf(id, func(Hold) bool { return true })
}

// hold is the state of a Hold or of a prefetch. Another revision under the same id is another hold.
type hold struct {
	Hold
	store *Store
	// isPrefetch marks a hold that has one item, no id and no files. Only its entry refers to it.
	isPrefetch bool
	// bindings has one member for each distinct key, in the order of the items.
	bindings []*binding
	byKey    map[content.Key]*binding
	// record is nil until the hold is granted. pinned has the names of its directories from just before that.
	record *record
	pinned set[string]
	// refusals counts the errors that have ended the calls which were waiting for the hold. refusal is the last.
	refusals int
	refusal  error
}

// binding ties an item to the entry that serves it: its own, or one with the same digest.
type binding struct {
	item  content.Item
	entry *entry
	hit   bool
}

// bindLocked makes the hold's bindings. find returns the entry for an item, and whether that is a cache hit.
func (h *hold) bindLocked(find func(i int, item content.Item) (*entry, bool)) {
	h.byKey = map[content.Key]*binding{}
	for i, item := range h.Revision.Items {
		if h.byKey[item.Key] == nil {
			b := &binding{item: item}
			b.entry, b.hit = find(i, item)
			h.bindings, h.byKey[item.Key] = append(h.bindings, b), b
			b.entry.addHoldLocked(h)
		}
	}
}

// rebindLocked looks again for the best entry for an item, because entries with its digest come and go.
func (h *hold) rebindLocked(b *binding) {
	before := b.entry
	b.entry = h.store.entries.findLocked(b.item.Entry)
	if b.entry == before {
		return
	}
	b.entry.addHoldLocked(h)
	if !slices.ContainsFunc(h.bindings, func(other *binding) bool { return other.entry == before }) {
		before.removeHoldLocked(h)
	}
}

// scope names the holds that share this one's credentials, and so its failures.
func (h *hold) scope() string {
	if h.isPrefetch {
		return "prefetch for " + h.Job.Namespace
	}
	return "namespace " + h.Job.Namespace
}

// mayUseLocked is false for a withheld copy, unless the hold already has it.
func (h *hold) mayUseLocked(dir *directory) bool { return dir.withholds == 0 || h.pinned[dir.name] }

// refuseLocked tells a hold that there is no room. A pending one is dropped, so that two jobs never each hold half of
// what they need. A granted one stays, since a pod may be running on it, and so does a prefetch.
func (h *hold) refuseLocked(cause error) {
	switch {
	case h.isPrefetch:
		h.bindings[0].entry.failLocked(h.scope(), cause)
	case h.pinned == nil:
		h.dropLocked(cause)
	default:
		h.endCallsLocked(cause)
	}
}

// dropLocked forgets a hold that has no files.
func (h *hold) dropLocked(cause error) {
	if h.store.holds.byID[h.ID] == h {
		delete(h.store.holds.byID, h.ID)
	}
	h.unpinLocked()
	for _, b := range h.bindings {
		b.entry.removeHoldLocked(h)
	}
	h.endCallsLocked(cause)
}

func (h *hold) endCallsLocked(cause error) {
	h.refusals++
	h.refusal = cause
	h.store.wakeLocked()
}

func (h *hold) pinLocked(names []string) {
	if h.pinned == nil {
		h.pinned = set[string]{}
	}
	for _, name := range names {
		if !h.pinned[name] {
			h.pinned[name] = true
			h.store.holds.pins[name]++
		}
	}
}

func (h *hold) unpinLocked() {
	pins := h.store.holds.pins
	for name := range h.pinned {
		pins[name]--
		if pins[name] == 0 {
			delete(pins, name)
		}
	}
	h.pinned = nil
	h.store.deleter.retryLocked()
}

// addPrefetchLocked returns the entry's hold for prefetches, and makes it if there is none.
func (e *entry) addPrefetchLocked(spec content.Entry, retention time.Duration) *hold {
	if e.prefetch == nil {
		revision := content.Revision{Items: []content.Item{{Entry: spec}}, Retention: retention}
		e.prefetch = &hold{Hold: Hold{Revision: revision}, store: e.store, isPrefetch: true}
		e.prefetch.bindLocked(func(int, content.Item) (*entry, bool) { return e, false })
	} else if retention > e.retention {
		e.prefetch.Revision.Retention = retention
		e.addHoldLocked(e.prefetch)
	}
	return e.prefetch
}

// holdTable has the holds of volumes.
type holdTable struct {
	store *Store
	byID  map[string]*hold
	// pins counts the granted holds on each directory. It goes by name, so that it outlasts a disk being offline.
	pins map[string]int
	// fileLocks order the changes to each hold's record and views. An id's hash picks its lock.
	fileLocks [256]sync.Mutex
}

// withFiles runs work while no other call changes the files of the hold with this id.
func (t *holdTable) withFiles(id string, work func() error) error {
	return t.store.whileOpen(func() error {
		lock := &t.fileLocks[xxh3.HashString(id)%uint64(len(t.fileLocks))]
		lock.Lock()
		defer lock.Unlock()
		return work()
	})
}

// register finds or makes the hold for an Acquire. It replaces a hold that has the same id and another revision.
func (t *holdTable) register(asked Hold) (a *acquisition, err error) {
	s := t.store
	err = t.withFiles(asked.ID, func() (err error) {
		s.mu.Lock()
		defer s.unlock()
		h := t.byID[asked.ID]
		if h != nil && h.record != nil && !h.sameRevision(asked) {
			s.unlocked(func() { err = t.erase(asked.ID) })
			if err != nil {
				return fmt.Errorf("replace hold %q: %w", asked.ID, err)
			}
		}
		switch {
		case h == nil || !h.sameRevision(asked):
			h = t.replaceLocked(h, asked)
		case !h.sameTerms(asked):
			h.Hold = asked.clone()
			for _, b := range h.bindings {
				b.entry.addHoldLocked(h)
			}
		}
		a = &acquisition{hold: h, refusals: h.refusals}
		return nil
	})
	return a, err
}

// replaceLocked adds the new hold before it drops the old one, if any, so that the entries they share stay in use.
func (t *holdTable) replaceLocked(old *hold, asked Hold) *hold {
	h := &hold{Hold: asked.clone(), store: t.store}
	t.byID[h.ID] = h
	h.bindLocked(func(_ int, item content.Item) (*entry, bool) {
		if old != nil && old.byKey[item.Key] != nil && old.byKey[item.Key].entry.ready != nil {
			return old.byKey[item.Key].entry, old.byKey[item.Key].hit
		}
		e := t.store.entries.findLocked(item.Entry)
		return e, e.ready != nil
	})
	if old != nil {
		old.dropLocked(ErrReleased)
	}
	return h
}

// releaseIf releases a hold if due, which may do I/O, returns true.
func (t *holdTable) releaseIf(id string, due func(Hold) bool) error {
	return t.withFiles(id, func() error {
		var h *hold
		t.store.locked(func() { h = t.byID[id] })
		// Its terms and its record change only within withFiles.
		if h == nil || !due(h.Hold) {
			return nil
		}
		if h.record != nil {
			if err := t.erase(id); err != nil {
				return fmt.Errorf("release hold %q: %w", id, err)
			}
		}
		t.store.mu.Lock()
		defer t.store.unlock()
		if h.record == nil {
			for _, b := range h.bindings {
				b.entry.expectRetryLocked(h.Revision.Retention)
			}
		}
		h.dropLocked(ErrReleased)
		return nil
	})
}

// erase deletes a hold's views, and then its records. An offline disk is cleaned up when it returns.
func (t *holdTable) erase(id string) error {
	s := t.store
	var disks []*disk
	s.locked(func() { disks = onlineDisks(s.disks) })
	name := holdName(id)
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
