package spill

import (
	"errors"
	"io"
	"os"
)

// MemoryLimit is the most that a Buffer holds before it makes a file.
const MemoryLimit = 256 << 10

// Buffer is a growing sequence of bytes. Reads may run concurrently with each other, but not with writes.
type Buffer struct {
	dir  *Dir
	file *os.File
	// The first flushed bytes are in file, and the rest in tail.
	flushed int64
	tail    []byte
}

// NewBuffer returns an empty Buffer, which the caller closes.
func (d *Dir) NewBuffer() *Buffer { return &Buffer{dir: d} }

// FromBytes returns a Buffer that holds data, in memory.
func FromBytes(data []byte) *Buffer { return &Buffer{tail: data} }

// Size is how many bytes have been written.
func (b *Buffer) Size() int64 { return b.flushed + int64(len(b.tail)) }

// Memory is how many bytes of memory the Buffer uses.
func (b *Buffer) Memory() int { return cap(b.tail) }

// Bytes returns the contents, unless some are in a file.
func (b *Buffer) Bytes() (data []byte, inMemory bool) {
	if b.file != nil {
		return nil, false
	}
	return b.tail, true
}

// Write appends all of p or, on an error, none of it.
func (b *Buffer) Write(p []byte) (int, error) {
	b.tail = append(b.tail, p...)
	if b.dir != nil && len(b.tail) > MemoryLimit {
		if err := b.flush(); err != nil {
			b.tail = b.tail[:len(b.tail)-len(p)]
			return 0, err
		}
	}
	return len(p), nil
}

func (b *Buffer) flush() (err error) {
	if b.file == nil {
		if b.file, err = b.dir.create(); err != nil {
			return err
		}
	}
	size := int64(len(b.tail))
	if err := b.dir.reserve(size); err != nil {
		return err
	}
	if _, err := b.file.WriteAt(b.tail, b.flushed); err != nil {
		b.dir.used.Add(-size)
		return err
	}
	b.flushed, b.tail = b.flushed+size, b.tail[:0]
	return nil
}

// Trim frees the memory of a Buffer that has a file. Call it after the last write.
func (b *Buffer) Trim() error {
	if b.file == nil {
		return nil
	}
	err := b.flush()
	if err == nil {
		b.tail = nil
	}
	return err
}

// ReadAt implements io.ReaderAt.
func (b *Buffer) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < b.flushed {
		if n, err = b.file.ReadAt(p[:min(int64(len(p)), b.flushed-offset)], offset); err != nil || n == len(p) {
			return n, err
		}
	}
	if at := offset + int64(n) - b.flushed; at < int64(len(b.tail)) {
		n += copy(p[n:], b.tail[at:])
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// Overwrite replaces bytes that have been written.
func (b *Buffer) Overwrite(p []byte, offset int64) error {
	if offset < b.flushed {
		n, err := b.file.WriteAt(p[:min(int64(len(p)), b.flushed-offset)], offset)
		if err != nil || n == len(p) {
			return err
		}
		p, offset = p[n:], b.flushed
	}
	copy(b.tail[offset-b.flushed:], p)
	return nil
}

// Reader reads what has been written so far.
func (b *Buffer) Reader() *io.SectionReader { return io.NewSectionReader(b, 0, b.Size()) }

// Close removes the file, after which reads of it fail.
func (b *Buffer) Close() {
	if b.file == nil || errors.Is(b.file.Close(), os.ErrClosed) {
		return
	}
	if b.dir.named {
		_ = os.Remove(b.file.Name()) // If this fails, the next process's NewDir removes the file.
	}
	b.dir.used.Add(-b.flushed)
}
