package revision

import (
	"sync"

	"k8s.io/utils/lru"
)

// memory holds the most recently used listings, within a budget of bytes. The newest stays even if it alone exceeds that.
type memory struct {
	mu       sync.Mutex
	listings *lru.Cache
	room     int
}

func newMemory(budget int) *memory {
	m := &memory{room: budget}
	m.listings = lru.NewWithEvictionFunc(0, func(_ lru.Key, packed any) { m.room += len(packed.([]byte)) })
	return m
}

func (m *memory) add(digest string, packed []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listings.Remove(digest)
	m.listings.Add(digest, packed)
	for m.room -= len(packed); m.room < 0 && m.listings.Len() > 1; {
		m.listings.RemoveOldest()
	}
}

func (m *memory) get(digest string) ([]byte, bool) {
	value, ok := m.listings.Get(digest)
	packed, _ := value.([]byte)
	return packed, ok
}
