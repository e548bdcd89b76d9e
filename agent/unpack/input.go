package unpack

import (
	"context"
	"io"
	"sync/atomic"
)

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
