package unpack

import (
	"bufio"
	"bytes"
	"context"
	"io"

	"github.com/mikelolasagasti/xz"

	"github.com/jobcache/jobcache/internal/fault"
)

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
