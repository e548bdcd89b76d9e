package hadoop

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// parallelism is how many calls one source makes of a NameNode at once while it lists.
	parallelism = 8
	// maxDepth is HDFS's own limit.
	maxDepth = 1000
)

// walker lists a tree one level at a time. Its paths are relative to the source's.
type walker struct {
	*fileSystem

	mu   sync.Mutex
	keep func(path string) bool
	// nextLevel has the directories to list next. samples has one file for each set of permissions, to test
	// that the user can read such files.
	files, nextLevel, samples *listing.Sorter
	// maybeOpen has the files of which the NameNode is still to be asked whether they are being written.
	maybeOpen *listing.Sorter
	dirs      int
	private   bool
}

// encryptedSample is the Version of a sample in an encryption zone.
const encryptedSample = "encrypted"

// permissions is all that decides who may read a file without an ACL, within one directory.
type permissions struct {
	owner, group string
	mode         fs.FileMode
	encrypted    bool
}

// walk returns the kept files, once the user has proved able to read them.
func (f *fileSystem) walk(
	ctx context.Context, root Status, keep func(string) bool,
) (files *listing.Listing, private bool, err error) {
	dir := f.cluster.spill
	w := &walker{
		fileSystem: f, keep: keep, files: listing.NewSorter(dir), nextLevel: listing.NewSorter(dir),
		samples: listing.NewSorter(dir), maybeOpen: listing.NewSorter(dir),
	}
	defer func() {
		w.maybeOpen.Close()
		w.files.Close()
		w.nextLevel.Close()
		w.samples.Close()
	}()
	if err := w.list(ctx, content.Blob{}); err != nil {
		return nil, false, err
	}
	for depth := 1; w.nextLevel.Len() > 0; depth++ {
		if depth > maxDepth {
			return nil, false, fault.New(fault.TooLarge,
				"the directory is more than %d levels deep: name one further down", maxDepth)
		}
		level := w.nextLevel
		w.nextLevel = listing.NewSorter(dir)
		err := w.inParallel(ctx, level, w.list)
		level.Close()
		if err != nil {
			return nil, false, err
		}
	}
	if err := w.inParallel(ctx, w.maybeOpen, w.checkListedClosed); err != nil {
		return nil, false, err
	}
	if files, err = listing.Write(dir, source.CheckListing(w.files.Sorted(ctx))); err != nil {
		return nil, false, err
	}
	if err := w.inParallel(ctx, w.samples, w.checkSample); err != nil {
		files.Close()
		return nil, false, err
	}
	return files, w.private || !root.grantsOthers(othersRead|othersExecute), nil
}

func (w *walker) inParallel(
	ctx context.Context, items *listing.Sorter, do func(context.Context, content.Blob) error,
) error {
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(parallelism)
	for item, err := range items.Unsorted() {
		if err != nil {
			return errors.Join(err, group.Wait())
		}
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

// list adds the children of one directory. Its path is empty, or ends in a slash.
func (w *walker) list(ctx context.Context, dir content.Blob) error {
	sampled := map[permissions]bool{}
	var last string
	err := w.nameNodes.do(ctx, func(nameNode string) error {
		// A NameNode lists in order of name, so after a failover the listing goes on where it stopped.
		resumeAfter := last
		return w.protocol.List(ctx, nameNode, path.Join(w.cluster.path, dir.Path), func(child Status) error {
			if resumeAfter != "" && child.Name <= resumeAfter {
				return nil
			}
			if err := w.add(sampled, dir.Path+child.Name, child); err != nil {
				return err // A second try must not skip this child.
			}
			last = child.Name
			return nil
		})
	})
	switch {
	case dir.Path == "" || fault.ReasonOf(err) != fault.NotFound:
		return err
	case last != "":
		return removedError(dir.Path)
	}
	return nil // A subdirectory may be deleted before it is listed.
}

func (w *walker) add(sampled map[permissions]bool, name string, child Status) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if child.Mode.IsDir() {
		if w.cluster.excluded != nil && w.cluster.excluded(name) {
			return nil
		}
		w.private = w.private || !child.grantsOthers(othersRead|othersExecute)
		w.dirs++
		if w.dirs > content.MaxFiles {
			return fault.New(fault.TooLarge,
				"the directory has more than %d subdirectories: name one further down", content.MaxFiles)
		}
		return w.nextLevel.Add(content.Blob{Path: name + "/"})
	}
	if w.isWantedCopy(name) {
		return beingCopiedError(path.Join(w.cluster.path, name))
	}
	if !w.keep(name) {
		return nil
	}
	w.private = w.private || !child.grantsOthers(othersRead)
	if w.files.Len() == content.MaxFiles {
		return fault.New(fault.TooLarge,
			"the directory has more than the limit of %d files: narrow it with include or exclude", content.MaxFiles)
	}
	if err := checkSupported(name, child); err != nil {
		return err
	}
	if err := w.checkWriter(name, child); err != nil {
		return err
	}
	class := permissions{child.Owner, child.Group, child.Mode, child.Encrypted}
	if child.HasACL || !sampled[class] {
		if !child.HasACL {
			sampled[class] = true
		}
		sample := content.Blob{Path: name, Size: child.Size}
		if child.Encrypted {
			sample.Version = encryptedSample
		}
		if err := w.samples.Add(sample); err != nil {
			return err
		}
	}
	return w.files.Add(blobOf(name, child))
}

func (w *walker) checkSample(ctx context.Context, sample content.Blob) error {
	return w.checkListed(ctx, sample.Path, Status{Size: sample.Size, Encrypted: sample.Version == encryptedSample})
}

// CheckRead implements source.FileChecker. The samples of a walk show what modes and ACLs allow,
// but an authorizer such as Ranger has rules for any path.
func (f *fileSystem) CheckRead(ctx context.Context, file content.Blob) error {
	return f.checkListed(ctx, file.Path, Status{Size: file.Size})
}

func (f *fileSystem) checkListed(ctx context.Context, name string, status Status) error {
	err := f.checkRead(ctx, path.Join(f.cluster.path, name), status)
	if fault.ReasonOf(err) == fault.NotFound {
		return removedError(name)
	}
	return err
}

func removedError(name string) error {
	return fault.New(fault.SourceUnavailable,
		"%q was removed while its directory was listed: wait for the writer to finish", name)
}
