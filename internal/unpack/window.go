package unpack

import (
	"context"
	"runtime/debug"
	"sync/atomic"
)

const (
	// maxWindow is the most history that a decoder may need.
	maxWindow = 2 << 30
	// smallWindow is what zstd -19 and xz -6 use. Any number of unpackings may hold that much.
	smallWindow = 8 << 20
)

// largeWindowTurn lets one unpacking at a time hold a larger window, so that their memory does not add up.
var largeWindowTurn = make(chan struct{}, 1)

var errLargeWindow = bad("the stream needs a large window")

// windowClaim is one decoder's hold on largeWindowTurn. A nil one may not have the turn.
type windowClaim struct{ large atomic.Bool }

// claim waits until the decoder may allocate a window of that size.
func (c *windowClaim) claim(ctx context.Context, window int64) error {
	switch {
	case window <= smallWindow:
		return nil
	case c == nil:
		return errLargeWindow
	case c.large.Load():
		return nil
	}
	select {
	case largeWindowTurn <- struct{}{}:
		c.large.Store(true)
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// release is called once the window is garbage.
func (c *windowClaim) release() {
	if c != nil && c.large.Load() {
		debug.FreeOSMemory()
		<-largeWindowTurn
	}
}
