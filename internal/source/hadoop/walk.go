package hadoop

import (
	"context"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// parallelism is how many calls one source makes of a NameNode at once while it lists.
	parallelism = 8
	// maxDepth is HDFS's own limit.
	maxDepth = 1000
)

// walker lists a tree one level at a time.
type walker struct {
	*fileSystem

	mu          sync.Mutex
	keep        func(path string) bool
	files, dirs int // counted as they are listed, so that a huge directory is refused before its end
	found       listing
}

// listing is what some directories hold. Its paths are relative to the source's.
type listing struct {
	blobs   []content.Blob
	dirs    []string
	samples []sample
	private bool
}

// sample is a file whose readability proves that of its like.
type sample struct {
	path   string
	status Status
}

// access is all that decides who may read a file without an ACL, within one directory.
type access struct {
	owner, group string
	mode         fs.FileMode
	encrypted    bool
}

// walk returns the kept files, sorted, once the user has proved able to read them.
func (f *fileSystem) walk(ctx context.Context, root Status, keep func(string) bool) (blobs []content.Blob, private bool, err error) {
	w := &walker{fileSystem: f, keep: keep, found: listing{dirs: []string{""}}}
	for depth := 0; len(w.found.dirs) > 0; depth++ {
		if depth > maxDepth {
			return nil, false, fault.New(fault.TooLarge, "the directory is more than %d levels deep: name one further down", maxDepth)
		}
		level := w.found.dirs
		w.found.dirs = nil
		if err := inParallel(ctx, level, w.list); err != nil {
			return nil, false, err
		}
	}
	blobs = w.found.blobs
	slices.SortFunc(blobs, func(a, b content.Blob) int { return strings.Compare(a.Path, b.Path) })
	if err := source.CheckListing(blobs); err != nil {
		return nil, false, err
	}
	if err := inParallel(ctx, w.found.samples, w.prove); err != nil {
		return nil, false, err
	}
	return blobs, w.found.private || !root.grantsOthers(othersRead|othersExecute), nil
}

func inParallel[T any](ctx context.Context, items []T, do func(context.Context, T) error) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(parallelism)
	for _, item := range items {
		if running.Err() != nil {
			break
		}
		group.Go(func() error { return do(running, item) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

// list adds the children of one directory. Its prefix is empty, or ends in a slash.
func (w *walker) list(ctx context.Context, prefix string) error {
	var here listing
	err := w.nameNodes.do(ctx, func(nameNode string) error {
		sampled := map[access]bool{}
		err := w.protocol.List(ctx, nameNode, path.Join(w.cluster.path, prefix), func(child Status) error {
			return w.add(&here, sampled, prefix+child.Name, child)
		})
		if err != nil {
			w.forget(&here)
		}
		return err
	})
	if err != nil && (prefix == "" || fault.ReasonOf(err) != fault.NotFound) { // A subdirectory may go while we list.
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.found.blobs = append(w.found.blobs, here.blobs...)
	w.found.dirs = append(w.found.dirs, here.dirs...)
	w.found.samples = append(w.found.samples, here.samples...)
	w.found.private = w.found.private || here.private
	return nil
}

// forget undoes a listing that failed midway, as it may be tried again.
func (w *walker) forget(here *listing) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.files -= len(here.blobs)
	w.dirs -= len(here.dirs)
	*here = listing{}
}

func (w *walker) add(here *listing, sampled map[access]bool, name string, child Status) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if child.Mode.IsDir() {
		if w.cluster.excluded != nil && w.cluster.excluded(name) {
			return nil
		}
		here.dirs = append(here.dirs, name+"/")
		here.private = here.private || !child.grantsOthers(othersRead|othersExecute)
		if w.dirs++; w.dirs > content.MaxFiles {
			return fault.New(fault.TooLarge, "the directory has more than %d subdirectories: name one further down", content.MaxFiles)
		}
		return nil
	}
	if !w.keep(name) {
		return nil
	}
	here.blobs = append(here.blobs, blobOf(name, child))
	here.private = here.private || !child.grantsOthers(othersRead)
	if w.files++; w.files > content.MaxFiles {
		return fault.New(fault.TooLarge, "the directory has more than the limit of %d files: narrow it with include or exclude", content.MaxFiles)
	}
	if class := (access{child.Owner, child.Group, child.Mode, child.Encrypted}); child.HasACL || !sampled[class] {
		sampled[class] = sampled[class] || !child.HasACL
		here.samples = append(here.samples, sample{name, child})
	}
	return checkSupported(name, child)
}

func (w *walker) prove(ctx context.Context, file sample) error {
	err := w.checkRead(ctx, path.Join(w.cluster.path, file.path), file.status)
	if fault.ReasonOf(err) == fault.NotFound {
		return fault.New(fault.SourceUnavailable, "%q was removed while its directory was listed: wait for the writer to finish", file.path)
	}
	return err
}
