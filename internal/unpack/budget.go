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
	// maxBytes is past any disk, and keeps sums of sizes from overflowing.
	maxBytes = 1 << 60
	// inlineLinkSize is the longest link text that ext4 keeps in the inode.
	inlineLinkSize = 59
)

// budget is the disk space and the inodes that have been granted and are not yet used.
type budget struct {
	grow   func(bytes int64) error
	credit int64
	// nameCredit is what is left of the last block that was spent on names.
	nameCredit int64

	growInodes                func(count int64) error
	grantedInodes, usedInodes int64
}

// ask obtains exactly that much credit.
func (b *budget) ask(bytes int64) error {
	if b.grow != nil && bytes > 0 {
		if err := b.grow(bytes); err != nil {
			return err
		}
	}
	b.credit += bytes
	return nil
}

// spend must precede the write that it pays for.
func (b *budget) spend(bytes int64) error {
	bytes = content.WholeBlocks(bytes)
	if bytes > b.credit {
		if err := b.ask(max(bytes-b.credit, growStep)); err != nil {
			return err
		}
	}
	b.credit -= bytes
	return nil
}

// askInodes obtains this many inodes in all.
func (b *budget) askInodes(total int64) error {
	if total <= b.grantedInodes {
		return nil
	}
	if b.growInodes != nil {
		if err := b.growInodes(total - b.grantedInodes); err != nil {
			return err
		}
	}
	b.grantedInodes = total
	return nil
}

// spendInode must precede the making of a file, a directory or a symbolic link.
func (b *budget) spendInode(name string) error {
	if b.usedInodes == b.grantedInodes {
		if err := b.askInodes(b.usedInodes + min(max(b.usedInodes/16, minInodeStep), maxInodeStep)); err != nil {
			return err
		}
	}
	b.usedInodes++
	return b.spendName(name)
}

// spendName pays for a name in its directory, which is all that an empty file or a hard link takes.
func (b *budget) spendName(name string) error {
	b.nameCredit -= nameBytes(name)
	if b.nameCredit >= 0 {
		return nil
	}
	b.nameCredit += content.BlockSize
	return b.spend(content.BlockSize)
}

// nameBytes is the size of an ext4 directory entry, in a block that is two thirds full.
func nameBytes(name string) int64 { return int64(12+len(path.Base(name))) * 3 / 2 }

func linkBytes(textLength int64) int64 {
	if textLength <= inlineLinkSize {
		return 0
	}
	return textLength
}
