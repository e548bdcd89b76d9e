// Package deflate64 decodes the zip method that Windows uses for large files. It is Deflate (RFC 1951)
// with a 64 KiB window, two more distance codes, and 16 extra bits on the last length code.
package deflate64

import (
	"errors"
	"io"
)

const (
	windowSize   = 1 << 16
	endOfBlock   = 256
	literalCodes = 288
	lastLength   = 285
	distCodes    = 32
)

var errCorrupt = errors.New("invalid Deflate64 data")

type reader struct {
	bits bitReader
	// window is a ring, which a uint16 indexes with no mask.
	window  [windowSize]byte
	written int64

	literals, distances code
	inBlock, final      bool
	stored              int // bytes left of a stored block
	length, distance    int // what is left of a match
}

// NewReader decodes the stream at src. It may read a few bytes past its end.
func NewReader(src io.ByteReader) io.Reader {
	return &reader{bits: bitReader{src: src}}
}

func (r *reader) Read(p []byte) (int, error) {
	n := 0
	for n < len(p) && r.bits.err == nil {
		var b byte
		switch {
		case r.length > 0:
			b = r.window[uint16(r.written-int64(r.distance))]
			r.length--
		case r.stored > 0:
			b = byte(r.bits.take(8))
			r.stored--
		case r.inBlock:
			symbol := r.literals.decode(&r.bits)
			if symbol >= endOfBlock {
				r.startMatch(symbol)
				continue
			}
			b = byte(symbol)
		case r.final:
			return n, io.EOF
		default:
			r.startBlock()
			continue
		}
		if r.bits.err == nil {
			p[n], r.window[uint16(r.written)] = b, b
			n++
			r.written++
		}
	}
	return n, r.bits.err
}

// startMatch acts on a symbol that is no literal.
func (r *reader) startMatch(symbol int) {
	switch index := symbol - endOfBlock - 1; {
	case symbol == endOfBlock:
		r.inBlock = false
		return
	case symbol > lastLength:
		r.bits.fail(errCorrupt)
	case symbol == lastLength:
		r.length = 3 + r.bits.take(16)
	case index < 8:
		r.length = 3 + index
	default:
		extra := index/4 - 1
		r.length = 3 + (4+index%4)<<extra + r.bits.take(extra)
	}
	if index := r.distances.decode(&r.bits); index < 4 {
		r.distance = 1 + index
	} else {
		extra := index/2 - 1
		r.distance = 1 + (2+index%2)<<extra + r.bits.take(extra)
	}
	if int64(r.distance) > r.written {
		r.bits.fail(errCorrupt)
	}
}

func (r *reader) startBlock() {
	const stored, fixed, dynamic = 0, 1, 2
	r.final = r.bits.take(1) == 1
	switch r.bits.take(2) {
	case stored:
		r.bits.take(r.bits.count % 8)
		if r.stored = r.bits.take(16); r.stored^r.bits.take(16) != 0xffff {
			r.bits.fail(errCorrupt)
		}
	case fixed:
		r.useCodes(fixedLengths[:literalCodes], fixedLengths[literalCodes:])
	case dynamic:
		r.readCodes()
	default:
		r.bits.fail(errCorrupt)
	}
}

var fixedLengths = func() (lengths [literalCodes + distCodes]byte) {
	symbol := 0
	for _, run := range []struct {
		end    int
		length byte
	}{{144, 8}, {256, 9}, {280, 7}, {literalCodes, 8}, {len(lengths), 5}} {
		for ; symbol < run.end; symbol++ {
			lengths[symbol] = run.length
		}
	}
	return lengths
}()

func (r *reader) useCodes(literals, distances []byte) {
	if r.inBlock = r.literals.build(literals) && r.distances.build(distances); !r.inBlock {
		r.bits.fail(errCorrupt)
	}
}

// readCodes reads the code lengths of a dynamic block, which are themselves coded.
func (r *reader) readCodes() {
	literals, distances, stated := 257+r.bits.take(5), 1+r.bits.take(5), 4+r.bits.take(4)
	order := [...]int{16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15}
	var metaLengths [len(order)]byte
	for _, symbol := range order[:stated] {
		metaLengths[symbol] = byte(r.bits.take(3))
	}
	var meta code
	if !meta.build(metaLengths[:]) {
		r.bits.fail(errCorrupt)
	}
	lengths := make([]byte, 0, literalCodes+distCodes)
	for len(lengths) < literals+distances && r.bits.err == nil {
		length, times := byte(0), 1
		switch symbol := meta.decode(&r.bits); {
		case symbol < 16:
			length = byte(symbol)
		case symbol == 17:
			times = 3 + r.bits.take(3)
		case symbol == 18:
			times = 11 + r.bits.take(7)
		case len(lengths) == 0:
			r.bits.fail(errCorrupt)
		default:
			length, times = lengths[len(lengths)-1], 3+r.bits.take(2)
		}
		for range times {
			lengths = append(lengths, length)
		}
	}
	if len(lengths) != literals+distances {
		r.bits.fail(errCorrupt)
		return
	}
	r.useCodes(lengths[:literals], lengths[literals:])
}
