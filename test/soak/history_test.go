//go:build soak

package soak

import (
	"slices"
	"sync"
	"time"
)

// history is an item's versions, oldest first. It is safe for concurrent use.
type history struct {
	mu sync.Mutex
	// digests has "" where the item had vanished.
	digests []string
	// settled has the time by which each was surely the current one. The newest may have none yet.
	settled []time.Time
}

// announce comes before the source shows a version.
func (h *history) announce(digest string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.digests = append(h.digests, digest)
}

// settle comes after.
func (h *history) settle() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for len(h.settled) < len(h.digests) {
		h.settled = append(h.settled, time.Now())
	}
}

// since returns the version that was current at a time, and all later ones.
func (h *history) since(at time.Time) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	later, _ := slices.BinarySearchFunc(h.settled, at, time.Time.Compare)
	return slices.Clone(h.digests[max(later-1, 0):])
}
