package fill

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/unpack"
)

// archive downloads to a spool, while one reader behind the download unpacks into dir and another verifies.
func (f *filler) archive(ctx context.Context, dir string, blob content.Blob, wanted checksums) (download.Result, error) {
	spool, err := os.OpenFile(f.spoolPath(blob), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return download.Result{}, err
	}
	defer spool.Close()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	request := f.request(blob, spool, wanted, f.journalPath(blob))
	request.Durable = f.keepsPacked() // The commit may flush the whole filesystem.
	running := download.Start(ctx, request)
	verified := make(chan error, 1)
	go func() {
		err := wanted.verify(running)
		if err != nil {
			cancel(err)
		}
		verified <- err
	}()
	unpackErr := f.unpackBehind(ctx, dir, running)
	// A bad archive may be the sign of a wrong or changed file, which only the last byte tells.
	if unpackErr != nil && fault.ReasonOf(unpackErr) != fault.BadArchive {
		cancel(unpackErr)
	}
	result, downloadErr := running.Wait()
	for _, err := range []error{<-verified, downloadErr, unpackErr} {
		if err != nil {
			return download.Result{}, err
		}
	}
	if f.keepsPacked() {
		return result, remove(f.journalPath(blob))
	}
	// Removed before the commit's flush, the packed bytes need never reach the disk.
	return result, errors.Join(remove(f.journalPath(blob)), os.Remove(f.spoolPath(blob)))
}

// unpackBehind unpacks into an emptied dir, and does so again whenever the download begins again.
func (f *filler) unpackBehind(ctx context.Context, dir string, running *download.Download) error {
	for {
		if err := makeEmptyDirectory(dir); err != nil {
			return err
		}
		var unpacked, inodes int64
		in := arriving{Reader: running.Follow(), download: running}
		err := unpack.Into(ctx, dir, in, unpack.Options{
			StripComponents: f.entry.StripComponents,
			Grow: func(bytes int64) error {
				err := f.space.grow(bytes)
				if err == nil {
					unpacked += bytes
				}
				return err
			},
			GrowInodes: func(count int64) error {
				inodes += count
				return f.space.growInodes(count)
			},
		})
		if err == nil || fault.ReasonOf(err) == fault.BadArchive {
			_, _ = running.Wait() // The verdict holds only for bytes that stay. The caller reports a failure.
		}
		if !in.Stale() || ctx.Err() != nil {
			return err
		}
		f.space.release(unpacked)
		if err := f.space.growInodes(-inodes); err != nil {
			return err
		}
	}
}

// arriving is a download as an unpack.Input.
type arriving struct {
	*download.Reader
	download *download.Download
}

func (a arriving) Whole(ctx context.Context) (io.ReaderAt, int64, error) {
	select {
	case <-a.download.Done():
	case <-ctx.Done():
		return nil, 0, context.Cause(ctx)
	}
	result, err := a.download.Wait()
	if err == nil && a.Stale() {
		err = download.ErrRestarted
	}
	return a.download.File, result.Size, err
}

func makeEmptyDirectory(path string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return makeDataDirectory(path)
}

func makeDataDirectory(path string) error {
	if err := os.MkdirAll(path, content.DirectoryMode); err != nil {
		return err
	}
	return os.Chmod(path, content.DirectoryMode)
}
