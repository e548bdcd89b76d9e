package unpack

import (
	"context"
	"runtime/debug"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

const (
	// maxWindow is the most history that a zstd or xz decoder may need.
	maxWindow = 2 << 30
	// smallWindow is what zstd -19 and xz -6 use. Any number of unpackings may hold that much.
	smallWindow = 8 << 20
	// sharedWindows is what the larger windows of this process may add up to. One past it runs alone.
	sharedWindows = 128 << 20
)

var largeWindows = semaphore.NewWeighted(sharedWindows)

var errLargeWindow = bad("the stream needs a large window")

// windowClaim is one decoder's share of largeWindows. A nil one gives errLargeWindow rather than wait.
type windowClaim struct{ held atomic.Int64 }

// claim waits until the decoder of src may allocate a window of that size.
func (c *windowClaim) claim(ctx context.Context, src Input, window int64) error {
	share := min(window, sharedWindows)
	switch {
	case window <= smallWindow:
		return nil
	case c == nil:
		return errLargeWindow
	case share <= c.held.Load():
		return nil
	}
	// A slow source must not keep others waiting.
	if _, _, err := src.Whole(ctx); err != nil {
		return err
	}
	largeWindows.Release(c.held.Swap(0))
	if err := largeWindows.Acquire(ctx, share); err != nil {
		return err
	}
	c.held.Store(share)
	return nil
}

// release is called once the window is garbage.
func (c *windowClaim) release() {
	if c != nil && c.held.Load() > 0 {
		debug.FreeOSMemory()
		largeWindows.Release(c.held.Swap(0))
	}
}
