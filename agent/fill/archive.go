package fill

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/unpack"
	"github.com/jobcache/jobcache/internal/content"
)

// archiveError marks the failure to get a blob that is unpacked. A peer may still have its files.
type archiveError struct{ error }

func (e archiveError) Unwrap() error { return e.error }

// archive downloads a blob into a file of its own, and unpacks it into dir as it arrives.
func (l *layout) archive(ctx context.Context, dir string, pinned content.Blob) (blob.Hashes, error) {
	if err := makeEmptyDirectory(dir); err != nil {
		return blob.Hashes{}, err
	}
	packed, err := os.OpenFile(l.packedPath(pinned), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return blob.Hashes{}, err
	}
	defer packed.Close()
	hashes, err := l.download(ctx, pinned, packed, func(ctx context.Context, running *blob.Blob) error {
		return unpack.Into(ctx, dir, arriving{&blob.Reader{Blob: running}}, unpack.Options{
			StripComponents: l.entry.StripComponents, Grow: l.room.grow, GrowInodes: l.room.growUnpacked,
		})
	})
	if err != nil {
		return hashes, archiveError{err}
	}
	if l.offered == nil { // Removed before the store's flush, the packed bytes need never reach the disk.
		err = os.Remove(packed.Name())
	}
	return hashes, errors.Join(err, os.RemoveAll(l.journalPath(pinned)))
}

// packedPath is in the packed directory if the blob is to stay for peers.
func (l *layout) packedPath(pinned content.Blob) string {
	if l.offered != nil {
		return filepath.Join(l.staging.PackedDir(), blob.FileKey(pinned))
	}
	return filepath.Join(l.staging.ScratchDir(), "spool-"+blob.FileKey(pinned))
}

// arriving is a download as an unpack.Input.
type arriving struct{ *blob.Reader }

// Whole need not watch its context, since the download ends with that too.
func (a arriving) Whole(context.Context) (io.ReaderAt, int64, error) {
	hashes, err := a.Blob.Wait()
	return a.Blob.File, hashes.Size, err
}

func makeEmptyDirectory(path string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return makeDataDirectory(path)
}

func makeDataDirectory(path string) error {
	return errors.Join(os.MkdirAll(path, content.DirectoryMode), os.Chmod(path, content.DirectoryMode))
}

// makeDirectoryIn creates a directory with the right mode whatever the umask, or takes the one that is there.
func makeDirectoryIn(root *os.Root, name string) error {
	if err := root.Mkdir(name, content.DirectoryMode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return root.Chmod(name, content.DirectoryMode)
}
