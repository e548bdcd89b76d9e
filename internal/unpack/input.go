package unpack

import (
	"bufio"
	"bytes"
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

func (w *watchedInput) note(err error) {
	if err != nil && err != io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
		failure := err
		w.failure.CompareAndSwap(nil, &failure)
	}
}

func (w *watchedInput) Read(p []byte) (int, error) {
	if failure := w.failure.Load(); failure != nil {
		return 0, *failure
	}
	n, err := w.in.Read(p)
	w.note(err)
	return n, err
}

func (w *watchedInput) Whole(ctx context.Context) (io.ReaderAt, int64, error) {
	whole, size, err := w.in.Whole(ctx)
	w.note(err)
	return watchedReaderAt{whole, w}, size, err
}

type watchedReaderAt struct {
	whole io.ReaderAt
	input *watchedInput
}

func (w watchedReaderAt) ReadAt(p []byte, offset int64) (int, error) {
	n, err := w.whole.ReadAt(p, offset)
	w.input.note(err)
	return n, err
}

// peekHead returns the stream's first tar block, or all of a shorter stream. It gives up when ctx ends.
func peekHead(ctx context.Context, stream *bufio.Reader) ([]byte, error) {
	peeked := make(chan chunk, 1)
	go func() {
		head, err := stream.Peek(tarBlockSize)
		peeked <- chunk{data: bytes.Clone(head), err: err}
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case head := <-peeked:
		if head.err == io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
			return head.data, nil
		}
		return head.data, head.err
	}
}
