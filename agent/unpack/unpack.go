// Package unpack turns a zip or tar archive into a tree that any user can read. The content decides the format.
//
// One goroutine takes the entries in order and decides where each one lands (tree). Workers write the regular
// files (writerPool). Every path reaches the kernel through disk, which follows no link.
package unpack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/fault"
)

// Input is an archive that may still be arriving.
type Input interface {
	// Reader reads from the start, blocking until bytes arrive. When Into fails it does not
	// wait for a Read that is blocked, so the caller must end that one.
	io.Reader
	// Whole waits for the last byte, and gives all of the archive, whatever has been Read.
	// A zip needs it, and so does a tar that must be measured first.
	Whole(ctx context.Context) (io.ReaderAt, int64, error)
}

// Options adjust an unpacking.
type Options struct {
	// StripComponents drops that many leading elements from each path, as in tar.
	StripComponents int
	// Grow is called before more disk is used, in whole 4 KiB blocks, and never concurrently. In all it is asked for
	// at most 1 MiB too much. A zip asks for its declared total at the start. Its error ends the unpacking and is
	// returned as it is. It may be nil.
	Grow func(bytes int64) error
	// GrowInodes is Grow for the number of files, directories and symbolic links. It is asked for a sixteenth too many
	// at most, or a few, beyond those that a later entry of the same name replaces.
	GrowInodes func(count int64) error
	// Written gets the hashes of each regular file under its blob.InodeName, so that nobody need read it again.
	// They leave out a sparse file's holes, and then have a smaller size than the file. It may be nil.
	Written *blob.Index
}

// Into unpacks an archive into dir, which exists and is empty. Nothing else may change dir meanwhile.
// It does not fsync: the caller flushes the filesystem, or on failure removes what was written.
//
// An archive that is at fault gives fault.BadArchive or fault.TooLarge.
// Errors from in, Grow, ctx and the disk keep their identity.
func Into(ctx context.Context, dir string, in Input, opts Options) error {
	src := &watchedInput{in: in}
	err := unpack(ctx, dir, src, opts)
	if stopped := ctx.Err(); err != nil && stopped != nil {
		if cause := context.Cause(ctx); !errors.Is(cause, stopped) {
			return fmt.Errorf("%w: %w", stopped, cause)
		}
		return stopped
	}
	// To a decoder, a failed download looks like a damaged archive, or like the end.
	if failure := src.failure.Load(); failure != nil && (err == nil || fault.ReasonOf(err) == fault.BadArchive) {
		return *failure
	}
	return err
}

func unpack(ctx context.Context, dir string, src Input, opts Options) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	t, err := openTree(ctx, cancel, dir, opts)
	if err != nil {
		return err
	}
	defer t.close()

	// A zip is recognized by its end and can follow any program, so it is tried last.
	err = untar(ctx, t, src)
	if errors.Is(err, errNotTar) {
		err = unzip(ctx, t, src)
	}
	if err == nil {
		err = t.finish()
	}
	// If a worker has failed, it has cancelled ctx with the real cause, and err only follows from that.
	if err != nil {
		cancel(err)
	}
	return context.Cause(ctx)
}

const inputBufferSize = 128 << 10

// watchedInput remembers the first failure of an Input, which decoders may reword or swallow.
type watchedInput struct {
	in      Input
	failure atomic.Pointer[error]
}

func (w *watchedInput) record(err error) {
	if err != nil && err != io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
		failure := err // A copy keeps err off the heap in the usual case.
		w.failure.CompareAndSwap(nil, &failure)
	}
}

func (w *watchedInput) Read(p []byte) (int, error) {
	if failure := w.failure.Load(); failure != nil {
		return 0, *failure
	}
	n, err := w.in.Read(p)
	w.record(err)
	return n, err
}

func (w *watchedInput) Whole(ctx context.Context) (io.ReaderAt, int64, error) {
	whole, size, err := w.in.Whole(ctx)
	w.record(err)
	return watchedReaderAt{whole, w}, size, err
}

type watchedReaderAt struct {
	whole io.ReaderAt
	input *watchedInput
}

func (w watchedReaderAt) ReadAt(p []byte, offset int64) (int, error) {
	n, err := w.whole.ReadAt(p, offset)
	w.input.record(err)
	return n, err
}
