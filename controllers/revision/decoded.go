package revision

import (
	"sync"

	"k8s.io/utils/lru"
)

// decodedCacheBytes limits the total stored size of the cached records. Decoded, they take about twice that.
const decodedCacheBytes = 16 << 20

// decodedCache holds the most recently used records in decoded form, by the names of their objects.
type decodedCache struct {
	mu        sync.Mutex
	records   *lru.Cache
	bytesLeft int
}

type decodedRecord struct {
	record *Record
	size   int
}

func newDecodedCache(budget int) *decodedCache {
	c := &decodedCache{bytesLeft: budget}
	c.records = lru.NewWithEvictionFunc(0, func(_ lru.Key, value any) { c.bytesLeft += value.(decodedRecord).size })
	return c
}

func (c *decodedCache) add(name string, record *Record, size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.records.Remove(name)
	c.records.Add(name, decodedRecord{record, size})
	c.bytesLeft -= size
	for c.bytesLeft < 0 {
		c.records.RemoveOldest()
	}
}

// get returns nil if the record is not cached.
func (c *decodedCache) get(name string) *Record {
	value, _ := c.records.Get(name)
	found, _ := value.(decodedRecord)
	return found.record
}
