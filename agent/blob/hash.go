package blob

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
	"lukechampine.com/blake3"
)

// PieceSize is how many bytes each hash covers. Stored hashes and digests depend on it.
const PieceSize = 4 << 20

// PieceCount returns how many pieces a blob has. An empty one has none.
func PieceCount(size int64) int { return int((size + PieceSize - 1) / PieceSize) }

// PieceRange returns where a piece is in a blob of that size. The last piece may be short.
func PieceRange(size int64, index int) (offset, length int64) {
	offset = int64(index) * PieceSize
	return offset, min(PieceSize, size-offset)
}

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

// Hashes describes a whole blob.
type Hashes struct {
	Size   int64
	Pieces []Hash
}

// Sum stands for all of the blob's bytes, however they were fetched. It is the BLAKE3 of the pieces' hashes.
func (h Hashes) Sum() Hash {
	var hasher Hasher
	for _, piece := range h.Pieces {
		_, _ = hasher.Write(piece[:])
	}
	return hasher.Sum()
}

// Digest is Sum in the form that pins and footprints store.
func (h Hashes) Digest() string { return fmt.Sprintf("blake3-4m:%x", [32]byte(h.Sum())) }

// Hasher computes the hash of one piece. The zero value is ready to use.
type Hasher struct{ state *blake3.Hasher }

// serialWrite is the most that blake3 hashes without starting goroutines, which would compete with our connections.
const serialWrite = 64 << 10

var states = sync.Pool{New: func() any { return blake3.New(len(Hash{}), nil) }}

// Write never fails.
func (h *Hasher) Write(data []byte) (int, error) {
	if h.state == nil {
		h.state = states.Get().(*blake3.Hasher)
	}
	for part := range slices.Chunk(data, serialWrite) {
		_, _ = h.state.Write(part)
	}
	return len(data), nil
}

// Sum returns the hash of what was written, and makes the Hasher ready for another piece.
func (h *Hasher) Sum() (hash Hash) {
	_, _ = h.Write(nil) // There may have been no write yet.
	h.state.Sum(hash[:0])
	h.state.Reset()
	states.Put(h.state)
	h.state = nil
	return hash
}

// StreamHasher computes the Hashes of a file that is written to it in order. The zero value is ready to use.
type StreamHasher struct {
	hashes Hashes
	piece  Hasher
}

// Write never fails.
func (s *StreamHasher) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		n, _ := s.piece.Write(rest[:min(int64(len(rest)), PieceSize-s.hashes.Size%PieceSize)])
		rest = rest[n:]
		s.hashes.Size += int64(n)
		if s.hashes.Size%PieceSize == 0 {
			s.hashes.Pieces = append(s.hashes.Pieces, s.piece.Sum())
		}
	}
	return len(data), nil
}

// Finish returns the hashes of what was written. It is called once.
func (s *StreamHasher) Finish() Hashes {
	if s.hashes.Size%PieceSize != 0 {
		s.hashes.Pieces = append(s.hashes.Pieces, s.piece.Sum())
	}
	return s.hashes
}

// The allocator puts an object of this size on a page boundary, as reads with O_DIRECT need.
type buffer = [256 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// WithBuffer lends use a buffer of BlockSize bytes.
func WithBuffer(use func([]byte)) {
	pooled := buffers.Get().(*buffer)
	defer buffers.Put(pooled)
	use(pooled[:])
}

// Copy is io.Copy with a pooled buffer, of a size that suits files.
func Copy(to io.Writer, from io.Reader) (int64, error) {
	pooled := buffers.Get().(*buffer)
	defer buffers.Put(pooled)
	// The wrappers hide WriteTo and ReadFrom, which would bring buffers of their own.
	return io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, pooled[:])
}

// Zeros returns the hash of a full piece of zeros.
var Zeros = sync.OnceValue(func() Hash { return blake3.Sum256(make([]byte, PieceSize)) })

// HashAll reads r from its start to its end. It skips the holes of a sparse file, which may be terabytes long.
func HashAll(ctx context.Context, r io.ReadSeeker) (hashes Hashes, err error) {
	for ctx.Err() == nil {
		var hasher Hasher
		n, err := Copy(&hasher, io.LimitReader(r, PieceSize))
		hash := hasher.Sum()
		if n > 0 {
			hashes.Size, hashes.Pieces = hashes.Size+n, append(hashes.Pieces, hash)
		}
		if n == PieceSize && err == nil && hash == Zeros() {
			err = hashes.skipHole(r)
		}
		if n < PieceSize || err != nil {
			return hashes, err
		}
	}
	return hashes, context.Cause(ctx)
}

// skipHole adds the full pieces that lie in a hole at h.Size, and moves r past them.
func (h *Hashes) skipHole(r io.Seeker) error {
	end, err := r.Seek(h.Size, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) { // The hole reaches to the end of the file.
		end, err = r.Seek(0, io.SeekEnd)
	}
	for err == nil && h.Size+PieceSize <= end { // After an error, the hole is simply read.
		h.Size, h.Pieces = h.Size+PieceSize, append(h.Pieces, Zeros())
	}
	_, err = r.Seek(h.Size, io.SeekStart)
	return err
}
