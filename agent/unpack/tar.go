package unpack

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"strings"
)

const (
	// Making a million files only to refuse the next is slow. So once a tar has shown countAfter entries
	// within countWithinBytes, which makes reading far cheaper than writing, all of its entries are counted.
	countAfter       = 20_000
	countWithinBytes = countAfter * 4 << 10
)

// A sparse file reserves one byte for each sparseBytesPerByte of its length, since even holes have hashes to be stored.
const sparseBytesPerByte = 32 << 10

func untar(ctx context.Context, t *tree, src Input) error {
	stream := startDecoder(ctx, src, &windowMemory{src: src})
	if head, _ := stream.peek(); startsTar(head) {
		if err := addTarEntries(ctx, t, newTarReader(stream), src); err != nil {
			return err
		}
		// Something other than an empty tar may start with zeros, as a disk image does.
		if blank, err := stream.drain(); err != nil || blank || t.entries > 0 {
			return err
		}
	} else if _, err := stream.Read(make([]byte, tarBlockSize)); err != nil && !errors.Is(err, io.EOF) {
		return err // A stream that breaks off within its first block is damaged, whatever it holds.
	}
	if stream.format == tarFormat {
		return errNotTar
	}
	return badArchive("the file is compressed with %s but holds no tar; "+listUnderFiles, stream.format)
}

func addTarEntries(ctx context.Context, t *tree, r *tarReader, src Input) error {
	runStart, counted := int64(0), false
	for {
		header, err := r.next()
		if header == nil {
			return err
		}
		if err := addTarEntry(t, header, r); err != nil {
			return err
		}
		if counted || t.entries%countAfter != 0 {
			continue
		}
		counted = r.stream.offset-runStart <= countWithinBytes
		runStart = r.stream.offset
		if counted {
			if err := countTarEntries(ctx, t, src); err != nil {
				return err
			}
		}
	}
}

// countTarEntries reads the whole tar a second time. It refuses one with too many entries, and else reserves
// their inodes. It gives up rather than hold a second large window.
func countTarEntries(ctx context.Context, t *tree, src Input) error {
	whole, size, err := src.Whole(ctx)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := newTarReader(startDecoder(ctx, io.NewSectionReader(whole, 0, size), &windowMemory{src: src, smallOnly: true}))
	var inodes int64
	for range maxEntries + 1 {
		header, err := r.next()
		switch {
		case errors.Is(err, errLargeWindow):
			return nil
		case err != nil:
			return err
		case header == nil:
			return t.reserved.growInodesTo(inodes)
		}
		if _, name, _ := splitName(header.Name, t.strip); name != "" && header.Typeflag != tar.TypeLink {
			inodes++
		}
	}
	return tooManyEntries()
}

func addTarEntry(t *tree, header *tar.Header, body io.Reader) error {
	e := entry{name: header.Name, mtime: header.ModTime, target: header.Linkname, size: header.Size}
	switch header.Typeflag {
	case tar.TypeDir, typeDumpDir:
		e.kind = kindDir
	case tar.TypeSymlink:
		e.kind = kindSymlink
	case tar.TypeLink:
		e.kind = kindHardLink
	case tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
		e.kind = kindDevice
	case typeMultiVolume:
		return badArchive("the file is one volume of a multi-volume tar; pack it as a single archive")
	default: // As in GNU tar, an unknown type is a regular file, or a directory if its name says so.
		if strings.HasSuffix(header.Name, "/") {
			e.kind = kindDir
		}
	}
	if isSparse(header) {
		e.size /= sparseBytesPerByte // Its blocks are reserved as they are written.
	}
	return t.add(e, func(name string) error { return writeTarFile(t, name, header, body) })
}

func writeTarFile(t *tree, name string, header *tar.Header, body io.Reader) error {
	if isSparse(header) {
		return t.disk.writeFile(name, header.ModTime, func(out *output) error {
			if err := out.setSize(header.Size); err != nil {
				return err
			}
			write := func(data []byte) error { return out.writeSparse(data, t.reserved.useBytes) }
			return copyEntry(t.ctx, name, body, header.Size, write)
		})
	}
	if header.Size > bufferSize {
		return t.disk.writeFile(name, header.ModTime, func(out *output) error {
			return copyEntry(t.ctx, name, body, header.Size, out.write)
		})
	}
	data := t.writers.allocate(header.Size)
	if _, err := io.ReadFull(body, data); err != nil {
		return damaged("entry "+quote(name), err)
	}
	fill := func(out *output) error { return out.write(data) }
	return t.writers.add(file{name: name, mtime: header.ModTime, size: header.Size, fill: fill})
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
