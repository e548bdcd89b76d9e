package placement

import (
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"runtime"
	"sort"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	maxCachedDirectories = 32
	directoryTTL         = 10 * time.Minute
	failedLookupTTL      = 10 * time.Second
)

// directory treats a directory item's files as one stream, concatenated in path order, so that a split can be given as
// an offset into the directory. A large one is kept in temporary files.
type directory struct {
	// paths has all paths concatenated. bounds has two numbers for each file, and two more for the end: where its path
	// starts in paths, and where its bytes start in the stream.
	paths, bounds *spill.Buffer
}

const boundSize = 16

func newDirectory(dir *spill.Dir, blobs listing.Blobs) (*directory, error) {
	d := &directory{paths: dir.NewBuffer(), bounds: dir.NewBuffer()}
	// A reconcile may still use a directory that the cache has dropped, so the garbage collector closes its files.
	runtime.AddCleanup(d, (*spill.Buffer).Close, d.paths)
	runtime.AddCleanup(d, (*spill.Buffer).Close, d.bounds)
	var offset int64
	addBound := func() error {
		return binary.Write(d.bounds, binary.LittleEndian, []int64{d.paths.Size(), offset})
	}
	for blob, err := range blobs {
		if err == nil {
			err = addBound()
		}
		if err == nil {
			_, err = d.paths.Write([]byte(blob.Path))
		}
		if err != nil {
			return nil, err
		}
		offset += max(blob.Size, 0)
	}
	return d, addBound()
}

// file returns the path and the offset of the file at an index.
func (d *directory) file(index int) (path string, start int64, err error) {
	defer runtime.KeepAlive(d)
	var bounds [3]int64
	reader := io.NewSectionReader(d.bounds, int64(index)*boundSize, 2*boundSize)
	if err := binary.Read(reader, binary.LittleEndian, bounds[:]); err != nil {
		return "", 0, err
	}
	text := make([]byte, bounds[2]-bounds[0])
	_, err = d.paths.ReadAt(text, bounds[0])
	return string(text), bounds[1], err
}

// locate takes an offset into the subdirectory at path, and returns the file that contains it and the offset within
// that file. An offset past the end belongs to the last file. If path is not a subdirectory, it is treated as a file.
func (d *directory) locate(path string, offset int64) (_ string, _ int64, failure error) {
	file := func(index int) (string, int64) {
		path, start, err := d.file(index)
		failure = cmp.Or(failure, err)
		return path, start
	}
	count := int(d.bounds.Size()/boundSize) - 1
	firstFrom := func(least string) int {
		return sort.Search(count, func(i int) bool { path, _ := file(i); return path >= least })
	}
	first, end := 0, count
	if path != "" {
		first, end = firstFrom(path+"/"), firstFrom(path+string(rune('/'+1)))
	}
	if first == end {
		return path, offset, failure
	}
	_, base := file(first)
	past := sort.Search(end-first, func(i int) bool { _, start := file(first + i); return start-base > offset })
	found, start := file(first + max(past-1, 0))
	return found, offset - (start - base), failure
}

// directoryCache reads listings in the background, because a large one may have to be listed from its source again.
type directoryCache struct {
	access *revision.Access

	mu    sync.Mutex
	known *cache.LRUExpireCache
}

type lookup struct {
	directory *directory
	err       error
}

// get returns errNotCheckedYet until the listing has been read.
func (d *directoryCache) get(ctx context.Context, record *revision.Record, item *revision.Item) (*directory, error) {
	// The key has the namespace, so that one tenant's failure is not served to another.
	key := record.Namespace + "/" + item.Directory.Digest
	d.mu.Lock()
	defer d.mu.Unlock()
	if found, ok := d.known.Get(key); ok {
		return found.(lookup).directory, found.(lookup).err
	}
	d.known.Add(key, lookup{err: errNotCheckedYet}, directoryTTL)
	go func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), directoryTTL)
		defer cancel()
		if files, err := d.read(ctx, record, item); err != nil {
			d.known.Add(key, lookup{err: err}, failedLookupTTL)
		} else {
			d.known.Add(key, lookup{directory: files}, directoryTTL)
			// Get drops an expired element, which lets its temporary files be closed.
			time.AfterFunc(directoryTTL+time.Second, func() { d.known.Get(key) })
		}
	}()
	return nil, errNotCheckedYet
}

func (d *directoryCache) read(ctx context.Context, record *revision.Record, item *revision.Item) (*directory, error) {
	files, err := d.access.Listing(ctx, record, item)
	if err != nil {
		return nil, err
	}
	defer files.Close()
	return newDirectory(d.access.Spill(), files.Blobs())
}
