package unpack

import (
	"path"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	// growStep is the least that is asked of Grow, so that small files share a call.
	growStep = 1 << 20
	// GrowInodes is asked for a sixteenth of those granted so far, within these bounds.
	minInodeStep, maxInodeStep = 8, 1024
	// maxBytes is larger than any disk, and keeps sums of sizes from overflowing.
	maxBytes = 1 << 60
	// inlineLinkSize is the longest link text that ext4 keeps in the inode.
	inlineLinkSize = 59
)

// reservation is the disk space and the inodes that the caller has granted. Each write is counted before it is made.
type reservation struct {
	grow      func(bytes int64) error
	freeBytes int64
	// freeNameBytes is what is left of the last block that was used for names.
	freeNameBytes int64

	growInodes                func(count int64) error
	grantedInodes, usedInodes int64
}

// growBy obtains exactly that many more bytes.
func (r *reservation) growBy(bytes int64) error {
	r.freeBytes += bytes
	if r.grow == nil || bytes == 0 {
		return nil
	}
	return r.grow(bytes)
}

// growInodesTo obtains this many inodes in all.
func (r *reservation) growInodesTo(total int64) error {
	more := max(total-r.grantedInodes, 0)
	r.grantedInodes += more
	if r.growInodes == nil || more == 0 {
		return nil
	}
	return r.growInodes(more)
}

func (r *reservation) useBytes(bytes int64) error {
	r.freeBytes -= content.WholeBlocks(bytes)
	if r.freeBytes >= 0 {
		return nil
	}
	return r.growBy(max(-r.freeBytes, growStep))
}

// useInode counts a file, a directory or a symbolic link that takes this many bytes.
func (r *reservation) useInode(name string, bytes int64) error {
	if r.usedInodes == r.grantedInodes {
		if err := r.growInodesTo(r.usedInodes + min(max(r.usedInodes/16, minInodeStep), maxInodeStep)); err != nil {
			return err
		}
	}
	r.usedInodes++
	if err := r.useName(name); err != nil {
		return err
	}
	return r.useBytes(bytes)
}

// useName counts a name in its directory, which is all that a hard link takes.
func (r *reservation) useName(name string) error {
	r.freeNameBytes -= nameBytes(name)
	if r.freeNameBytes >= 0 {
		return nil
	}
	r.freeNameBytes += content.BlockSize
	return r.useBytes(content.BlockSize)
}

// nameBytes is the size of an ext4 directory entry, in a block that is two thirds full.
func nameBytes(name string) int64 { return int64(12+len(path.Base(name))) * 3 / 2 }

func linkBytes(textLength int64) int64 {
	if textLength <= inlineLinkSize {
		return 0
	}
	return textLength
}
