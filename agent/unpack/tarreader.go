package unpack

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"
)

// These are the size of a tar header and the offsets of its fields.
const (
	tarBlockSize     = 512
	tarChecksumField = 148
	tarTypeField     = 156
	tarMagicField    = 257
)

// These are the entry types that archive/tar has no name for.
const (
	typeDumpDir     = 'D'
	typeMultiVolume = 'M'
	typeVolumeLabel = 'V'
	typeSolarisPax  = 'X'
)

// tarReader is archive/tar's reader, with GNU tar's rules where the two differ.
type tarReader struct {
	*tar.Reader
	stream *tarStream
	// globalMtime is set by a pax global header, for the entries after it.
	globalMtime time.Time
}

func newTarReader(d *decoder) *tarReader {
	stream := &tarStream{decoder: d}
	return &tarReader{Reader: tar.NewReader(stream), stream: stream}
}

// next returns the next entry, or nil at the end. It skips volume labels and global headers.
func (r *tarReader) next() (*tar.Header, error) {
	for {
		r.stream.inHeaders, r.stream.headerBlocks = true, 0
		header, err := r.Next()
		r.stream.inHeaders = false
		switch {
		case errors.Is(err, errEndOfTar):
			return nil, nil
		case err != nil && !errors.Is(err, tar.ErrInsecurePath):
			return nil, damaged("the tar", err)
		case header.Typeflag == tar.TypeXGlobalHeader:
			if sinceEpoch, err := time.ParseDuration(header.PAXRecords["mtime"] + "s"); err == nil {
				r.globalMtime = time.Unix(0, sinceEpoch.Nanoseconds())
			}
		case header.Typeflag != typeVolumeLabel:
			if !r.globalMtime.IsZero() && header.PAXRecords["mtime"] == "" {
				header.ModTime = r.globalMtime
			}
			return header, nil
		}
	}
}

// errEndOfTar stands in for io.EOF, which archive/tar also returns for some tars that are cut inside an entry.
var errEndOfTar = errors.New("end of the tar")

// tarStream is what archive/tar reads. It finds the end of the archive, and makes pax headers of Solaris's.
type tarStream struct {
	*decoder
	offset int64
	// inHeaders is set while archive/tar looks for the next entry, and headerBlocks counts the blocks that it reads.
	inHeaders    bool
	headerBlocks int
}

func (s *tarStream) Read(p []byte) (int, error) {
	n, err := s.decoder.Read(p)
	s.offset += int64(n)
	if !s.inHeaders || len(p) != tarBlockSize || err != nil && !errors.Is(err, io.EOF) {
		return n, err
	}
	s.headerBlocks++
	// The archive ends where an entry should start and there are zeros. Some packers write none, which is safe only
	// in a compressed stream: its own end shows that no entry is lost.
	if s.headerBlocks == 1 && allZero(p[:n]) && (n > 0 || s.format != tarFormat) {
		return 0, errEndOfTar
	}
	if p[tarTypeField] == typeSolarisPax && startsTar(p[:n]) {
		p[tarTypeField] = tar.TypeXHeader
		sum, _ := tarChecksums(p)
		copy(p[tarChecksumField:], fmt.Sprintf("%07o\x00", sum))
	}
	return n, err
}

// Seek only skips forward. archive/tar uses it to pass an entry's data, which Read could mistake for a header.
func (s *tarStream) Seek(offset int64, _ int) (int64, error) {
	n, err := io.CopyN(io.Discard, s.decoder, offset)
	s.offset += n
	return s.offset, err
}

// startsTar goes by the header's checksum, since a V7 tar has no magic number. An empty tar starts with zeros.
func startsTar(head []byte) bool {
	if len(head) < tarBlockSize {
		return false
	}
	stated, err := strconv.ParseInt(string(bytes.Trim(head[tarChecksumField:tarTypeField], " \x00")), 8, 64)
	if err != nil {
		return allZero(head[:tarBlockSize])
	}
	unsigned, signed := tarChecksums(head)
	return stated == unsigned || stated == signed
}

// tarChecksums adds up a header's bytes in both of the ways that packers do.
func tarChecksums(header []byte) (unsigned, signed int64) {
	for i, b := range header[:tarBlockSize] {
		if i >= tarChecksumField && i < tarTypeField {
			b = ' '
		}
		unsigned += int64(b)
		signed += int64(int8(b))
	}
	return unsigned, signed
}
