package download

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
)

var (
	// ErrNoPeers is the answer of Peers once none is left to ask. The source then gives the rest.
	ErrNoPeers = errors.New("no peer is left")
	// ErrPeersDisagree ends a download whose pieces, each true to its hash, are not those of a peer's whole copy.
	ErrPeersDisagree = errors.New("the pieces from peers do not make up the copy that a peer has")
)

// Peers are other nodes that have a blob, or are receiving it. They are safe for concurrent use.
type Peers interface {
	// Piece calls receive with a piece's bytes, from one peer after another, until it returns the hash that the piece
	// had when it came from the source. final says that the peer's own download had ended well.
	// An error of receive that is not its reader's is returned.
	Piece(ctx context.Context, blob content.Blob, index int, length int64, receive func(io.Reader) (Hash, error)) (final bool, err error)
	// Summary waits until a peer knows that of a download that has ended well.
	Summary(ctx context.Context, blob content.Blob) (Summary, error)
}

// Summary stands for a whole blob.
type Summary struct {
	Size   int64  `json:"size"`
	Digest string `json:"digest"`
}

// Summary returns the result's.
func (r Result) Summary() Summary { return Summary{Size: r.Size, Digest: r.Pieces.Digest()} }

// borrow takes the missing pieces from peers. After ErrNoPeers those that came stay.
func (d *Download) borrow(ctx context.Context, pieces Pieces) error {
	if d.Peers == nil {
		return ErrNoPeers
	}
	size := d.Blob.Size
	// With no size there are no pieces to ask for, and with no version only a digest tells one copy from another.
	if size < 0 {
		if err := d.expect(ctx); err != nil {
			return err
		}
		size = d.expected.Size
		pieces = make(Pieces, pieceCount(size))
	}
	var spans []*span
	for i, hash := range pieces {
		if start := int64(i) * PieceSize; hash == (Hash{}) {
			spans = append(spans, &span{start: start, pos: start, end: min(start+PieceSize, size)})
		}
	}
	d.update(func() { d.spans, d.pieces, d.size = spans, pieces, size })

	var taken atomic.Int64
	group, borrowing := errgroup.WithContext(ctx)
	for range min(MaxRanges, len(spans)) {
		group.Go(func() error {
			for next := taken.Add(1) - 1; next < int64(len(spans)); next = taken.Add(1) - 1 {
				if isFinal, err := d.borrowPiece(borrowing, spans[next]); err != nil {
					return err
				} else if isFinal {
					d.final.Add(1)
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	// Two pieces may be from two holders, whose copies differ if the source was replaced and kept its version.
	if d.expected == nil && (d.Verified || len(pieces) <= 1 && d.onlyFinalPieces()) {
		return nil
	}
	return d.confirmBorrowed(ctx)
}

// onlyFinalPieces reports whether each whole piece came, in this try, from a peer whose download had ended well.
func (d *Download) onlyFinalPieces() bool {
	var whole int64
	for _, hash := range d.pieces {
		if hash != (Hash{}) {
			whole++
		}
	}
	return whole == d.final.Load()
}

func (d *Download) expect(ctx context.Context) error {
	summary, err := d.Peers.Summary(ctx, d.Blob)
	if err != nil {
		return err
	}
	if d.Blob.Size < 0 && summary.Size > d.room && d.Grow != nil {
		if err := d.Grow(summary.Size - d.room); err != nil {
			return err
		}
		d.room = summary.Size
	}
	d.update(func() {
		d.expected = &summary
		d.wake(wholeBlob)
	})
	return nil
}

// confirmBorrowed stands in for confirm. Pieces that were passed on as they arrived may be of a source that was
// changing, which only the end of the first node's download tells.
func (d *Download) confirmBorrowed(ctx context.Context) error {
	if d.expected == nil {
		if err := d.expect(ctx); errors.Is(err, ErrNoPeers) {
			return d.confirm(ctx)
		} else if err != nil {
			return err
		}
	}
	if *d.expected != (Result{Size: d.size, Pieces: d.pieces}).Summary() {
		return ErrPeersDisagree
	}
	return nil
}

// borrowPiece lets other nodes have a piece's bytes as they come, but readers only once its hash has matched.
func (d *Download) borrowPiece(ctx context.Context, s *span) (final bool, err error) {
	if err := d.Gate.awaitResume(ctx); err != nil {
		return false, err
	}
	index := int(s.start / PieceSize)
	void := func() {
		s.hasher = pieceHasher{}
		if s.loose > 0 {
			d.update(func() {
				if d.voided == nil {
					d.voided = map[int]int{}
				}
				s.loose = 0
				d.voided[index]++
				d.wake(index)
			})
		}
	}
	final, err = d.Peers.Piece(ctx, d.Blob, index, s.end-s.start, func(body io.Reader) (Hash, error) {
		void()
		if err := d.receiveLoose(s, index, body); err != nil {
			return Hash{}, err
		}
		return s.hasher.finish()[0], nil
	})
	if err != nil {
		void()
		return false, err
	}
	if d.Durable && s.end-s.start == PieceSize {
		startWriteBack(d.File, s.start, PieceSize)
	}
	d.update(func() { s.pos, s.loose = s.end, 0 })
	return final, d.finish(s)
}

func (d *Download) receiveLoose(s *span, index int, body io.Reader) error {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	for at := s.start; at < s.end; {
		part := buffer[:min(serialWrite, s.end-at)]
		if _, err := io.ReadFull(body, part); err != nil {
			return err
		}
		if _, err := d.File.WriteAt(part, at); err != nil {
			return err
		}
		s.hasher.write(part)
		at += int64(len(part))
		d.update(func() {
			s.loose = at - s.start
			d.wake(index)
		})
	}
	return nil
}

// restOfStream returns the span that one connection to the source fills, after whatever peers have brought.
func (d *Download) restOfStream() *span {
	rest := &span{end: d.Blob.Size}
	d.update(func() {
		kept := max(slices.Index(d.pieces, Hash{}), 0)
		if !d.joinable && d.expected != nil {
			kept = 0
			d.restarts++
		}
		rest.start, rest.pos = int64(kept)*PieceSize, int64(kept)*PieceSize
		d.spans, d.pieces, d.size, d.expected = []*span{rest}, d.pieces[:kept], rest.pos, nil
	})
	return rest
}
