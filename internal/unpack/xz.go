package unpack

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"

	"github.com/mikelolasagasti/xz"

	"github.com/jobcache/jobcache/internal/fault"
)

type xzReader struct {
	stream *xz.Reader
	memory *windowClaim
}

func newXzReader(ctx context.Context, packed *bufio.Reader, src Input, memory *windowClaim) (io.ReadCloser, error) {
	dictionary := firstXzDictionary(packed)
	if dictionary > maxWindow {
		return nil, xzDictionaryTooLarge()
	}
	if err := memory.claim(ctx, src, dictionary); err != nil {
		return nil, err
	}
	stream, err := xz.NewReader(packed, uint32(max(dictionary, xz.DefaultDictMax)))
	if err != nil {
		memory.release()
		return nil, err
	}
	return &xzReader{stream, memory}, nil
}

func (r *xzReader) Read(p []byte) (int, error) {
	n, err := r.stream.Read(p)
	if errors.Is(err, xz.ErrMemlimit) {
		err = xzDictionaryTooLarge()
	}
	return n, err
}

func (r *xzReader) Close() error {
	r.stream = nil
	r.memory.release()
	return nil
}

func xzDictionaryTooLarge() error {
	return fault.New(fault.TooLarge, "the xz dictionary is past the limit of 2 GiB (64 MiB if it grows along the file); compress it with xz -9 or less")
}

// firstXzDictionary returns the dictionary size in the first block's header, or 0. The decoder checks that header later.
func firstXzDictionary(packed *bufio.Reader) int64 {
	const streamHeader, maxBlockHeader, lzma2Filter, maxSizeCode = 12, 1024, "\x21\x01", 40
	head, _ := packed.Peek(streamHeader + maxBlockHeader)
	if len(head) <= streamHeader {
		return 0
	}
	block := head[streamHeader:]
	block = block[:min(int(block[0])*4, len(block))]
	at := bytes.LastIndex(block, []byte(lzma2Filter)) + len(lzma2Filter) // always the last filter
	if at < len(lzma2Filter) || at == len(block) || block[at] > maxSizeCode {
		return 0
	}
	return int64(2+block[at]&1) << (block[at]/2 + 11)
}
