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

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/spill"
)

const (
	// directoryConnections bounds both the files in flight and the connections of all their ranges.
	directoryConnections = 64
	// journalFrom is the size from which a directory's file is worth resuming midway.
	journalFrom = 32 << 20
)

// tree is a directory being filled. Each step reads the listing anew, as that may not fit in memory.
type tree struct {
	*filler
	root *os.Root
	// files are the blobs that are served as they are.
	files    listing.Blobs
	receipts *receiptWriter
	// have marks the files that need no fetching.
	have []bool
	// byPath indexes the files and their parents. It is built only if there is something to reuse.
	byPath *spill.Map
}

func (f *filler) directory(ctx context.Context, blobs listing.Blobs) (err error) {
	needs, err := measure(ctx, blobs)
	if err != nil {
		return err
	}
	if err := f.space.grow(needs.bytes); err != nil {
		return err
	}
	if err := f.space.growInodes(int64(needs.files + needs.parents + needs.workFiles)); err != nil {
		return err
	}
	if err := makeDataDirectory(f.staging.DataPath()); err != nil {
		return err
	}
	t := &tree{filler: f, files: withoutLayers(blobs), have: make([]bool, needs.files)}
	defer t.dropIndex()
	if t.root, err = os.OpenRoot(f.staging.DataPath()); err != nil {
		return err
	}
	defer t.root.Close()

	earlier := filepath.Join(f.staging.ScratchDir(), receiptsName)
	if err := os.Rename(filepath.Join(f.staging.MetaDir(), receiptsName), earlier); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if t.receipts, err = createReceipts(f.staging.MetaDir()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.receipts.close()) }()

	if err := t.keepFinished(ctx, earlier); err != nil {
		return err
	}
	if err := t.prune(ctx, "."); err != nil {
		return err
	}
	if needs.parents > 0 {
		if err := t.makeParents(ctx); err != nil {
			return err
		}
	}
	if err := t.linkUnchanged(ctx); err != nil {
		return err
	}
	t.dropIndex()
	if err := t.fetchRest(ctx); err != nil {
		return err
	}
	// Last, so that no file is ever written where a layer may have put a link.
	return t.addLayers(ctx, needs.layers)
}

// directoryNeeds is what a directory's listing comes to.
type directoryNeeds struct {
	// parents counts the directories below the root.
	files, parents int
	// workFiles counts the journals, spools and lists that are written beside them.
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
	for blob, err := range source.CheckListing(blobs) {
		if err := cmp.Or(err, context.Cause(ctx)); err != nil {
			return needs, err
		}
		if blob.Size > math.MaxInt64/2-needs.bytes {
			return needs, fault.New(fault.TooLarge, "the directory lists more bytes than any disk holds: check the source")
		}
		needs.bytes += content.WholeBlocks(blob.Size) + bookkeeping(blob) + indexBytes(blob)
		if !blob.Unpack {
			needs.files++
			if blob.Size >= journalFrom {
				needs.workFiles++
			}
			for range listing.NewParents(previous, blob.Path) {
				needs.parents++
				needs.bytes += content.BlockSize
			}
			previous = blob.Path
		} else if !seenLayers[blobKey(blob)] {
			seenLayers[blobKey(blob)] = true
			needs.layers = append(needs.layers, blob)
			needs.workFiles += 4 // its directory, spool, journal and list of members
		}
	}
	return needs, nil
}

func withoutLayers(blobs listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		for blob, err := range blobs {
			if !blob.Unpack && !yield(blob, err) {
				return
			}
		}
	}
}

// eachFile visits the files in order. newParents are the directories that no earlier file is in, outermost first.
func (t *tree) eachFile(ctx context.Context, visit func(index int, file content.Blob, newParents iter.Seq[string]) error) error {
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

func (t *tree) makeParents(ctx context.Context) error {
	return t.eachFile(ctx, func(_ int, _ content.Blob, newParents iter.Seq[string]) error {
		for dir := range newParents {
			if err := t.root.Mkdir(dir, content.DirectoryMode); err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
			if err := t.root.Chmod(dir, content.DirectoryMode); err != nil {
				return err
			}
		}
		return nil
	})
}

func (t *tree) fetchRest(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	missing := make(chan content.Blob, directoryConnections)
	group.Go(func() error {
		defer close(missing)
		return t.eachFile(ctx, func(index int, file content.Blob, _ iter.Seq[string]) error {
			if t.have[index] {
				return nil
			}
			select {
			case missing <- file:
				return nil
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		})
	})
	for range min(directoryConnections, len(t.have)) {
		group.Go(func() error {
			for file := range missing {
				if err := t.fetchBlob(ctx, file); err != nil {
					return fmt.Errorf("file %q: %w", file.Path, err)
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (t *tree) fetchBlob(ctx context.Context, blob content.Blob) error {
	wanted, err := checksumsOf("", blob)
	if err != nil {
		return err
	}
	var journal string
	if blob.Size >= journalFrom {
		journal = t.journalPath(blob)
	}
	result, err := t.fetchFile(ctx, t.root, blob.Path, blob, wanted, journal)
	if err != nil {
		return t.dropIfWrong(err, filepath.Join(t.root.Name(), blob.Path), blob)
	}
	return t.record(t.receipts, blob, result)
}
