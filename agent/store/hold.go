package store

import (
	"cmp"
	"fmt"
	"iter"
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
// The entry of a Streaming item need only be readable.
type Hold struct {
	// ID is a volume's id. It may be any text.
	ID  string      `json:"id"`
	Job content.Job `json:"job,omitzero"`
	// Anchor is a path: the hold is valid while that exists. Without one, the hold lasts until Release.
	Anchor   string           `json:"anchor,omitempty"`
	Revision content.Revision `json:"revision"`
	// Claim is the pod in whose name a running pod's bytes are fetched.
	Claim brokerapi.Claim `json:"claim,omitzero"`
	// Alongside has the sizes of the entries of the pod's other volumes. The quota must have room for those too, or two
	// pods could each get one volume and wait for the other for ever.
	Alongside map[content.Key]int64 `json:"-"`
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
	return sortedHolds(maps.Values(s.holds.byID), true)
}

// Holders returns the granted holds that have an entry, sorted by id. That includes those that found it by its digest,
// and those whose copy of it is withheld or quarantined.
func (s *Store) Holders(key content.Key) (holders []Hold) {
	s.entries.with(key, func(e *entry) { holders = sortedHolds(maps.Keys(e.holds), false) })
	return holders
}

func sortedHolds(holds iter.Seq[*hold], pendingToo bool) (sorted []Hold) {
	for h := range holds {
		if pendingToo || h.record != nil {
			sorted = append(sorted, h.clone())
		}
	}
	slices.SortFunc(sorted, func(a, b Hold) int { return strings.Compare(a.ID, b.ID) })
	return sorted
}

// Release ends a hold and deletes its views, in which nothing may be mounted any more. An unknown id is no error.
// The hold's unfinished downloads go on for its retention. After an error the hold stays, and Release can be repeated.
func (s *Store) Release(id string) error {
	return s.holds.releaseIf(id, func(Hold) bool { return true })
}

// hold is the state of a Hold or of a prefetch. Another revision under the same id is another hold.
type hold struct {
	Hold
	store *Store
	// bindings has one member for each item.
	bindings []*binding
	// record is nil until the hold is granted. pinned has the names of its directories from just before that.
	record *record
	pinned []string
	// refusal receives the error that ends the calls which are waiting for the hold. Later calls get a new one.
	refusal *error
}

// binding ties an item to the entry that serves it: its own, or one with the same digest.
type binding struct {
	item  content.Item
	entry *entry
	hit   bool
}

// isPrefetch reports whether the hold has one item and no files. Only its entry refers to such a hold.
func (h *hold) isPrefetch() bool { return h.ID == "" }

// granted is also true while the first record is being written.
func (h *hold) granted() bool { return h.record != nil || len(h.pinned) > 0 }

func (h *hold) bindLocked(item content.Item, e *entry, hit bool) {
	h.bindings = append(h.bindings, &binding{item, e, hit})
	e.itemName = cmp.Or(item.Name, e.itemName)
	e.addHoldLocked(h)
}

// rebindLocked looks again for the best entry for an item, because entries with its digest come and go.
// Another entry may have another size, so it can fail with QuotaExceeded.
func (h *hold) rebindLocked(b *binding) error {
	before, held := b.entry, h.store.accounts.sums[h.Job.Namespace].Pods
	b.entry = h.store.entries.findLocked(b.item.Entry)
	if b.entry == before {
		return nil
	}
	b.entry.addHoldLocked(h)
	if !slices.ContainsFunc(h.bindings, func(other *binding) bool { return other.entry == before }) {
		before.removeHoldLocked(h)
	}
	return h.admitLocked(held)
}

// scope names the holds that share this one's credentials, and so its failures.
func (h *hold) scope() string {
	if h.isPrefetch() {
		return "prefetch for " + h.Job.Namespace
	}
	return "namespace " + h.Job.Namespace
}

// mayUseLocked is false for a copy that is out of service, and for a withheld one unless the hold already has it.
func (h *hold) mayUseLocked(dir *directory) bool {
	return dir.entry != nil && (dir.withholds == 0 || slices.Contains(h.pinned, dir.name))
}

// refuseLocked tells a hold that there is no room. A pending one is dropped, so that two jobs never each hold half of
// what they need. A granted one stays, since a pod may be running on it, and so does a prefetch.
func (h *hold) refuseLocked(cause error) {
	switch {
	case h.isPrefetch():
		h.bindings[0].entry.failLocked(h.scope(), cause)
	case h.granted():
		h.endCallsLocked(cause)
	default:
		h.dropLocked(cause)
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
	*h.refusal = cause
	h.refusal = new(error)
	h.store.wakeLocked()
}

func (h *hold) pinLocked(names []string) {
	for _, name := range names {
		if !slices.Contains(h.pinned, name) {
			h.pinned = append(h.pinned, name)
			h.store.holds.pins[name]++
		}
	}
}

func (h *hold) unpinLocked() {
	pins := h.store.holds.pins
	for _, name := range h.pinned {
		pins[name]--
		if pins[name] == 0 {
			delete(pins, name)
		}
	}
	h.pinned = nil
	h.store.allocator.retryDeletionsLocked()
}

// addPrefetchLocked returns the entry's hold for prefetches, and makes it if there is none.
func (e *entry) addPrefetchLocked(spec content.Entry, retention time.Duration) *hold {
	if e.prefetch == nil {
		e.prefetch = &hold{Hold: Hold{Revision: content.Revision{Retention: retention}}, store: e.store, refusal: new(error)}
		e.prefetch.bindLocked(content.Item{Entry: spec}, e, false)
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

// withFiles runs work under the store's mutex. While work releases that, no other call changes the files of the hold
// with this id. work is given the hold, or nil.
func (t *holdTable) withFiles(id string, work func(*hold) error) error {
	return t.store.whileOpen(func() error {
		lock := &t.fileLocks[xxh3.HashString(id)%uint64(len(t.fileLocks))]
		lock.Lock()
		defer lock.Unlock()
		t.store.mu.Lock()
		defer t.store.unlock()
		return work(t.byID[id])
	})
}

// registerLocked finds or makes the hold for an Acquire. It replaces an old hold that has another revision.
func (t *holdTable) registerLocked(old *hold, asked Hold) (*hold, error) {
	if old != nil && old.sameRevision(asked) {
		if !old.sameTerms(asked) {
			old.Hold = asked.clone()
			for _, b := range old.bindings {
				b.entry.addHoldLocked(old)
			}
		}
		return old, nil
	}
	if old != nil {
		if err := old.eraseLocked(); err != nil {
			return nil, fmt.Errorf("replace hold %q: %w", asked.ID, err)
		}
		defer old.dropLocked(ErrReleased) // It goes last, so that the entries which both holds have stay in use.
	}
	h := &hold{Hold: asked.clone(), store: t.store, refusal: new(error)}
	t.byID[h.ID] = h
	for _, item := range h.Revision.Items {
		e := t.store.entries.findLocked(item.Entry)
		// What this volume has caused to be fetched is no hit for it.
		fetched := old != nil && slices.ContainsFunc(old.bindings, func(b *binding) bool { return b.entry == e && !b.hit })
		h.bindLocked(item, e, e.ready != nil && !fetched)
	}
	return h, nil
}

// releaseIf releases a hold if due, which may do I/O, returns true.
func (t *holdTable) releaseIf(id string, due func(Hold) bool) error {
	return t.withFiles(id, func(h *hold) error {
		var release bool
		t.store.unlocked(func() { release = h != nil && due(h.Hold) })
		if !release {
			return nil
		}
		if err := h.eraseLocked(); err != nil {
			return fmt.Errorf("release hold %q: %w", id, err)
		}
		for _, b := range h.bindings {
			if h.record == nil || b.item.Streaming && b.entry.ready == nil {
				b.entry.expectRetryLocked(h.Revision.Retention)
			}
		}
		h.dropLocked(ErrReleased)
		return nil
	})
}
