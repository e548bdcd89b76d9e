package revision

import (
	"sync"

	"k8s.io/utils/lru"

	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// listingDiskLimit limits a replica's temporary files, which hold the listings that are being built or are cached. The
// chart's emptyDir is a little larger.
const listingDiskLimit = 4 << 30

// listingCache holds, in files, the listings that are too large for the API server. When the directory is full, it
// evicts the least recently used.
type listingCache struct {
	dir *spill.Dir
	// mu keeps a listing from being evicted and closed between its lookup and its Share.
	mu       sync.Mutex
	byDigest *lru.Cache
}

// newListingCache returns a cache that takes at most limit bytes in a directory.
func newListingCache(path string, limit int64) *listingCache {
	dir := spill.NewDir(path, limit)
	l := &listingCache{dir: dir}
	l.byDigest = lru.NewWithEvictionFunc(0, func(_ lru.Key, files any) { files.(*listing.Listing).Close() })
	dir.Reclaim = l.evict
	return l
}

// add caches a listing if it is in a file. The caller must still close it.
func (l *listingCache) add(files *listing.Listing) {
	if _, inMemory := files.Bytes(); inMemory {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, known := l.byDigest.Get(files.Digest); !known {
		l.byDigest.Add(files.Digest, files.Share())
	}
}

// get returns a listing that the caller closes, or nil.
func (l *listingCache) get(digest string) *listing.Listing {
	l.mu.Lock()
	defer l.mu.Unlock()
	if files, ok := l.byDigest.Get(digest); ok {
		return files.(*listing.Listing).Share()
	}
	return nil
}

func (l *listingCache) evict() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byDigest.Len() == 0 {
		return false
	}
	l.byDigest.RemoveOldest()
	return true
}
