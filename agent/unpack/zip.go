package unpack

import (
	"context"
	"hash/maphash"
	"path"

	"golang.org/x/sys/unix"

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
