package hadoop

import (
	"context"
	"path"
	"strings"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// HDFS shows a file from the moment that its writer creates it. This file keeps a job from being pinned to a part of one.

const (
	// copySuffix ends a file's name while hdfs dfs -put or -cp writes it.
	copySuffix = "._COPYING_"
	// recent is how long after its creation a file of a large directory is suspected of being open, whatever its length.
	recent = 24 * time.Hour
)

func beingWrittenError(name string) error {
	return fault.New(fault.SourceUnavailable, "%q is still being written: wait for its writer to close it, "+
		"or leave it out of a directory with exclude; if the writer has died, run hdfs debug recoverLease", name)
}

func beingCopiedError(name string) error {
	return fault.New(fault.SourceUnavailable, "%q is a copy that has not finished: wait for it, "+
		`delete it if it was abandoned, or add "*%s" to a directory's exclude`, name, copySuffix)
}

// checkClosed fails if a writer has the file open, or if it no longer has that size.
func (f *fileSystem) checkClosed(ctx context.Context, name string, size int64) error {
	if f.cluster.pinned {
		return nil
	}
	var open bool
	err := f.nameNodes.do(ctx, func(nameNode string) (err error) {
		open, err = f.protocol.IsOpen(ctx, nameNode, name, size)
		return err
	})
	if err == nil && open {
		return beingWrittenError(name)
	}
	return err
}

// isWantedCopy reports whether name is an unfinished copy that is wanted, now or under its final name.
func (w *walker) isWantedCopy(name string) bool {
	final, copying := strings.CutSuffix(name, copySuffix)
	return copying && !w.cluster.pinned && (w.keep(name) || w.keep(final) && w.cluster.exclude.Keeps(name))
}

// checkWriter fails if a listed file is open. If the listing does not tell, it notes the file for checkListedClosed.
// That costs a request, so past the first files of a large directory it notes only those that are likely to be open.
func (w *walker) checkWriter(name string, file Status) error {
	// Until a writer flushes, the NameNode counts only the blocks that it has finished.
	wholeBlocks := file.BlockSize <= 0 || file.Size%file.BlockSize == 0
	switch {
	case w.cluster.pinned, file.Writer == WriterClosed:
		return nil
	case file.Writer == WriterOpen:
		return beingWrittenError(path.Join(w.cluster.path, name))
	case w.files.Len() < content.FewFiles, wholeBlocks, time.Since(time.UnixMilli(file.ModTime)) < recent:
		return w.maybeOpen.Add(content.Blob{Path: name, Size: file.Size})
	}
	return nil
}

func (w *walker) checkListedClosed(ctx context.Context, file content.Blob) error {
	err := w.checkClosed(ctx, path.Join(w.cluster.path, file.Path), file.Size)
	if fault.ReasonOf(err) == fault.NotFound {
		return removedError(file.Path)
	}
	return err
}
