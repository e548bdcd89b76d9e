package fill

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// directoryConnections bounds both the files in flight and the connections of all their ranges.
	directoryConnections = 64
	// journalFrom is the size from which a directory's file is worth resuming midway.
	journalFrom = 32 << 20
)

// tree is a directory being filled.
type tree struct {
	*filler
	root *os.Root
	// blobs are those that are served as they are.
	blobs    []content.Blob
	receipts *receiptWriter
	// have marks the blobs that need no fetching.
	have []bool
	// byPath indexes blobs. It is built only if there is something to reuse.
	byPath map[string]int
}

func (f *filler) directory(ctx context.Context, blobs []content.Blob) (err error) {
	if err := source.CheckListing(blobs); err != nil {
		return err
	}
	files, layers := splitLayers(blobs)
	parents := parentsOf(files)
	size, err := diskSize(blobs, len(parents))
	if err != nil {
		return err
	}
	if err := f.space.grow(size); err != nil {
		return err
	}
	if err := makeDataDirectory(f.staging.DataPath()); err != nil {
		return err
	}
	t := &tree{filler: f, blobs: files, have: make([]bool, len(files))}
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
	if err := t.prune(".", parents); err != nil {
		return err
	}
	if err := t.makeParents(ctx, parents); err != nil {
		return err
	}
	if err := t.linkUnchanged(ctx); err != nil {
		return err
	}
	t.byPath = nil
	if err := t.fetchRest(ctx); err != nil {
		return err
	}
	// Last, so that no file is ever written where a layer may have put a link.
	return t.addLayers(ctx, layers)
}

// parentsOf returns every directory that blobs need, below the root.
func parentsOf(blobs []content.Blob) map[string]bool {
	parents := map[string]bool{}
	for _, blob := range blobs {
		for dir := path.Dir(blob.Path); dir != "." && !parents[dir]; dir = path.Dir(dir) {
			parents[dir] = true
		}
	}
	return parents
}

func diskSize(blobs []content.Blob, parents int) (int64, error) {
	size := int64(parents+1) * content.BlockSize
	for _, blob := range blobs {
		if blob.Size > math.MaxInt64/2-size {
			return 0, fault.New(fault.TooLarge, "the directory lists more bytes than any disk holds: check the source")
		}
		size += content.WholeBlocks(blob.Size) + bookkeeping(blob)
	}
	return size, nil
}

func (t *tree) makeParents(ctx context.Context, parents map[string]bool) error {
	for _, dir := range slices.Sorted(maps.Keys(parents)) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := t.root.Mkdir(dir, content.DirectoryMode); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := t.root.Chmod(dir, content.DirectoryMode); err != nil {
			return err
		}
	}
	return nil
}

func (t *tree) fetchRest(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for range min(directoryConnections, len(t.blobs)) {
		group.Go(func() error {
			for next := taken.Add(1) - 1; next < int64(len(t.blobs)); next = taken.Add(1) - 1 {
				if t.have[next] {
					continue
				}
				if err := t.fetchBlob(ctx, t.blobs[next]); err != nil {
					return fmt.Errorf("file %q: %w", t.blobs[next].Path, err)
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
