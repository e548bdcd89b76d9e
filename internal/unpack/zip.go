package unpack

import (
	"context"
	"hash/maphash"
	"path"

	"github.com/jobcache/jobcache/internal/content"
	"golang.org/x/sys/unix"
)

// maxSurveyedDirs bounds the memory of the survey. Past it, a directory may be paid for twice.
const maxSurveyedDirs = 1 << 17

func unzip(ctx context.Context, t *tree, src Input, head []byte) error {
	archive, size, err := src.Whole(ctx)
	if err != nil {
		return err
	}
	dir, err := findZipDirectory(archive, size, head)
	if err != nil {
		return err
	}
	total, inodes, err := survey(ctx, dir, t.strip)
	if err != nil {
		return err
	}
	if err := t.budget.ask(total); err != nil {
		return err
	}
	if err := t.budget.askInodes(inodes); err != nil {
		return err
	}
	readers := newZipReaders(archive, dir.start)
	t.onClose = readers.close
	return dir.each(func(entry zipEntry) error { return addZipEntry(t, readers, entry) })
}

// survey refuses what the directory alone shows to be wrong, and returns the disk space and inodes that the zip declares.
func survey(ctx context.Context, dir *zipDirectory, strip int) (total, inodes int64, err error) {
	var packed, names int64
	seenDirs := map[uint64]bool{}
	err = dir.each(func(entry zipEntry) error {
		name, err := relative(entry.name, strip)
		if err != nil || name == "" {
			return err
		}
		if entry.kind != unix.S_IFDIR {
			if err := checkReadable(entry); err != nil {
				return err
			}
			if packed += entry.packedSize; packed > dir.start {
				return zipDamaged("its entries overlap")
			}
			if entry.kind == unix.S_IFLNK {
				entry.size = linkBytes(entry.size)
			}
			if total += content.WholeBlocks(entry.size); total > maxBytes {
				return tooManyBytes(entry.name)
			}
			inodes++
			names += nameBytes(name)
			name = path.Dir(name)
		}
		if len(seenDirs) > maxSurveyedDirs {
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

func addZipEntry(t *tree, readers *zipReaders, entry zipEntry) error {
	switch entry.kind {
	case unix.S_IFDIR:
		return t.addDir(entry.name, entry.mtime)
	case unix.S_IFLNK:
		if entry.size >= unix.PathMax {
			return nameTooLong(entry.name)
		}
		var text []byte
		err := readers.copy(t.ctx, entry, func(data []byte) error {
			text = append(text, data...)
			return nil
		})
		if err != nil {
			return err
		}
		return t.addSymlink(entry.name, string(text), entry.mtime)
	}
	name, err := t.place(entry.name)
	if err != nil || name == "" {
		return err
	}
	if err := t.budget.spendInode(name); err != nil {
		return err
	}
	if err := t.budget.spend(entry.size); err != nil {
		return err
	}
	return t.crew.add(file{name: name, mtime: entry.mtime, size: entry.size, fill: func(out *output) error {
		return readers.copy(t.ctx, entry, out.write)
	}})
}
