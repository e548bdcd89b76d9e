package unpack

import (
	"bufio"
	"compress/bzip2"
	"context"
	"errors"
	"hash/crc32"
	"hash/maphash"
	"io"
	"path"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/unpack/deflate64"
	"github.com/jobcache/jobcache/agent/unpack/inflate"
	"github.com/jobcache/jobcache/internal/content"
)

// maxMeasuredDirs bounds the memory of measureZip. Past it, a directory may be counted twice.
const maxMeasuredDirs = 1 << 17

func unzip(ctx context.Context, t *tree, src Input) error {
	archive, size, err := src.Whole(ctx)
	if err != nil {
		return err
	}
	dir, err := findZipDirectory(archive, size)
	if err != nil {
		return err
	}
	total, inodes, err := measureZip(ctx, dir, t.strip)
	if err != nil {
		return err
	}
	if err := t.reserved.growBy(total); err != nil {
		return err
	}
	if err := t.reserved.growInodesTo(inodes); err != nil {
		return err
	}
	return dir.each(func(e zipEntry) error { return addZipEntry(t, dir, e) })
}

// measureZip returns the disk space and inodes that a zip declares. It refuses what its directory shows to be wrong.
func measureZip(ctx context.Context, dir *zipDirectory, strip int) (total, inodes int64, err error) {
	var compressed, names int64
	seenDirs := map[uint64]bool{}
	err = dir.each(func(e zipEntry) error {
		_, name, err := splitName(e.name, strip)
		if err != nil || name == "" {
			return err
		}
		if e.kind != kindDir {
			if err := checkReadable(e); err != nil {
				return err
			}
			if compressed += e.compressedSize; compressed > dir.start {
				return zipDamaged("its entries overlap")
			}
			if e.kind == kindSymlink {
				e.size = linkBytes(e.size)
			}
			if total += content.WholeBlocks(e.size); total > maxBytes {
				return tooManyBytes(e.name)
			}
			inodes++
			names += nameBytes(name)
			name = path.Dir(name)
		}
		if len(seenDirs) > maxMeasuredDirs {
			clear(seenDirs)
		}
		for ; name != "." && !seenDirs[maphash.String(hashSeed, name)]; name = path.Dir(name) {
			seenDirs[maphash.String(hashSeed, name)] = true
			total += content.BlockSize
			inodes++
			names += nameBytes(name)
		}
		return ctx.Err()
	})
	// The first block of names is the top directory's own.
	return total + content.WholeBlocks(names-content.BlockSize), inodes, err
}

func addZipEntry(t *tree, dir *zipDirectory, e zipEntry) error {
	if e.kind == kindSymlink {
		if e.size >= unix.PathMax {
			return nameTooLong(e.name)
		}
		// The text comes in one piece. It is decoded as names are, so that it still leads to its target.
		err := dir.copyData(t.ctx, e, func(text []byte) error {
			e.target = decodeZipText(string(text), e.isUTF8)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return t.add(e.entry, func(name string) error {
		fill := func(out *output) error { return dir.copyData(t.ctx, e, out.write) }
		return t.writers.add(file{name: name, mtime: e.mtime, size: e.size, fill: fill})
	})
}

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
