package unpack

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"io"
	"strings"
)

// GNU's entry types that archive/tar has no name for.
const (
	typeDumpDir     = 'D'
	typeMultiVolume = 'M'
	typeVolumeLabel = 'V'
)

const (
	// Making a million files only to refuse the next is slow. So once a tar has shown censusAfter entries
	// within censusBytes, which makes reading far cheaper than writing, all of its entries are counted.
	censusAfter = 20_000
	censusBytes = censusAfter * 4 << 10
)

// tarStream watches what archive/tar reads, since that takes a missing end marker for a proper end.
type tarStream struct {
	*ahead
	offset int64
	// inHeader is set between entries, where a block of zeros is the marker.
	inHeader, sawMarker bool
}

func (s *tarStream) Read(p []byte) (int, error) {
	n, err := s.ahead.Read(p)
	s.offset += int64(n)
	if s.inHeader && n == tarBlockSize && allZero(p[:n]) {
		s.sawMarker = true
	}
	return n, err
}

// next returns the next entry, or nil at the end.
func (s *tarStream) next(form format, entries *tar.Reader) (*tar.Header, error) {
	s.inHeader, s.sawMarker = true, false
	header, err := entries.Next()
	s.inHeader = false
	switch {
	case err == nil, errors.Is(err, tar.ErrInsecurePath):
		return header, nil
	case s.sawMarker && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)):
		return nil, nil
	case errors.Is(err, io.EOF) && form != tarFormat:
		// Some packers leave the marker out. The compressed stream's own end shows that nothing is lost.
		return nil, nil
	}
	return nil, damaged("the tar", err)
}

func untar(ctx context.Context, t *tree, form format, packed *bufio.Reader, src Input) error {
	var memory windowClaim
	stream := &tarStream{ahead: decodeAhead(ctx, form, func() (io.ReadCloser, error) {
		return decompress(ctx, form, packed, src, &memory)
	})}
	head, err := stream.peek()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if !startsTar(head) {
		// A stream that breaks off within its first block is damaged, whatever it holds.
		if _, err := stream.Read(make([]byte, tarBlockSize)); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		return noTarInside(form)
	}

	entries := tar.NewReader(stream)
	runStart, counted := int64(0), false
	for count := 0; ; count++ {
		header, err := stream.next(form, entries)
		if err != nil {
			return err
		}
		if header == nil {
			blank, err := stream.drain()
			if err == nil && count == 0 && !blank {
				return noTarInside(form) // a disk image, say, which starts with zeros
			}
			return err
		}
		if err := addTarEntry(t, header, entries); err != nil {
			return err
		}
		if counted || (count+1)%censusAfter != 0 {
			continue
		}
		if counted = stream.offset-runStart <= censusBytes; counted {
			inodes, err := census(ctx, form, src, t.strip)
			if err != nil {
				return err
			}
			if err := t.budget.askInodes(inodes); err != nil {
				return err
			}
		}
		runStart = stream.offset
	}
}

// census reads the tar apart from the unpacking, and refuses one with too many entries.
// It returns how many need an inode. It gives up, and returns 0, rather than hold a second large window.
func census(ctx context.Context, form format, src Input, strip int) (inodes int64, err error) {
	whole, size, err := src.Whole(ctx)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream := &tarStream{ahead: decodeAhead(ctx, form, func() (io.ReadCloser, error) {
		packed := bufio.NewReaderSize(io.NewSectionReader(whole, 0, size), inputBufferSize)
		return decompress(ctx, form, packed, src, nil)
	})}
	entries := tar.NewReader(stream)
	for count := 0; count <= maxEntries; {
		header, err := stream.next(form, entries)
		if errors.Is(err, errLargeWindow) {
			return 0, nil
		}
		if header == nil {
			return inodes, err
		}
		if isLabel(header) {
			continue
		}
		count++
		if name, _ := relative(header.Name, strip); name != "" && header.Typeflag != tar.TypeLink {
			inodes++
		}
	}
	return 0, tooManyEntries()
}

func isLabel(header *tar.Header) bool {
	return header.Typeflag == tar.TypeXGlobalHeader || header.Typeflag == typeVolumeLabel
}

func addTarEntry(t *tree, header *tar.Header, body io.Reader) error {
	if isLabel(header) {
		return nil
	}
	switch header.Typeflag {
	case tar.TypeDir, typeDumpDir:
		return t.addDir(header.Name, header.ModTime)
	case tar.TypeSymlink:
		return t.addSymlink(header.Name, header.Linkname, header.ModTime)
	case tar.TypeLink:
		return t.addHardLink(header.Name, header.Linkname)
	case tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
		return t.drop(header.Name)
	case typeMultiVolume:
		return bad("the file is one volume of a multi-volume tar; pack it as a single archive")
	}
	if strings.HasSuffix(header.Name, "/") {
		return t.addDir(header.Name, header.ModTime)
	}
	return addTarFile(t, header, body) // as in tar, an unknown type is a regular file
}

func addTarFile(t *tree, header *tar.Header, body io.Reader) error {
	name, err := t.place(header.Name)
	if err != nil || name == "" {
		return err
	}
	if header.Size > maxBytes {
		return tooManyBytes(header.Name)
	}
	if err := t.budget.spendInode(name); err != nil {
		return err
	}
	if isSparse(header) {
		return t.disk.writeFile(name, header.ModTime, func(out *output) error {
			if err := out.setSize(header.Size); err != nil {
				return err
			}
			return copyEntry(t.ctx, name, body, header.Size, func(data []byte) error { return out.writeSparse(data, t.budget.spend) })
		})
	}
	if err := t.budget.spend(header.Size); err != nil {
		return err
	}
	if header.Size > bufferSize {
		return t.disk.writeFile(name, header.ModTime, func(out *output) error {
			return copyEntry(t.ctx, name, body, header.Size, out.write)
		})
	}
	data := t.crew.hold(header.Size)
	if _, err := io.ReadFull(body, data); err != nil {
		return damaged("entry "+quote(name), err)
	}
	return t.crew.add(file{name: name, mtime: header.ModTime, size: header.Size, fill: func(out *output) error { return out.write(data) }})
}

func isSparse(header *tar.Header) bool {
	for key := range header.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return header.Typeflag == tar.TypeGNUSparse
}

// copyEntry hands exactly size bytes of body to write, a full buffer at a time.
func copyEntry(ctx context.Context, name string, body io.Reader, size int64, write func([]byte) error) error {
	buf := buffers.Get().(*buffer)
	defer buffers.Put(buf)
	for size > 0 {
		if err := ctx.Err(); err != nil {
			return err
		}
		data := buf[:min(size, bufferSize)]
		if _, err := io.ReadFull(body, data); err != nil {
			return damaged("entry "+quote(name), err)
		}
		if err := write(data); err != nil {
			return err
		}
		size -= int64(len(data))
	}
	return nil
}
