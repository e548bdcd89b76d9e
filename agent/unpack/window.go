package unpack

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"runtime/debug"

	"github.com/mikelolasagasti/xz"
	"golang.org/x/sync/semaphore"

	"github.com/jobcache/jobcache/internal/fault"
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

var errLargeDictionary = fault.New(fault.TooLarge,
	"the xz dictionary is past the limit of 2 GiB (64 MiB if it grows along the file); compress it with xz -9 or less")

func newXzReader(ctx context.Context, file *bufio.Reader, window *windowMemory) (io.Reader, error) {
	dictionary := firstXzDictionary(file)
	if dictionary > maxWindow {
		return nil, errLargeDictionary
	}
	if err := window.acquire(ctx, dictionary); err != nil {
		return nil, err
	}
	return xz.NewReader(file, uint32(max(dictionary, xz.DefaultDictMax)))
}

// firstXzDictionary returns the dictionary size in the first block's header, or 0. The decoder checks the header later.
func firstXzDictionary(file *bufio.Reader) int64 {
	const streamHeader, maxBlockHeader, lzma2Filter, maxSizeCode = 12, 1024, "\x21\x01", 40
	head, _ := file.Peek(streamHeader + maxBlockHeader)
	if len(head) <= streamHeader {
		return 0
	}
	block := head[streamHeader:]
	block = block[:min(int(block[0])*4, len(block))]
	at := bytes.LastIndex(block, []byte(lzma2Filter)) + len(lzma2Filter) // It is always the last filter.
	if at < len(lzma2Filter) || at == len(block) || block[at] > maxSizeCode {
		return 0
	}
	return int64(2+block[at]&1) << (block[at]/2 + 11)
}
