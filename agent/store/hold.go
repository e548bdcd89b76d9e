package store

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
)

// Hold keeps a revision's entries on the node.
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

// hold is a Hold's state. Another revision under the same id is another hold.
type hold struct {
	Hold
	// prefetch is set for the hold of a Keep, which only its slot knows.
	prefetch bool
	// prefetchedFor is the namespace of the last Keep.
	prefetchedFor string
	// wants has one member for each distinct key, in the items' order.
	wants []*want
	byKey map[content.Key]*want
	// record is nil until the hold is granted. pinned is set from just before that.
	record *record
	pinned set[string]
	// refusal is replaced to end the Acquire calls that wait.
	refusal *refusal
	wake    signal
}

type refusal struct{ err error }

// want ties an item to the slot that serves it: its own, or one with the same digest.
type want struct {
	item content.Item
	slot *slot
	hit  bool
}

// turn orders the calls for one hold's id, which write its record and view.
type turn struct {
	sync.Mutex
	users int
}

// withTurn runs work while no other call changes the hold's files.
func (s *Store) withTurn(id string, work func() error) error {
	if !s.enter() {
		return ErrClosed
	}
	defer s.workers.Done()
	s.mu.Lock()
	t := s.turns[id]
	if t == nil {
		t = &turn{}
		s.turns[id] = t
	}
	t.users++
	s.unlock()

	t.Lock()
	defer func() {
		t.Unlock()
		s.mu.Lock()
		defer s.unlock()
		if t.users--; t.users == 0 {
			delete(s.turns, id)
		}
	}()
	return work()
}

// Held returns a hold that has been granted, by this process or an earlier one.
func (s *Store) Held(id string) (Hold, bool) {
	s.mu.Lock()
	defer s.unlock()
	if h := s.holds[id]; h != nil && h.record != nil {
		return h.clone(), true
	}
	return Hold{}, false
}

// Holds returns the pending and the granted holds, sorted by id.
func (s *Store) Holds() []Hold {
	s.mu.Lock()
	defer s.unlock()
	holds := make([]Hold, 0, len(s.holds))
	for h := range maps.Values(s.holds) {
		holds = append(holds, h.clone())
	}
	slices.SortFunc(holds, func(a, b Hold) int { return strings.Compare(a.ID, b.ID) })
	return holds
}

// Release ends a hold and deletes its views, in which nothing may be mounted any more. An unknown id is no error.
// The downloads of a pending hold go on for its retention. After an error the hold stays, and Release can be repeated.
func (s *Store) Release(id string) error {
	return s.releaseIf(id, func(Hold) bool { return true })
}

func (s *Store) releaseIf(id string, due func(Hold) bool) error {
	return s.withTurn(id, func() error {
		s.mu.Lock()
		h := s.holds[id]
		if h == nil {
			s.unlock()
			return nil
		}
		terms, granted := h.Hold, h.record != nil
		s.unlock()
		if !due(terms) {
			return nil
		}
		if granted {
			if err := s.erase(id); err != nil {
				return fmt.Errorf("release hold %q: %w", id, err)
			}
		}
		s.mu.Lock()
		defer s.unlock()
		if !granted {
			s.expectRetryLocked(h)
		}
		s.dropLocked(h, ErrReleased)
		return nil
	})
}

// register finds or makes the hold for an Acquire. The caller has the id's turn.
func (s *Store) register(asked Hold) (*hold, *refusal, error) {
	s.mu.Lock()
	old := s.holds[asked.ID]
	if old != nil && old.sameRevision(asked) {
		defer s.unlock()
		if !old.sameTerms(asked) {
			old.Hold = asked.clone()
			for _, w := range old.wants {
				s.joinLocked(old, w.slot)
			}
		}
		return old, old.refusal, nil
	}
	if old != nil && old.record != nil {
		s.unlock()
		if err := s.erase(asked.ID); err != nil {
			return nil, nil, fmt.Errorf("replace hold %q: %w", asked.ID, err)
		}
		s.mu.Lock()
	}
	defer s.unlock()
	h := s.addHoldLocked(asked.clone(), func(_ int, item content.Item) (*slot, bool) {
		if old != nil && old.byKey[item.Key] != nil && old.byKey[item.Key].slot.ready != nil {
			return old.byKey[item.Key].slot, old.byKey[item.Key].hit
		}
		sl := s.findLocked(item.Entry)
		return sl, sl.ready != nil
	})
	if old != nil {
		s.dropLocked(old, ErrReleased)
	}
	return h, nil, nil
}

// addHoldLocked makes a hold. find gives an item's slot, and whether it is a hit.
func (s *Store) addHoldLocked(terms Hold, find func(int, content.Item) (*slot, bool)) *hold {
	h := &hold{Hold: terms, byKey: map[content.Key]*want{}}
	for i, item := range terms.Revision.Items {
		if h.byKey[item.Key] == nil {
			w := &want{item: item}
			w.slot, w.hit = find(i, item)
			h.wants, h.byKey[item.Key] = append(h.wants, w), w
			s.joinLocked(h, w.slot)
		}
	}
	s.holds[terms.ID] = h
	return h
}

// findLocked returns the slot that should serve an entry: its own if that is ready, else a ready one with its digest, else its own.
func (s *Store) findLocked(wanted content.Entry) *slot {
	if own := s.slots[wanted.Key]; own != nil && own.ready != nil {
		return own
	}
	var twin *entry
	for e := range s.byDigest[wanted.DigestKey] {
		if e.serves(wanted) && (twin == nil || e.name < twin.name) {
			twin = e
		}
	}
	if twin != nil {
		return twin.slot
	}
	return s.slotLocked(wanted)
}

// refindLocked looks again for a want that has neither an entry nor a fill.
func (s *Store) refindLocked(h *hold, w *want) {
	before := w.slot
	if w.slot = s.findLocked(w.item.Entry); w.slot == before {
		return
	}
	s.joinLocked(h, w.slot)
	if !slices.ContainsFunc(h.wants, func(other *want) bool { return other.slot == before }) {
		s.partLocked(h, before)
	}
}

func (s *Store) joinLocked(h *hold, sl *slot) {
	if len(sl.holds) == 0 {
		sl.retention, sl.earlier = 0, usage{}
		if sl.ready != nil && sl.expiry.After(s.config.Now()) {
			sl.earlier = usage{sl.lastUse, sl.expiry}
		}
	}
	sl.holds[h], sl.lastUse = struct{}{}, s.config.Now()
	sl.retention = max(sl.retention, h.Revision.Retention)
	s.noteUsageLocked(sl)
	s.reportLocked(sl)
}

func (s *Store) partLocked(h *hold, sl *slot) {
	if _, joined := sl.holds[h]; !joined {
		return
	}
	delete(sl.holds, h)
	sl.lastUse = s.config.Now()
	if len(sl.holds) == 0 {
		sl.expiry = sl.lastUse.Add(max(sl.retention, sl.earlier.expiry.Sub(sl.lastUse)))
		if !sl.retryUntil.After(sl.lastUse) {
			sl.retryUntil = time.Time{}
		}
		if sl.ready == nil {
			s.leaveUnfinishedLocked(sl)
		}
		s.purgeIfDueLocked(sl)
	}
	s.noteUsageLocked(sl)
	s.reportLocked(sl)
}

// dropLocked forgets a hold that has no files, and ends the calls that wait for it with cause.
func (s *Store) dropLocked(h *hold, cause error) {
	if s.holds[h.ID] == h {
		delete(s.holds, h.ID)
	}
	for name := range h.pinned {
		s.unpinLocked(name)
	}
	h.pinned = nil
	for _, w := range h.wants {
		s.partLocked(h, w.slot)
	}
	h.refusal = &refusal{cause}
	h.wake.fire()
}

// refuseLocked answers a hold for which there is no room. A pending one is dropped, so that two jobs never each hold half.
// A granted one stays, since a pod may be running on it. So does a prefetch's, which then holds nothing.
func (s *Store) refuseLocked(h *hold, cause error) {
	if h.prefetch {
		s.rememberLocked(h.wants[0].slot, h.scope(), cause)
		return
	}
	if h.pinned == nil {
		s.dropLocked(h, cause)
		return
	}
	h.refusal = &refusal{cause}
	h.wake.fire()
}

func (s *Store) pinLocked(h *hold, names []string) {
	if h.pinned == nil {
		h.pinned = set[string]{}
	}
	for _, name := range names {
		if _, pinned := h.pinned[name]; !pinned {
			h.pinned[name] = struct{}{}
			s.pins[name]++
		}
	}
}
