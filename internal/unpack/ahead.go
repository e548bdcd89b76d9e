package unpack

import (
	"context"
	"io"
)

// aheadChunks is how many buffers the decoder may fill before it waits for the reader.
const aheadChunks = 4

type chunk struct {
	buf  *buffer
	data []byte
	err  error // what follows data
}

// ahead reads a stream that another goroutine decodes. Its reads are full unless they fail.
type ahead struct {
	ctx     context.Context
	chunks  chan chunk
	current chunk
}

// decodeAhead starts a goroutine that opens a stream of the given format and reads it until it or ctx ends.
func decodeAhead(ctx context.Context, form format, open func() (io.ReadCloser, error)) *ahead {
	a := &ahead{ctx: ctx, chunks: make(chan chunk, aheadChunks)}
	go func() {
		err := a.pump(open)
		if err != io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
			err = damaged("the "+string(form)+" stream", err)
		}
		a.send(chunk{err: err})
	}()
	return a
}

func (a *ahead) pump(open func() (io.ReadCloser, error)) error {
	stream, err := open()
	if err != nil {
		return err
	}
	defer stream.Close()
	for err == nil {
		buf, filled := buffers.Get().(*buffer), 0
		for filled < len(buf) && err == nil {
			var n int
			if err = a.ctx.Err(); err == nil {
				n, err = stream.Read(buf[filled:])
			}
			filled += n
		}
		a.send(chunk{buf: buf, data: buf[:filled]})
	}
	return err
}

func (a *ahead) send(c chunk) {
	select {
	case a.chunks <- c:
	case <-a.ctx.Done():
	}
}

// peek returns the next bytes without consuming them: all that is left of a buffer, and at least one.
func (a *ahead) peek() ([]byte, error) {
	for len(a.current.data) == 0 {
		if a.current.err != nil {
			return nil, a.current.err
		}
		if a.current.buf != nil {
			buffers.Put(a.current.buf)
		}
		select {
		case a.current = <-a.chunks:
		case <-a.ctx.Done():
			a.current = chunk{err: a.ctx.Err()}
		}
	}
	return a.current.data, nil
}

func (a *ahead) Read(p []byte) (int, error) {
	filled := 0
	for filled < len(p) {
		data, err := a.peek()
		if err != nil {
			return filled, err
		}
		n := copy(p[filled:], data)
		a.current.data = data[n:]
		filled += n
	}
	return filled, nil
}

// drain reads to the end, where the checksum is, and reports whether it met only zeros.
func (a *ahead) drain() (blank bool, err error) {
	for blank = true; ; a.current.data = nil {
		data, err := a.peek()
		if err == io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
			return blank, nil
		}
		if err != nil {
			return false, err
		}
		blank = blank && allZero(data)
	}
}
