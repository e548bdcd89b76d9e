package fill

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// layersAtOnce bounds the packed copies on disk, and the unpackers in memory.
const layersAtOnce = 8

// childrenAtOnce is how many of a directory's names are read into memory.
const childrenAtOnce = 1024

func (t *tree) layerPath(layer content.Blob) string {
	return filepath.Join(t.staging.ScratchDir(), "layer-"+blob.FileKey(layer))
}

// addLayers builds each layer in a directory of its own, so that it cannot write through the links of another.
// It then moves the layers into the tree, in order.
func (t *tree) addLayers(ctx context.Context, layers []content.Blob) error {
	var count atomic.Int64
	count.Store(int64(t.count))
	group, building := errgroup.WithContext(ctx)
	group.SetLimit(layersAtOnce)
	for _, layer := range layers {
		group.Go(func() error {
			if building.Err() != nil {
				return context.Cause(building)
			}
			members, err := t.buildLayer(building, layer)
			if err != nil {
				return fmt.Errorf("layer %.300q: %w", layer.Path, err)
			}
			if count.Add(members) > content.MaxFiles {
				return fault.New(fault.TooLarge,
					"the layers hold more than %d files, which is the limit: narrow them with include or exclude", content.MaxFiles)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	image := &overlay{tree: t.root, removedBy: map[string]int{}}
	for index, layer := range layers {
		from, err := os.OpenRoot(t.layerPath(layer))
		if err != nil {
			return err
		}
		if layer.Selection != nil && layer.Selection.Overlay {
			err = image.removeReplaced(ctx, from, index, ".", true)
		}
		if err == nil {
			err = t.merge(ctx, from, ".")
		}
		if err = errors.Join(err, from.Close()); err != nil {
			return fmt.Errorf("layer %.300q: %w", layer.Path, err)
		}
	}
	if err := image.dropStaleLists(t.staging.MetaDir(), layers); err != nil {
		return err
	}
	return t.checkNotEmpty(layers)
}

// checkNotEmpty refuses a tree in which the layers' selections left no file. The controller cannot see inside layers.
func (t *tree) checkNotEmpty(layers []content.Blob) error {
	at := slices.IndexFunc(layers, func(layer content.Blob) bool { return layer.Selection != nil })
	if at < 0 {
		return nil
	}
	top, err := t.root.Open(".")
	if err != nil {
		return err
	}
	defer top.Close()
	if _, err := top.ReadDir(1); !errors.Is(err, io.EOF) {
		return err
	}
	selection := layers[at].Selection
	if len(selection.Include)+len(selection.Exclude) > 0 {
		return fault.New(fault.BadArchive, "include and exclude leave none of the files in its layers: correct the patterns")
	}
	return fault.New(fault.BadArchive,
		"the image has no files in /%s: put them there, or mount it with a Kubernetes image volume", selection.Root)
}

// buildLayer links a layer's files from the predecessor or, failing that, unpacks the layer.
func (t *tree) buildLayer(ctx context.Context, layer content.Blob) (members int64, err error) {
	dir, packedSize := t.layerPath(layer), content.WholeBlocks(layer.Size)
	if size, hashes, err := t.linkMembers(ctx, layer, dir); err == nil {
		t.room.release(packedSize)
		if err := errors.Join(t.room.grow(size), t.record(layer, hashes)); err != nil {
			return 0, err
		}
		return t.listMembers(ctx, layer, dir)
	}
	if _, err := t.archive(ctx, dir, layer); err != nil {
		return 0, err
	}
	if t.offered != nil {
		t.room.addPacked(t.packedPath(layer), packedSize)
	} else {
		t.room.release(packedSize)
	}
	if layer.Selection != nil {
		if err := t.selectMembers(ctx, layer.Selection, dir); err != nil {
			return 0, err
		}
	}
	return t.listMembers(ctx, layer, dir)
}

// merge moves what dir holds in a layer to the same place in the tree. It follows no link, and replaces nothing.
func (t *tree) merge(ctx context.Context, from *os.Root, dir string) error {
	return eachChild(ctx, from, dir, func(name string, child fs.DirEntry) error {
		there, err := t.root.Lstat(name)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return move(from, t.root, name)
		case err != nil:
			return err
		case there.IsDir() && child.IsDir():
			return t.merge(ctx, from, name)
		case there.Mode().IsRegular() && child.Type().IsRegular():
			ours, ourErr := manifest.Tree{}.Hash(ctx, t.root, name)
			theirs, theirErr := manifest.Tree{}.Hash(ctx, from, name)
			if err := errors.Join(ourErr, theirErr); err != nil || ours.Sum() == theirs.Sum() {
				return err
			}
		}
		return fault.New(fault.BadArchive, "it holds %.300q, where another layer has something else: "+
			"push the artifact with each path once, or leave a layer out with exclude", name)
	})
}

// eachChild visits what dir holds. Unlike fs.ReadDir it takes names that are not UTF-8, as a tar's may be.
func eachChild(ctx context.Context, root *os.Root, dir string, visit func(name string, child fs.DirEntry) error) error {
	file, err := root.Open(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	for {
		children, err := file.ReadDir(childrenAtOnce)
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		for _, child := range children {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			if err := visit(path.Join(dir, child.Name()), child); err != nil {
				return err
			}
		}
	}
}
