package deflate64

import (
	"errors"
	"io"
	"math/bits"
)

const (
	maxCodeLength = 15
	quickBits     = 10
)

// bitReader reads bits, lowest first. It keeps its first error, so that callers need not check each step.
type bitReader struct {
	src   io.ByteReader
	held  uint32
	count int
	err   error
}

func (b *bitReader) fail(err error) {
	if b.err == nil {
		b.err = err
	}
}

// peek returns the next n bits, at most 16, with zeros for those past the end.
func (b *bitReader) peek(n int) int {
	for b.count < n {
		next, err := b.src.ReadByte()
		if err != nil {
			if !errors.Is(err, io.EOF) {
				b.fail(err)
			}
			break
		}
		b.held |= uint32(next) << b.count
		b.count += 8
	}
	return int(b.held & (1<<n - 1))
}

func (b *bitReader) take(n int) int {
	value := b.peek(n)
	if b.count < n {
		b.fail(io.ErrUnexpectedEOF)
		return 0
	}
	b.held >>= n
	b.count -= n
	return value
}

// code is a canonical Huffman code.
type code struct {
	// quick maps the next quickBits to symbol<<4 | length, or to 0 if the code is longer.
	quick [1 << quickBits]uint16
	// For each length: its first code, its number of codes, and where its symbols start.
	first, count, start [maxCodeLength + 1]int
	symbols             [literalCodes]uint16
}

// build reports whether a code with these lengths, one for each symbol, can exist.
func (c *code) build(lengths []byte) bool {
	*c = code{}
	for _, length := range lengths {
		c.count[length]++
	}
	c.count[0] = 0
	for length := 1; length <= maxCodeLength; length++ {
		c.first[length] = (c.first[length-1] + c.count[length-1]) << 1
		c.start[length] = c.start[length-1] + c.count[length-1]
		if c.first[length]+c.count[length] > 1<<length {
			return false
		}
	}
	var used [maxCodeLength + 1]int
	for symbol, length := range lengths {
		if length == 0 {
			continue
		}
		rank := used[length]
		used[length]++
		c.symbols[c.start[length]+rank] = uint16(symbol)
		if length <= quickBits {
			for i := int(bits.Reverse16(uint16(c.first[length]+rank)) >> (16 - length)); i < len(c.quick); i += 1 << length {
				c.quick[i] = uint16(symbol)<<4 | uint16(length)
			}
		}
	}
	return true
}

func (c *code) decode(b *bitReader) int {
	next := b.peek(maxCodeLength)
	if entry := c.quick[next&(1<<quickBits-1)]; entry != 0 {
		b.take(int(entry & 15))
		return int(entry >> 4)
	}
	reversed := int(bits.Reverse16(uint16(next)))
	for length := quickBits + 1; length <= maxCodeLength; length++ {
		if rank := reversed>>(16-length) - c.first[length]; rank >= 0 && rank < c.count[length] {
			b.take(length)
			return int(c.symbols[c.start[length]+rank])
		}
	}
	b.fail(errCorrupt)
	return 0
}
