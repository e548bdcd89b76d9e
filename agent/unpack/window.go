package unpack

import (
	"context"
	"runtime/debug"

	"golang.org/x/sync/semaphore"
)

const (
	// maxWindow is the most history that a zstd or xz decoder may need.
	maxWindow = 2 << 30
	// smallWindow is what zstd -19 and xz -6 use. Any number of unpackings may hold that much.
	smallWindow = 8 << 20
	// sharedWindows is what the larger windows of this process may add up to. One that exceeds it runs alone.
	sharedWindows = 128 << 20
)

var (
	largeWindows   = semaphore.NewWeighted(sharedWindows)
	errLargeWindow = badArchive("the stream needs a large window")
)

// windowMemory is one decoder's share of largeWindows.
type windowMemory struct {
	src Input
	// smallOnly makes acquire fail with errLargeWindow rather than wait.
	smallOnly bool
	held      int64
}

// acquire waits until the decoder may allocate a window of that size.
func (m *windowMemory) acquire(ctx context.Context, window int64) error {
	share := min(window, sharedWindows)
	if window <= smallWindow || share <= m.held {
		return nil
	}
	if m.smallOnly {
		return errLargeWindow
	}
	// The download finishes first, so that a slow source does not keep others waiting.
	if _, _, err := m.src.Whole(ctx); err != nil {
		return err
	}
	m.release()
	if err := largeWindows.Acquire(ctx, share); err != nil {
		return err
	}
	m.held = share
	return nil
}

// release frees the memory of a window that is no longer used, and lets other decoders have it.
func (m *windowMemory) release() {
	if m.held > 0 {
		debug.FreeOSMemory()
		largeWindows.Release(m.held)
		m.held = 0
	}
}
