package source

import (
	"maps"
	"slices"
	"sync"

	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// cacheBytes bounds all caches of a process together. Each value is charged cacheOverhead beside its length.
	cacheBytes    = 32 << 20
	cacheOverhead = 256
	// MaxCachedBytes is the length of the longest value that a Cache keeps.
	MaxCachedBytes = 8 << 20
)

// Cache keeps a server's answers between checks, so that a check does not spend the user's rate limit on them again.
// A cached answer proves no access: each check must still ask the server something. It is safe for concurrent use.
type Cache struct {
	scope content.Key
	store *cacheStore
}

// NewCache returns the cache of one namespace, Secret and server. No other sees its values, because one name may lead
// each namespace to another server, and a tenant's own server could claim the digest of another tenant's manifest.
func NewCache(config Config, server string) Cache {
	var namespace string
	if config.Network.tenant != nil {
		namespace = config.Network.tenant.Namespace
	}
	scope := []string{namespace, server}
	for _, key := range slices.Sorted(maps.Keys(config.Secret)) {
		scope = append(scope, key, string(config.Secret[key]))
	}
	return Cache{scope: content.KeyOf(scope...), store: processCache}
}

// Get returns the value of a key. The caller must not change it.
func (c Cache) Get(key string) (value []byte, ok bool) {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	found, ok := c.store.values.Get(content.KeyOf(string(c.scope), key))
	value, _ = found.([]byte)
	return value, ok
}

// Put stores a copy of value, and evicts the least recently used values to make room for it.
func (c Cache) Put(key string, value []byte) {
	if len(value) > MaxCachedBytes {
		return
	}
	scoped, store := content.KeyOf(string(c.scope), key), c.store
	store.mu.Lock()
	defer store.mu.Unlock()
	store.values.Remove(scoped)
	store.values.Add(scoped, slices.Clone(value))
	store.bytes += len(value) + cacheOverhead
	for store.bytes > cacheBytes {
		store.values.RemoveOldest()
	}
}

// processCache outlives the sources, of which each check makes new ones.
var processCache = newCacheStore()

type cacheStore struct {
	mu     sync.Mutex
	values *lru.Cache
	bytes  int
}

func newCacheStore() *cacheStore {
	store := &cacheStore{}
	store.values = lru.NewWithEvictionFunc(0, func(_ lru.Key, value any) {
		store.bytes -= len(value.([]byte)) + cacheOverhead
	})
	return store
}
