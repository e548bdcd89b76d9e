package localize

import (
	"crypto/sha1"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

const defaultRef = "main"

// writeHubCache lays out in a view what Hugging Face's libraries take for their cache. For each repository it has
// refs/REF, which holds a commit, and snapshots/COMMIT, in which links lead to the items.
func writeHubCache(viewDir string, items []content.Item) error {
	items = slices.DeleteFunc(slices.Clone(items), func(item content.Item) bool { return item.Hub.Repository == "" })
	if len(items) == 0 {
		return nil
	}
	view, err := os.OpenRoot(viewDir)
	if err != nil {
		return err
	}
	defer view.Close()
	if err := view.RemoveAll(v1alpha1.HubCacheName); err != nil {
		return err
	}
	for _, item := range items {
		repository, snapshot := path.Join(v1alpha1.HubCacheName, item.Hub.Repository), snapshotOf(item.Hub, items)
		refs := []string{item.Hub.Ref}
		if item.Hub.Ref == defaultRefOf(item.Hub.Repository, items) {
			refs = append(refs, defaultRef)
		}
		for _, ref := range refs {
			at := path.Join(repository, "refs", ref)
			err = errors.Join(err, view.MkdirAll(path.Dir(at), content.DirectoryMode), view.WriteFile(at, []byte(snapshot), 0o644))
		}
		err = errors.Join(err, linkItem(view, item, snapshot))
	}
	for _, item := range items { // Code may also name the commit.
		err = errors.Join(err, linkItem(view, item, item.Hub.Commit))
	}
	return err
}

// defaultRefOf returns the ref that code gets if it names none: main, or else that of the repository's first item.
func defaultRefOf(repository string, items []content.Item) (ref string) {
	for _, item := range items {
		if item.Hub.Repository == repository && (ref == "" || item.Hub.Ref == defaultRef) {
			ref = item.Hub.Ref
		}
	}
	return ref
}

// snapshotOf names the snapshot that has all items of one ref. That is their commit, or else a made-up one in two cases.
// The items may differ in it, since each stays on its commit while its files do not change. Or another ref may be at
// that commit, with other files.
func snapshotOf(place content.HubPlace, items []content.Item) string {
	if place.Ref == place.Commit {
		return place.Commit
	}
	named, clashes := place.Ref, false
	for _, item := range items {
		if item.Hub.Repository != place.Repository {
			continue
		}
		if item.Hub.Ref == place.Ref {
			named += " " + item.Hub.Commit
		}
		clashes = clashes || (item.Hub.Ref == place.Ref) != (item.Hub.Commit == place.Commit)
	}
	if !clashes {
		return place.Commit
	}
	return fmt.Sprintf("%x", sha1.Sum([]byte(named)))
}

// linkItem does nothing if the place is taken, as when a branch and a tag are at the same commit.
func linkItem(view *os.Root, item content.Item, snapshot string) error {
	at := path.Join(v1alpha1.HubCacheName, item.Hub.Repository, "snapshots", snapshot, item.Hub.Path)
	for dir := path.Dir(at); dir != "."; dir = path.Dir(dir) {
		if _, err := view.Readlink(dir); err == nil {
			return nil
		}
	}
	if err := view.MkdirAll(path.Dir(at), content.DirectoryMode); err != nil {
		return err
	}
	if err := view.Symlink(strings.Repeat("../", strings.Count(at, "/"))+item.Name, at); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
