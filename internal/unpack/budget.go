package unpack

import "github.com/jobcache/jobcache/internal/content"

const (
	// growStep is the least that is asked of Grow, so that small files share a call.
	growStep = 1 << 20
	// maxBytes is past any disk, and keeps sums of sizes from overflowing.
	maxBytes = 1 << 60
	// inlineLinkSize is the longest link text that ext4 keeps in the inode.
	inlineLinkSize = 59
)

// budget is the disk space that Grow has granted and that is not yet used.
type budget struct {
	grow   func(bytes int64) error
	credit int64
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

func linkBytes(textLength int64) int64 {
	if textLength <= inlineLinkSize {
		return 0
	}
	return textLength
}
