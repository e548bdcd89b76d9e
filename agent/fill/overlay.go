package fill

import (
	"bufio"
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
)

// In a container image's layer, the file ".wh.NAME" deletes NAME from the layers below it.
// The opaque whiteout deletes all that they have in its directory.
const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"
)

// overlay removes from a tree what each layer of a container image deletes or replaces.
type overlay struct {
	tree *os.Root
	// removedBy has, for each path that was removed, the index of the last layer that did so.
	removedBy map[string]int
}

// removeReplaced removes from the tree what the layer deletes or replaces in dir, and the whiteouts from the layer.
// inTree is false where the tree has no real directory of that name, so that no symbolic link is followed.
func (o *overlay) removeReplaced(ctx context.Context, layer *os.Root, index int, dir string, inTree bool) error {
	removeLower := func(name string) error {
		if !inTree || !exists(o.tree, name) {
			return nil
		}
		o.removedBy[name] = index
		return o.tree.RemoveAll(name)
	}
	if inTree && exists(layer, path.Join(dir, opaqueWhiteout)) {
		if err := eachChild(ctx, o.tree, dir, func(name string, _ fs.DirEntry) error { return removeLower(name) }); err != nil {
			return err
		}
	}
	return eachChild(ctx, layer, dir, func(name string, child fs.DirEntry) error {
		if deleted, isWhiteout := strings.CutPrefix(child.Name(), whiteoutPrefix); isWhiteout {
			if deleted == "" || deleted == "." || deleted == ".." {
				return layer.RemoveAll(name)
			}
			return errors.Join(removeLower(path.Join(dir, deleted)), layer.RemoveAll(name))
		}
		if !child.IsDir() {
			return removeLower(name)
		}
		lower, err := o.tree.Lstat(name)
		bothDirectories := inTree && err == nil && lower.IsDir()
		if !bothDirectories {
			if err := removeLower(name); err != nil {
				return err
			}
		}
		return o.removeReplaced(ctx, layer, index, name, bothDirectories)
	})
}

// dropStaleLists deletes the member list of each layer that lost a member to a later one.
// The next version would otherwise link the later layer's file in place of that member.
func (o *overlay) dropStaleLists(metaDir string, layers []content.Blob) error {
	if len(o.removedBy) == 0 {
		return nil
	}
	for index, layer := range layers {
		if o.lostMember(membersPath(metaDir, layer), index) {
			if err := os.RemoveAll(membersPath(metaDir, layer)); err != nil {
				return err
			}
		}
	}
	return nil
}

// lostMember is also true if the list cannot be read.
func (o *overlay) lostMember(listPath string, index int) bool {
	list, err := os.Open(listPath)
	if err != nil {
		return true
	}
	defer list.Close()
	for names := bufio.NewReader(list); ; {
		name, err := names.ReadString(0)
		if name == "\x00" {
			return false
		}
		if err != nil || o.removedBy[strings.TrimSuffix(name, "\x00")] > index {
			return true
		}
	}
}

// deletesLowerDirectory reports whether a layer deletes, or replaces by a file, a top-level directory of those below it.
func deletesLowerDirectory(layer *os.Root, name string) bool {
	own, err := layer.Lstat(name)
	return err == nil && !own.IsDir() || exists(layer, whiteoutPrefix+name) || exists(layer, opaqueWhiteout)
}

func exists(root *os.Root, name string) bool {
	_, err := root.Lstat(name)
	return err == nil
}
