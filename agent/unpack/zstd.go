package unpack

import (
	"bufio"
	"context"
	"io"
	"math"
	"runtime"
	"sort"

	"github.com/klauspost/compress/zstd"

	"github.com/jobcache/jobcache/internal/fault"
)

const (
	zstdMagic = "\x28\xb5\x2f\xfd"
	// zstdWindowByte is where a frame that is not a single segment states its window.
	zstdWindowByte   = 5
	zstdBlockHeader  = 3
	zstdMaxBlock     = 128 << 10
	zstdChecksumSize = 4
)

func isSkippableFrame(head []byte) bool {
	return len(head) >= 4 && head[0]&0xf0 == 0x50 && string(head[1:4]) == "\x2a\x4d\x18"
}

// newZstdReader returns an io.Closer if it starts goroutines.
// The agent has four processors on a node of two cores, where writing the files needs the second core.
func newZstdReader(ctx context.Context, file *bufio.Reader, window *windowMemory) (io.Reader, error) {
	frames := &zstdFrames{ctx: ctx, file: file, window: window}
	if runtime.GOMAXPROCS(0) > 4 {
		return newParallelZstd(frames)
	}
	return zstd.NewReader(frames,
		zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true), zstd.WithDecoderMaxWindow(maxWindow))
}

// zstdFrames passes a zstd stream on, with each large window cut down to what its frame can fill.
// `tar c | zstd --long=31` states 2 GiB however small the tar is, and the decoder allocates what is stated.
type zstdFrames struct {
	ctx    context.Context
	file   *bufio.Reader
	window *windowMemory

	// offset is the position in the file.
	offset int64
	// unread is what is left of the current header or block.
	unread      int64
	inFrame     bool
	hasChecksum bool
	// blocks counts those that have begun.
	blocks int64
	ended  bool
}

func (f *zstdFrames) betweenFrames() bool { return f.unread == 0 && !f.inFrame }

func (f *zstdFrames) Read(p []byte) (int, error) {
	var err error
	if f.unread == 0 && f.inFrame {
		err = f.nextBlock()
	} else if f.unread == 0 {
		err = f.nextFrame()
	}
	if err != nil {
		return 0, err
	}
	n, err := f.file.Read(p[:min(int64(len(p)), f.unread)])
	f.offset += int64(n)
	f.unread -= int64(n)
	if err != nil {
		return n, damaged("the zstd stream", err)
	}
	return n, nil
}

func (f *zstdFrames) nextFrame() error {
	raw, _ := f.file.Peek(zstd.HeaderMaxSize + len(zstdMagic)) // Into reports a failed read.
	if f.ended = allZero(raw); f.ended {
		return io.EOF // Zeros may follow the last frame, since bsdtar pads what it writes to a pipe.
	}
	var header zstd.Header
	if err := header.Decode(raw); err != nil {
		return damaged("the zstd stream", err)
	}
	if header.Skippable {
		f.unread = int64(header.HeaderSize) + int64(header.SkippableSize)
		return nil
	}
	if header.DictionaryID != 0 {
		return badArchive("the zstd stream needs a dictionary; compress it without one")
	}
	window := header.WindowSize
	if header.SingleSegment {
		window = header.FrameContentSize
	}
	if window > maxWindow {
		return fault.New(fault.TooLarge,
			"the zstd window is %d MiB, past the limit of 2 GiB; compress it with --long=31 or less", window>>20)
	}
	f.unread, f.inFrame, f.hasChecksum = int64(header.HeaderSize), true, header.HasCheckSum
	if window <= smallWindow || header.SingleSegment {
		return f.window.acquire(f.ctx, int64(window))
	}
	needed, err := f.measureFrame(f.offset+int64(header.HeaderSize), int64(window))
	if err != nil {
		return err
	}
	raw[zstdWindowByte] = min(raw[zstdWindowByte], windowDescriptor(needed)) // This edits the buffer that Read uses.
	return f.window.acquire(f.ctx, needed)
}

func (f *zstdFrames) nextBlock() error {
	raw, err := f.file.Peek(zstdBlockHeader)
	if err != nil {
		return damaged("the zstd stream", err)
	}
	length, last := zstdBlock(raw)
	f.unread, f.inFrame, f.blocks = length, !last, f.blocks+1
	if last && f.hasChecksum {
		f.unread += zstdChecksumSize
	}
	return nil
}

// measureFrame returns the most that a frame's blocks, which start at offset, can decode to. It stops at limit.
func (f *zstdFrames) measureFrame(offset, limit int64) (int64, error) {
	whole, _, err := f.window.src.Whole(f.ctx)
	if err != nil {
		return 0, err
	}
	var most int64
	raw := make([]byte, zstdBlockHeader)
	for last := false; !last && most < limit; most += zstdMaxBlock {
		if n, err := whole.ReadAt(raw, offset); n < len(raw) {
			return 0, damaged("the zstd stream", err)
		}
		var length int64
		length, last = zstdBlock(raw)
		offset += length
	}
	return most, nil
}

// zstdBlock reads a block's header. The length includes it.
func zstdBlock(raw []byte) (length int64, last bool) {
	const runLength = 1
	bits := int64(raw[0]) | int64(raw[1])<<8 | int64(raw[2])<<16
	length = bits >> 3
	if bits>>1&3 == runLength {
		length = 1
	}
	return zstdBlockHeader + length, bits&1 != 0
}

// windowDescriptor encodes the smallest window of at least that size (RFC 8878, 3.1.1.1.2).
func windowDescriptor(size int64) byte {
	return byte(sort.Search(math.MaxUint8, func(descriptor int) bool {
		base := int64(1) << (10 + descriptor>>3)
		return base+base/8*int64(descriptor&7) >= size
	}))
}
