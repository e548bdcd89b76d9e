package listing

import (
	"cmp"
	"container/heap"
	"context"
	"io"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	// batchBytes is how much a Sorter holds in memory. Each blob counts as blobBytes plus the length of its strings.
	batchBytes = 512 << 10
	blobBytes  = 96

	// mergeBudget is the memory that all merges in the process share. A merge takes mergeBytes, mostly for the
	// compressor that it feeds, plus runBytes for each run.
	mergeBudget = 64 << 20
	mergeBytes  = 3 << 20
	runBytes    = 2 * blockBytes
)

var mergeMemory = semaphore.NewWeighted(mergeBudget)

// compare defines the order of a listing. The digest breaks ties, because blobs that are unpacked may share a path.
func compare(a, b content.Blob) int {
	return cmp.Or(strings.Compare(a.Path, b.Path), strings.Compare(a.Digest, b.Digest))
}

// Sorter is an external merge sort of blobs. It is not safe for concurrent use.
type Sorter struct {
	count int
	batch []content.Blob
	bytes int

	// spilled holds sorted runs end to end, and starts has the offset of each.
	spilled *spill.Buffer
	starts  []int64
	// last is the last blob of the last run.
	last content.Blob
	// failed is set once a run may be incomplete.
	failed error
}

// NewSorter returns an empty Sorter, which the caller closes.
func NewSorter(dir *spill.Dir) *Sorter { return &Sorter{spilled: dir.NewBuffer()} }

// Len is how many blobs have been added.
func (s *Sorter) Len() int { return s.count }

// Close removes the temporary file.
func (s *Sorter) Close() { s.spilled.Close() }

// Add adds a blob. After an error, every later call returns that error.
func (s *Sorter) Add(blob content.Blob) error {
	if s.failed != nil {
		return s.failed
	}
	s.count++
	s.batch = append(s.batch, blob)
	s.bytes += blobBytes + len(blob.Path) + len(blob.Version) + len(blob.Digest) + len(blob.Checksum)
	if s.bytes < batchBytes {
		return nil
	}
	s.failed = s.spill()
	return s.failed
}

func (s *Sorter) spill() error {
	if len(s.batch) == 0 {
		return nil
	}
	slices.SortFunc(s.batch, compare)
	// Most sources list in order, and so make a single run.
	if len(s.starts) == 0 || compare(s.last, s.batch[0]) > 0 {
		s.starts = append(s.starts, s.spilled.Size())
	}
	if err := writeBlocks(s.spilled, s.batch); err != nil {
		return storageFault(err)
	}
	if s.spilled.Size() > MaxPacked {
		return errTooLong
	}
	s.last = s.batch[len(s.batch)-1]
	clear(s.batch)
	s.batch, s.bytes = s.batch[:0], 0
	return nil
}

// Unsorted yields the blobs in any order. Unlike Sorted, it takes none of the memory that merges share.
func (s *Sorter) Unsorted() Blobs {
	return func(yield func(content.Blob, error) bool) {
		if s.failed != nil {
			yield(content.Blob{}, s.failed)
			return
		}
		for run := (runReader{blocks: s.spilled.Reader()}); ; {
			more, err := run.advance()
			if err == nil && !more {
				break
			}
			if !yield(run.current, err) || err != nil {
				return
			}
		}
		Of(s.batch...)(yield)
	}
}

// Sorted yields the blobs in order. For a long list it waits for, and holds, part of mergeBudget, so the caller's loop
// should not wait for the network.
func (s *Sorter) Sorted(ctx context.Context) Blobs {
	return func(yield func(content.Blob, error) bool) {
		if len(s.starts) == 0 {
			slices.SortFunc(s.batch, compare)
			Of(s.batch...)(yield)
		} else if err := s.merge(ctx, yield); err != nil {
			yield(content.Blob{}, err)
		}
	}
}

func (s *Sorter) merge(ctx context.Context, yield func(content.Blob, error) bool) error {
	if s.failed == nil {
		s.failed = s.spill()
	}
	if s.failed != nil {
		return s.failed
	}
	s.batch = nil
	memory := min(int64(mergeBytes+runBytes*len(s.starts)), mergeBudget)
	if err := mergeMemory.Acquire(ctx, memory); err != nil {
		return err
	}
	defer mergeMemory.Release(memory)

	ends := append(slices.Clone(s.starts[1:]), s.spilled.Size())
	runs := make(runHeap, len(s.starts))
	for i, start := range s.starts {
		runs[i] = &runReader{blocks: io.NewSectionReader(s.spilled, start, ends[i]-start)}
		if _, err := runs[i].advance(); err != nil {
			return err
		}
	}
	heap.Init(&runs)
	for len(runs) > 0 && ctx.Err() == nil {
		if !yield(runs[0].current, nil) {
			return nil
		}
		if more, err := runs[0].advance(); err != nil {
			return err
		} else if more {
			heap.Fix(&runs, 0)
		} else {
			heap.Pop(&runs)
		}
	}
	return ctx.Err()
}

// runHeap is a min-heap of runs, ordered by their current blobs.
type runHeap []*runReader

func (h runHeap) Len() int           { return len(h) }
func (h runHeap) Less(i, j int) bool { return compare(h[i].current, h[j].current) < 0 }
func (h runHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *runHeap) Push(run any)      { *h = append(*h, run.(*runReader)) }

func (h *runHeap) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
