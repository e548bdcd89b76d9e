// Package inflate decodes Deflate and gzip: with ISA-L when built with the tag isal, and otherwise in Go.
// Both builds share the gzip framing, so they take the same files.
package inflate

import (
	"bufio"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
)

// These are the header's flags, from RFC 1952.
const (
	flagHeaderCRC = 1 << 1
	flagExtra     = 1 << 2
	flagName      = 1 << 3
	flagComment   = 1 << 4
	flagsReserved = 0xe0
)

// GzipReader decodes the members of a gzip file as one stream. Like gzip, it ignores what follows the last.
type GzipReader struct {
	src       *bufio.Reader
	member    *Reader
	inMember  bool
	crc, size uint32
}

// NewGzipReader reads src, which starts with gzip's magic number.
func NewGzipReader(src *bufio.Reader) *GzipReader {
	return &GzipReader{src: src, member: NewReader()}
}

// Read may return no bytes and no error at the end of a member.
func (g *GzipReader) Read(p []byte) (int, error) {
	if !g.inMember {
		magic, err := g.src.Peek(2)
		if err != nil {
			return 0, err
		}
		if string(magic) != "\x1f\x8b" {
			return 0, io.EOF
		}
		if err := g.skipHeader(); err != nil {
			return 0, unexpected(err)
		}
		g.member.Reset(g.src)
		g.inMember, g.crc, g.size = true, 0, 0
	}
	n, err := g.member.Read(p)
	g.crc = crc32.Update(g.crc, crc32.IEEETable, p[:n])
	g.size += uint32(n)
	if errors.Is(err, io.EOF) {
		g.inMember = false
		err = g.checkTrailer()
	}
	return n, err
}

func (g *GzipReader) skipHeader() error {
	var header [10]byte
	if _, err := io.ReadFull(g.src, header[:]); err != nil {
		return err
	}
	const deflate = 8
	flags := header[3]
	if header[2] != deflate || flags&flagsReserved != 0 {
		return errors.New("invalid gzip header")
	}
	if flags&flagExtra != 0 {
		length, err := g.src.Peek(2)
		if err != nil {
			return err
		}
		if _, err := g.src.Discard(2 + int(binary.LittleEndian.Uint16(length))); err != nil {
			return err
		}
	}
	for _, text := range []byte{flagName, flagComment} {
		for more := flags&text != 0; more; {
			_, err := g.src.ReadSlice(0)
			if more = errors.Is(err, bufio.ErrBufferFull); err != nil && !more {
				return err
			}
		}
	}
	if flags&flagHeaderCRC != 0 {
		_, err := g.src.Discard(2)
		return err
	}
	return nil
}

func (g *GzipReader) checkTrailer() error {
	var trailer [8]byte
	if _, err := io.ReadFull(g.src, trailer[:]); err != nil {
		return unexpected(err)
	}
	if binary.LittleEndian.Uint32(trailer[:]) != g.crc || binary.LittleEndian.Uint32(trailer[4:]) != g.size {
		return errors.New("its checksum does not match")
	}
	return nil
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
