package download

import (
	"context"
	"io"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// lender has the first pieces of data.
type lender struct {
	pieces int
	final  bool
	lent   atomic.Int64
}

func (l *lender) Piece(_ context.Context, _ content.Blob, index int, length int64, receive func(io.Reader) (Hash, error)) (bool, error) {
	if index >= l.pieces {
		return false, ErrNoPeers
	}
	l.lent.Add(1)
	_, err := receive(part(data, int64(index)*PieceSize, length))
	return l.final, err
}

func (l *lender) Summary(ctx context.Context, _ content.Blob) (Summary, error) {
	pieces, err := HashPieces(ctx, part(data, 0, -1))
	return Result{Size: int64(len(data)), Pieces: pieces}.Summary(), err
}

func TestOnlyPiecesOfAWholeCopyOutlastAChangedSource(t *testing.T) {
	all := pieceCount(int64(len(data)))
	for final, kept := range map[bool]int{true: 2, false: 0} {
		request := requestFor(t, len(data), func(context.Context, int64, int64) (io.Reader, error) { return nil, source.Changed("it is new") })
		request.Peers = &lender{pieces: 2, final: final}
		_, err := Fetch(t.Context(), request)
		require.Equal(t, fault.SourceChanged, fault.ReasonOf(err))

		back := &lender{pieces: all, final: true}
		request.Peers = back
		_, err = Fetch(t.Context(), request)
		require.NoError(t, err)
		assert.EqualValues(t, all-kept, back.lent.Load())
	}
}
