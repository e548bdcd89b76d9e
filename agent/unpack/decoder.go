package unpack

import (
	"bufio"
	"compress/bzip2"
	"context"
	"errors"
	"io"

	"github.com/mikelolasagasti/xz"

	"github.com/jobcache/jobcache/agent/unpack/inflate"
)

// readAheadChunks is how many buffers a decoder may fill before it waits for its reader.
const readAheadChunks = 4

// errNotTar means that the file is neither a tar nor compressed. Nothing has been unpacked.
var errNotTar = errors.New("the file is not a tar")

// chunk is a part of the decoded stream, or the error that ends it.
type chunk struct {
	buf  *buffer
	data []byte
	err  error
}

// decoder decompresses a tar in another goroutine, ahead of its reader. Its reads are full unless they fail.
type decoder struct {
	ctx    context.Context
	window *windowMemory
	// format is set before the first chunk is sent.
	format  format
	chunks  chan chunk
	current chunk
}

// startDecoder decodes file until it or ctx ends.
func startDecoder(ctx context.Context, file io.Reader, window *windowMemory) *decoder {
	d := &decoder{ctx: ctx, window: window, chunks: make(chan chunk, readAheadChunks)}
	go func() {
		err := d.decode(bufio.NewReaderSize(file, inputBufferSize))
		window.release()
		d.send(chunk{err: d.explain(err)})
	}()
	return d
}

func (d *decoder) decode(file *bufio.Reader) error {
	stream, err := d.open(file)
	if closer, ok := stream.(io.Closer); ok {
		defer closer.Close()
	}
	for err == nil {
		buf, filled := buffers.Get().(*buffer), 0
		for filled < len(buf) && err == nil {
			var n int
			if err = d.ctx.Err(); err == nil {
				n, err = stream.Read(buf[filled:])
			}
			filled += n
		}
		d.send(chunk{buf: buf, data: buf[:filled]})
	}
	return err
}

func (d *decoder) open(file *bufio.Reader) (io.Reader, error) {
	head, _ := file.Peek(tarBlockSize) // A file may be shorter than this, and Into reports a failed read.
	d.format = identify(head)
	switch d.format {
	case tarFormat:
		return file, nil
	case gzipFormat:
		return inflate.NewGzipReader(file), nil
	case zstdFormat:
		return newZstdReader(d.ctx, file, d.window)
	case xzFormat:
		return newXzReader(d.ctx, file, d.window)
	case bzip2Format:
		return bzip2.NewReader(file), nil
	}
	return nil, errNotTar
}

// explain turns the error that ended decoding into the one that the reader gets.
func (d *decoder) explain(err error) error {
	switch {
	case err == io.EOF, errors.Is(err, errNotTar): //nolint:errorlint // A wrapped EOF is a failure, not the end.
		return err
	case errors.Is(err, bzip2.StructuralError("bad magic value in continuation file")):
		return io.EOF // bzip2 ignores what follows the last stream, and bsdtar pads what it writes to a pipe.
	case errors.Is(err, xz.ErrMemlimit):
		return errLargeDictionary
	}
	return damaged("the "+string(d.format)+" stream", err)
}

func (d *decoder) send(c chunk) {
	select {
	case d.chunks <- c:
	case <-d.ctx.Done():
	}
}

// peek returns the next bytes without consuming them: all that is left of a buffer, and at least one.
func (d *decoder) peek() ([]byte, error) {
	for len(d.current.data) == 0 {
		if d.current.err != nil {
			return nil, d.current.err
		}
		if d.current.buf != nil {
			buffers.Put(d.current.buf)
		}
		select {
		case d.current = <-d.chunks:
		case <-d.ctx.Done():
			d.current = chunk{err: d.ctx.Err()}
		}
	}
	return d.current.data, nil
}

func (d *decoder) Read(p []byte) (int, error) {
	filled := 0
	for filled < len(p) {
		data, err := d.peek()
		if err != nil {
			return filled, err
		}
		n := copy(p[filled:], data)
		d.current.data = data[n:]
		filled += n
	}
	return filled, nil
}

// drain reads to the end, where the checksum is, and reports whether it met only zeros.
func (d *decoder) drain() (blank bool, err error) {
	for blank = true; ; d.current.data = nil {
		data, err := d.peek()
		if err == io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
			return blank, nil
		}
		if err != nil {
			return false, err
		}
		blank = blank && allZero(data)
	}
}
