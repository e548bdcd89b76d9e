package unpack

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"math"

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

type zstdReader struct {
	*zstd.Decoder
	memory *windowClaim
}

func newZstdReader(ctx context.Context, packed *bufio.Reader, src Input, memory *windowClaim) (io.ReadCloser, error) {
	frames := &zstdFrames{ctx: ctx, packed: packed, src: src, memory: memory}
	decoder, err := zstd.NewReader(frames, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(true), zstd.WithDecoderMaxWindow(maxWindow))
	return &zstdReader{decoder, memory}, err
}

func (r *zstdReader) Close() error {
	r.Decoder.Close()
	r.Decoder = nil
	r.memory.release()
	return nil
}

// zstdFrames passes a zstd stream on, with each large window cut down to what its frame can fill.
// `tar c | zstd --long=31` states 2 GiB however small the tar is, and the decoder allocates what is stated.
type zstdFrames struct {
	ctx    context.Context
	packed *bufio.Reader
	src    Input
	memory *windowClaim

	offset   int64  // in src, of what packed gives next
	header   []byte // to pass on first
	verbatim int64  // bytes of packed to pass on after that
	inFrame  bool
	checksum bool
}

func (f *zstdFrames) Read(p []byte) (int, error) {
	if len(f.header) == 0 && f.verbatim == 0 {
		next := f.nextFrame
		if f.inFrame {
			next = f.nextBlock
		}
		if err := next(); err != nil {
			return 0, err
		}
	}
	if len(f.header) > 0 {
		n := copy(p, f.header)
		f.header = f.header[n:]
		return n, nil
	}
	n, err := f.packed.Read(p[:min(int64(len(p)), f.verbatim)])
	f.offset += int64(n)
	f.verbatim -= int64(n)
	if err != nil {
		return n, damaged("the zstd stream", err)
	}
	return n, nil
}

func (f *zstdFrames) nextFrame() error {
	raw, err := f.packed.Peek(zstd.HeaderMaxSize + len(zstdMagic))
	if len(raw) == 0 {
		return err
	}
	var header zstd.Header
	if err := header.Decode(raw); err != nil {
		return damaged("the zstd stream", err)
	}
	if header.Skippable {
		f.verbatim = int64(header.HeaderSize) + int64(header.SkippableSize)
		return nil
	}
	if header.DictionaryID != 0 {
		return bad("the zstd stream needs a dictionary; compress it without one")
	}
	window := header.WindowSize
	if header.SingleSegment {
		window = header.FrameContentSize
	}
	if window > maxWindow {
		return fault.New(fault.TooLarge, "the zstd window is %d MiB, past the limit of 2 GiB; compress it with --long=31 or less", window>>20)
	}
	f.header = bytes.Clone(raw[:header.HeaderSize])
	f.inFrame, f.checksum = true, header.HasCheckSum
	f.offset += int64(header.HeaderSize)
	if _, err := f.packed.Discard(header.HeaderSize); err != nil {
		return err
	}
	needed := int64(window)
	if needed > smallWindow && !header.SingleSegment {
		if needed, err = f.measureFrame(needed); err != nil {
			return err
		}
		f.header[zstdWindowByte] = min(f.header[zstdWindowByte], windowDescriptor(needed))
	}
	return f.memory.claim(f.ctx, f.src, needed)
}

func (f *zstdFrames) nextBlock() error {
	raw, err := f.packed.Peek(zstdBlockHeader)
	if err != nil {
		return damaged("the zstd stream", err)
	}
	length, last := zstdBlock(raw)
	f.verbatim, f.inFrame = length, !last
	if last && f.checksum {
		f.verbatim += zstdChecksumSize
	}
	return nil
}

// measureFrame returns the most that the frame which starts at offset can decode to, counting no further than limit.
func (f *zstdFrames) measureFrame(limit int64) (int64, error) {
	whole, _, err := f.src.Whole(f.ctx)
	if err != nil {
		return 0, err
	}
	var most int64
	raw := make([]byte, zstdBlockHeader)
	for offset, last := f.offset, false; !last && most < limit; most += zstdMaxBlock {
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
	for descriptor := range byte(math.MaxUint8) {
		if base := int64(1) << (10 + descriptor>>3); base+base/8*int64(descriptor&7) >= size {
			return descriptor
		}
	}
	return math.MaxUint8
}
