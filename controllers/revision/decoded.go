package revision

import (
	"sync"

	"k8s.io/utils/lru"
)

// decodedBytes bounds the stored size of the records that are kept decoded. They take about as much again in memory.
const decodedBytes = 16 << 20

// decodedCache keeps the most recently used records, by their objects' names.
type decodedCache struct {
	mu      sync.Mutex
	records *lru.Cache
	room    int
}

type decodedRecord struct {
	record *Record
	size   int
}

func newDecodedCache(budget int) *decodedCache {
	c := &decodedCache{room: budget}
	c.records = lru.NewWithEvictionFunc(0, func(_ lru.Key, value any) { c.room += value.(decodedRecord).size })
	return c
}

func (c *decodedCache) add(name string, record *Record, size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.records.Remove(name)
	c.records.Add(name, decodedRecord{record, size})
	c.room -= size
	for c.room < 0 {
		c.records.RemoveOldest()
	}
}

// get returns nil for a record that is not kept.
func (c *decodedCache) get(name string) *Record {
	value, _ := c.records.Get(name)
	found, _ := value.(decodedRecord)
	return found.record
}
