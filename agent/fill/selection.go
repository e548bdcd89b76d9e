package fill

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pathfilter"
)

// selectMembers reduces the layer that is unpacked in dir to the members that its selection serves.
// Members are removed after unpacking, and not skipped, because a wanted one may be a hard link to any of them.
func (t *tree) selectMembers(ctx context.Context, selection *content.Selection, dir string) error {
	filter, err := pathfilter.New(selection.Include, selection.Exclude)
	if err != nil {
		return err
	}
	layer, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer layer.Close()

	prefix := strings.TrimPrefix(selection.Root+"/", "/")
	wanted := func(name string, child fs.DirEntry) bool {
		name, inside := strings.CutPrefix(name, prefix)
		if child.IsDir() {
			return inside && filter.Empty()
		}
		return inside && (filter.Keeps(name) || selection.Overlay && strings.HasPrefix(child.Name(), whiteoutPrefix))
	}
	deletesRoot := selection.Overlay && selection.Root != "" && deletesLowerDirectory(layer, selection.Root)
	if _, err := t.removeUnwanted(ctx, layer, ".", wanted); err != nil || selection.Root == "" {
		return err
	}
	if err := replaceWithChild(dir, selection.Root); err != nil || !deletesRoot {
		return err
	}
	return os.WriteFile(filepath.Join(dir, opaqueWhiteout), nil, 0o600)
}

// removeUnwanted reports whether anything is left in dir. A directory that still holds something always stays.
func (t *tree) removeUnwanted(
	ctx context.Context, layer *os.Root, dir string, wanted func(string, fs.DirEntry) bool,
) (bool, error) {
	anyLeft := false
	err := eachChild(ctx, layer, dir, func(name string, child fs.DirEntry) error {
		keep := wanted(name, child)
		if child.IsDir() {
			holdsSome, err := t.removeUnwanted(ctx, layer, name, wanted)
			if err != nil {
				return err
			}
			keep = keep || holdsSome
		}
		if keep {
			anyLeft = true
			return nil
		}
		if info, err := layer.Lstat(name); err == nil && unshared(info) {
			t.room.release(usedBytes(info))
		}
		return layer.Remove(name)
	})
	return anyLeft, err
}

// usedBytes is the disk that a file was charged for. A sparse file has fewer blocks than its size says.
func usedBytes(info fs.FileInfo) int64 {
	return min(content.WholeBlocks(info.Size()), info.Sys().(*syscall.Stat_t).Blocks*512)
}

// replaceWithChild makes the directory dir/child become dir, which holds nothing else. It may also be empty.
func replaceWithChild(dir, child string) error {
	aside := dir + "-root"
	if err := os.RemoveAll(aside); err != nil {
		return err
	}
	if err := os.Rename(filepath.Join(dir, child), aside); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(os.Remove(dir), os.Rename(aside, dir))
}
