package unpack

import (
	"bufio"
	"compress/bzip2"
	"context"
	"errors"
	"hash/crc32"
	"io"

	"github.com/jobcache/jobcache/internal/unpack/deflate64"
	"github.com/jobcache/jobcache/internal/unpack/inflate"
)

// The compression methods that unzip knows and packers still use.
const (
	methodStore     = 0
	methodDeflate   = 8
	methodDeflate64 = 9
	methodBzip2     = 12
)

func checkReadable(entry zipEntry) error {
	if entry.encrypted {
		return bad("entry %s is encrypted; publish the zip without a password", quote(entry.name))
	}
	switch entry.method {
	case methodStore, methodDeflate, methodDeflate64, methodBzip2:
		return nil
	}
	return bad("entry %s uses zip compression method %d, which is not supported; pack it with Deflate", quote(entry.name), entry.method)
}

// zipReaders lends a zipReader to each goroutine that decodes an entry: the workers, and the one that reads links.
type zipReaders struct {
	archive io.ReaderAt
	end     int64
	idle    chan *zipReader
}

func newZipReaders(archive io.ReaderAt, end int64) *zipReaders {
	return &zipReaders{archive: archive, end: end, idle: make(chan *zipReader, maxWorkers+1)}
}

// copy hands an entry's bytes to write, never more than it declares, and checks them.
func (z *zipReaders) copy(ctx context.Context, entry zipEntry, write func([]byte) error) error {
	var r *zipReader
	select {
	case r = <-z.idle:
	default:
		r = &zipReader{packed: bufio.NewReaderSize(nil, inputBufferSize), inflater: inflate.NewReader()}
	}
	defer func() { z.idle <- r }()

	body, err := r.open(z.archive, z.end, entry)
	if err != nil {
		return damaged("entry "+quote(entry.name), err)
	}
	var crc uint32
	err = copyEntry(ctx, entry.name, body, entry.size, func(data []byte) error {
		crc = crc32.Update(crc, crc32.IEEETable, data)
		return write(data)
	})
	if err != nil {
		return err
	}
	if err := checkEnd(entry, body, crc); err != nil {
		return damaged("entry "+quote(entry.name), err)
	}
	return nil
}

func (z *zipReaders) close() {
	for len(z.idle) > 0 {
		(<-z.idle).inflater.Close()
	}
}

// zipReader decodes one entry at a time.
type zipReader struct {
	packed   *bufio.Reader
	inflater *inflate.Reader
}

// localExtraGuess is room for a local header's extra fields, so that one read takes in a small entry.
const localExtraGuess = 128

func (r *zipReader) open(archive io.ReaderAt, end int64, entry zipEntry) (io.Reader, error) {
	// The section stops where the entry should, and moves once the local header has told its true length.
	section := &growingSection{archive: archive, offset: entry.offset}
	section.end = min(end, entry.offset+zipLocalSize+int64(len(entry.name))+localExtraGuess+entry.packedSize)
	r.packed.Reset(section)
	header, err := r.packed.Peek(zipLocalSize)
	if err != nil {
		return nil, err
	}
	if !hasMagic(header, zipLocalMagic) {
		return nil, errors.New("it is not where the zip's directory says")
	}
	headerSize := zipLocalSize + int(le.Uint16(header[26:])) + int(le.Uint16(header[28:]))
	section.end = min(end, entry.offset+int64(headerSize)+entry.packedSize)
	if _, err := r.packed.Discard(headerSize); err != nil {
		return nil, err
	}
	switch {
	case entry.method == methodStore, entry.packedSize == 0:
		return io.LimitReader(r.packed, entry.packedSize), nil
	case entry.method == methodDeflate64:
		return deflate64.NewReader(r.packed), nil
	case entry.method == methodBzip2:
		return bzip2.NewReader(io.LimitReader(r.packed, entry.packedSize)), nil
	}
	r.inflater.Reset(r.packed)
	return r.inflater, nil
}

func checkEnd(entry zipEntry, body io.Reader, crc uint32) error {
	var one [1]byte
	switch _, err := io.ReadFull(body, one[:]); {
	case err == nil:
		return errors.New("it holds more than its declared size")
	case !errors.Is(err, io.EOF):
		return err
	case crc != entry.crc:
		return errors.New("its CRC does not match")
	}
	return nil
}

// growingSection reads a range of the archive whose end may be moved.
type growingSection struct {
	archive     io.ReaderAt
	offset, end int64
}

func (s *growingSection) Read(p []byte) (int, error) {
	if s.offset >= s.end {
		return 0, io.EOF
	}
	n, err := s.archive.ReadAt(p[:min(int64(len(p)), s.end-s.offset)], s.offset)
	s.offset += int64(n)
	return n, err
}
