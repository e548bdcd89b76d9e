package fill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"math"
	"os"
	"path/filepath"
	"sync"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// filesAtOnce is how many of a directory's files are downloaded at once, unless there are connections for more.
	filesAtOnce = 64
	// journalFrom is the size from which a directory's file is worth resuming midway.
	journalFrom = 32 << 20
)

// tree is a directory being filled. Each step reads the listing anew, as that may not fit in memory.
type tree struct {
	*layout
	root *os.Root
	// files are the blobs that are served as they are, and count is their number.
	files listing.Blobs
	count int

	checkPredecessor  sync.Once
	predecessorIntact bool
}

// directory makes a directory. earlier is the path of the records of an earlier try.
func (l *layout) directory(ctx context.Context, blobs listing.Blobs, earlier string) error {
	needs, err := measure(ctx, blobs)
	if err != nil {
		return err
	}
	if err := l.room.grow(needs.bytes); err != nil {
		return err
	}
	if err := l.room.growInodes(int64(needs.files + needs.parents + needs.workFiles)); err != nil {
		return err
	}
	l.reserved()
	// What an earlier try has left is moved aside, so that nothing is in the tree unless it is wanted.
	data, earlierData := l.staging.DataPath(), filepath.Join(l.staging.ScratchDir(), "earlier")
	if err := os.RemoveAll(earlierData); err != nil {
		return err
	}
	if err := os.Rename(data, earlierData); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	root, err := openEmptyDirectory(data)
	if err != nil {
		return err
	}
	defer root.Close()
	t := &tree{layout: l, root: root, files: withoutLayers(blobs), count: needs.files}
	if err := errors.Join(t.reuse(ctx, earlierData, earlier), os.RemoveAll(earlierData)); err != nil {
		return err
	}
	if err := t.fetchRest(ctx); err != nil {
		return err
	}
	// Layers come last, so that no file is ever written where a layer may have put a link.
	return t.addLayers(ctx, needs.layers)
}

// directoryNeeds is what a directory takes on the disk.
type directoryNeeds struct {
	// parents counts the directories below the root.
	files, parents int
	// workFiles counts the journals, packed copies and lists that are written beside them.
	workFiles int
	bytes     int64
	// layers are the blobs to unpack. One that is listed twice counts once.
	layers []content.Blob
}

// measure also checks that the blobs can all be files below one root.
func measure(ctx context.Context, blobs listing.Blobs) (directoryNeeds, error) {
	needs := directoryNeeds{bytes: content.BlockSize}
	seenLayers := map[string]bool{}
	var previous string
	for pinned, err := range source.CheckListing(blobs) {
		if err := cmp.Or(err, context.Cause(ctx)); err != nil {
			return needs, err
		}
		if pinned.Size > math.MaxInt64/2-needs.bytes {
			return needs, fault.New(fault.TooLarge, "the directory lists more bytes than any disk holds: check the source")
		}
		needs.bytes += content.WholeBlocks(pinned.Size) + bookkeeping(pinned)
		if !pinned.Unpack {
			needs.files++
			if pinned.Size >= journalFrom {
				needs.workFiles++
			}
			for range listing.NewParents(previous, pinned.Path) {
				needs.parents++
				needs.bytes += content.BlockSize
			}
			previous = pinned.Path
		} else if !seenLayers[blob.FileKey(pinned)] {
			seenLayers[blob.FileKey(pinned)] = true
			needs.layers = append(needs.layers, pinned)
			needs.workFiles += 4 // They are its directory, packed copy, journal and list of members.
		}
	}
	return needs, nil
}

func withoutLayers(blobs listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		for file, err := range blobs {
			if !file.Unpack && !yield(file, err) {
				return
			}
		}
	}
}

// eachFile visits the files in order. newParents are the directories that no earlier file is in, outermost first.
func (t *tree) eachFile(
	ctx context.Context, visit func(index int, file content.Blob, newParents iter.Seq[string]) error,
) error {
	index, previous := 0, ""
	for file, err := range t.files {
		if err := cmp.Or(err, context.Cause(ctx)); err != nil {
			return err
		}
		if err := visit(index, file, listing.NewParents(previous, file.Path)); err != nil {
			return err
		}
		index, previous = index+1, file.Path
	}
	return nil
}

// fetchRest downloads the files that are not in place: in order, and at once those that a reader asks for.
func (t *tree) fetchRest(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	fetch := func(file File) {
		if _, err := t.file(ctx, t.root, file.Path, file.Blob); err != nil {
			cancel(fmt.Errorf("file %q: %w", file.Path, err))
			return
		}
		t.progress.setWhole(file.Index)
	}
	var early sync.WaitGroup
	t.progress.change(func() { t.progress.fetchEarly = func(file File) { early.Go(func() { fetch(file) }) } })
	if err := t.fetchInOrder(ctx, fetch); err != nil {
		cancel(err)
	}
	t.progress.change(func() { t.progress.fetchEarly = nil })
	early.Wait()
	return context.Cause(ctx)
}

// fetchInOrder has long-lived workers, since growing a new goroutine's stack costs more than a small file does.
func (t *tree) fetchInOrder(ctx context.Context, fetch func(File)) error {
	var running sync.WaitGroup
	defer running.Wait()
	queue := make(chan File, filesAtOnce)
	defer close(queue)
	work := func() {
		for file := range queue {
			if ctx.Err() == nil && t.progress.claim(file.Index) {
				fetch(file)
			}
		}
	}
	workers, files := 0, 0
	return t.eachFile(ctx, func(index int, pinned content.Blob, _ iter.Seq[string]) error {
		file := File{pinned, index}
		if t.progress.IsWhole(file) {
			return nil
		}
		// A worker spends some of its time on the disk, so there are more of them than connections.
		for files++; workers < min(files, max(filesAtOnce, t.downloader.Origin.Connections()*5/4)); workers++ {
			running.Go(work)
		}
		queue <- file
		return nil
	})
}
