package unpack

import (
	"bufio"
	"compress/bzip2"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"sync"

	"github.com/jobcache/jobcache/agent/unpack/deflate64"
	"github.com/jobcache/jobcache/agent/unpack/inflate"
)

// These are the compression methods that unzip knows and packers still use.
const (
	methodStore     = 0
	methodDeflate   = 8
	methodDeflate64 = 9
	methodBzip2     = 12
)

func checkReadable(e zipEntry) error {
	if e.encrypted {
		return badArchive("entry %s is encrypted; publish the zip without a password", quote(e.name))
	}
	switch e.method {
	case methodStore, methodDeflate, methodDeflate64, methodBzip2:
		return nil
	}
	return badArchive("entry %s uses zip compression method %d, which is not supported; pack it with Deflate",
		quote(e.name), e.method)
}

// zipReader decodes one entry at a time.
type zipReader struct {
	compressed *bufio.Reader
	inflater   *inflate.Reader
}

var zipReaders = sync.Pool{New: func() any {
	return &zipReader{compressed: bufio.NewReaderSize(nil, inputBufferSize), inflater: inflate.NewReader()}
}}

// copyData hands an entry's bytes to write, never more than it declares, and checks them.
func (d *zipDirectory) copyData(ctx context.Context, e zipEntry, write func([]byte) error) error {
	r := zipReaders.Get().(*zipReader)
	defer zipReaders.Put(r)
	body, err := r.open(io.NewSectionReader(d.archive, 0, d.start), e)
	if err != nil {
		return damaged("entry "+quote(e.name), err)
	}
	var crc uint32
	err = copyEntry(ctx, e.name, body, e.size, func(data []byte) error {
		crc = crc32.Update(crc, crc32.IEEETable, data)
		return write(data)
	})
	if err != nil {
		return err
	}
	if err := checkEnd(e, body, crc); err != nil {
		return damaged("entry "+quote(e.name), err)
	}
	return nil
}

func (r *zipReader) open(archive io.ReaderAt, e zipEntry) (io.Reader, error) {
	header := make([]byte, zipLocalSize)
	if _, err := archive.ReadAt(header, e.offset); err != nil {
		return nil, err
	}
	if !hasMagic(header, zipLocalMagic) {
		return nil, errors.New("it is not where the zip's directory says")
	}
	nameLength, extraLength := int64(le.Uint16(header[26:])), int64(le.Uint16(header[28:]))
	r.compressed.Reset(io.NewSectionReader(archive, e.offset+zipLocalSize+nameLength+extraLength, e.compressedSize))
	switch {
	case e.method == methodStore, e.compressedSize == 0:
		return r.compressed, nil
	case e.method == methodDeflate64:
		return deflate64.NewReader(r.compressed), nil
	case e.method == methodBzip2:
		return bzip2.NewReader(r.compressed), nil
	}
	r.inflater.Reset(r.compressed)
	return r.inflater, nil
}

func checkEnd(e zipEntry, body io.Reader, crc uint32) error {
	var one [1]byte
	switch _, err := io.ReadFull(body, one[:]); {
	case err == nil:
		return errors.New("it holds more than its declared size")
	case !errors.Is(err, io.EOF):
		return err
	case crc != e.crc:
		return errors.New("its CRC does not match")
	}
	return nil
}
