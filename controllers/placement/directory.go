package placement

import (
	"context"
	"slices"
	"sort"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

const (
	directoriesKept  = 32
	keepDirectory    = 10 * time.Minute
	keepFailedLookup = 10 * time.Second
)

// directory is a directory item's files, laid end to end in path order.
type directory struct {
	paths []string
	// starts has each file's offset.
	starts []int64
}

func newDirectory(blobs []content.Blob) *directory {
	d := &directory{paths: make([]string, len(blobs)), starts: make([]int64, len(blobs))}
	var offset int64
	for i, blob := range blobs {
		d.paths[i], d.starts[i] = blob.Path, offset
		offset += max(blob.Size, 0)
	}
	return d
}

// locate returns the file that an offset into the subdirectory at path falls in, and the offset in that file.
// The last file takes what is past the end. A path that is no subdirectory is taken for a file.
func (d *directory) locate(path string, offset int64) (string, int64) {
	first, end := 0, len(d.paths)
	if path != "" {
		first, _ = slices.BinarySearch(d.paths, path+"/")
		end, _ = slices.BinarySearch(d.paths, path+string(rune('/'+1)))
	}
	if first == end {
		return path, offset
	}
	start := func(i int) int64 { return d.starts[first+i] - d.starts[first] }
	i := sort.Search(end-first, func(i int) bool { return start(i) > offset }) - 1
	return d.paths[first+i], offset - start(i)
}

// directories reads listings in the background, since a large one may have to come from its source again.
type directories struct {
	access *revision.Access

	mu    sync.Mutex
	known *cache.LRUExpireCache
}

type lookup struct {
	directory *directory
	err       error
}

// get returns errNotYet until the listing has been read.
func (d *directories) get(ctx context.Context, record *revision.Record, item *revision.Item) (*directory, error) {
	key := record.Namespace + "/" + item.Directory.Digest // one tenant's failure is not another's
	d.mu.Lock()
	defer d.mu.Unlock()
	if found, ok := d.known.Get(key); ok {
		return found.(lookup).directory, found.(lookup).err
	}
	d.known.Add(key, lookup{err: errNotYet}, keepDirectory)
	go func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), keepDirectory)
		defer cancel()
		if blobs, err := d.read(ctx, record, item); err != nil {
			d.known.Add(key, lookup{err: err}, keepFailedLookup)
		} else {
			d.known.Add(key, lookup{directory: newDirectory(blobs)}, keepDirectory)
		}
	}()
	return nil, errNotYet
}

func (d *directories) read(ctx context.Context, record *revision.Record, item *revision.Item) ([]content.Blob, error) {
	access, err := d.access.To(ctx, record, item)
	if err != nil {
		return nil, err
	}
	return listing.Unpack(access.Listing)
}
