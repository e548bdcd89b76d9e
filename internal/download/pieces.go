package download

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"slices"
	"sync"

	"lukechampine.com/blake3"
)

// PieceSize is how many bytes each hash covers. Stored hashes and digests depend on it.
const PieceSize = 4 << 20

// Hash is the BLAKE3 of one piece. As text it is hex.
type Hash [32]byte

// MarshalText implements encoding.TextMarshaler.
func (h Hash) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, h[:]), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *Hash) UnmarshalText(text []byte) error {
	if len(text) != hex.EncodedLen(len(h)) {
		return fmt.Errorf("a piece's hash has %d digits, not %d", len(text), hex.EncodedLen(len(h)))
	}
	_, err := hex.Decode(h[:], text)
	return err
}

// Pieces is a blob's hashes in order. The last piece may be short, and an empty blob has none.
type Pieces []Hash

// Digest stands for the whole blob, however it was fetched: "blake3-4m:" and the BLAKE3 of the hashes, in hex.
func (p Pieces) Digest() string {
	hasher := blake3.New(len(Hash{}), nil)
	for _, hash := range p {
		_, _ = hasher.Write(hash[:])
	}
	return fmt.Sprintf("blake3-4m:%x", hasher.Sum(nil))
}

// HashPieces reads r to its end.
func HashPieces(ctx context.Context, r io.Reader) (Pieces, error) {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	var hasher pieceHasher
	for ctx.Err() == nil {
		n, err := r.Read(buffer[:])
		hasher.write(buffer[:n])
		if err == io.EOF {
			return hasher.finish(), nil
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, context.Cause(ctx)
}

func pieceCount(size int64) int { return int((size + PieceSize - 1) / PieceSize) }

// serialWrite is the most that blake3 hashes without starting goroutines, which our connections would only compete with.
const serialWrite = 64 << 10

var hashers = sync.Pool{New: func() any { return blake3.New(len(Hash{}), nil) }}

// pieceHasher hashes bytes that start at a piece's boundary.
type pieceHasher struct {
	done Pieces
	// current has taken filled bytes, and is nil between pieces.
	current *blake3.Hasher
	filled  int
}

func (h *pieceHasher) write(data []byte) {
	for len(data) > 0 {
		if h.current == nil {
			h.current = hashers.Get().(*blake3.Hasher)
		}
		n := min(len(data), PieceSize-h.filled)
		for part := range slices.Chunk(data[:n], serialWrite) {
			_, _ = h.current.Write(part)
		}
		data = data[n:]
		if h.filled += n; h.filled == PieceSize {
			h.finish()
		}
	}
}

// finish ends the current piece, and returns all hashes so far.
func (h *pieceHasher) finish() Pieces {
	if h.current != nil {
		var hash Hash
		h.current.Sum(hash[:0])
		h.current.Reset()
		hashers.Put(h.current)
		h.done, h.current, h.filled = append(h.done, hash), nil, 0
	}
	return h.done
}
