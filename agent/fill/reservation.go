package fill

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
)

// reservation adds up what the parts of a fill take, since Staging wants a total. It is safe for concurrent use.
type reservation struct {
	staging Staging
	// unpackedInodes counts the files, directories and links that come from archives.
	unpackedInodes atomic.Int64

	mu            sync.Mutex
	bytes, inodes int64
	// packed has the size of each packed layer, by path. One is deleted if the fill would not fit with it.
	packed map[string]int64
}

func (r *reservation) addPacked(path string, bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.packed == nil {
		r.packed = map[string]int64{}
	}
	r.packed[path] = bytes
}

func (r *reservation) grow(bytes int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for path, size := range r.packed {
		if r.staging.Fits(r.bytes + bytes) {
			break
		}
		if err := os.RemoveAll(path); err != nil {
			return err
		}
		r.bytes -= size
		delete(r.packed, path)
	}
	r.bytes += bytes
	return r.staging.Reserve(r.bytes)
}

// release makes bytes that were deleted available to grow.
func (r *reservation) release(bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.bytes -= bytes
}

func (r *reservation) growInodes(count int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.inodes += count
	return r.staging.ReserveInodes(r.inodes)
}

// growUnpacked reserves inodes for the members of an archive, and room for their hashes: in the manifest, and
// in a temporary index.
func (r *reservation) growUnpacked(count int64) error {
	const perLine = 400
	r.unpackedInodes.Add(count)
	return errors.Join(r.growInodes(count), r.grow(count*perLine))
}

// bookkeeping estimates a blob's share of the records, the manifest, the journal and the temporary indexes.
func bookkeeping(pinned content.Blob) int64 {
	const perBlob, perPiece = 768, 512
	text := int64(len(pinned.Path) + len(pinned.Version) + len(pinned.Digest) + len(pinned.Checksum))
	return perBlob + 4*text + perPiece*(max(pinned.Size, 0)/blob.PieceSize)
}
