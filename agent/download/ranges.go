package download

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// maxRangePieces gives the ranges of 16 MiB that object stores serve best.
	maxRangePieces = 4
	// minRounds is the fewest ranges that each connection gets. With one each, the start of the blob would be complete
	// only at the very end, and could not be unpacked or verified meanwhile.
	minRounds = 4
	// rangeSeconds is how long a range of several pieces may take. More connections cannot help with one that has begun.
	rangeSeconds = 0.5
	// On connections that need over a second for a piece, the last pieces and those that a reader waits for come in
	// parts of this size.
	partSize = 1 << 20
)

// fromOrigin gets the missing pieces in parallel ranges or, if the source has none, in one stream.
func (t *Transfer) fromOrigin(ctx context.Context) (err error) {
	t.atOrigin.Store(true)
	defer func() { t.sourceChanged = fault.ReasonOf(err) == fault.SourceChanged }()
	if t.Blob.Size > oneRequest {
		err = t.fetchRanges(ctx, t.Pieces.Missing(t.Blob.Size))
	}
	if t.Blob.Size <= oneRequest || errors.Is(err, source.ErrNoRanges) {
		err = t.fetchStream(ctx)
	}
	if err != nil || t.Blob.Version == "" || t.Checksummed || t.Pieces.Hashes().Size <= oneRequest {
		return err
	}
	// A web server labels a response when it starts, so a file that is overwritten in place goes on flowing under its
	// old version. One more request shows that.
	err = t.Origin.Read(ctx, origin.Request{Blob: t.Blob, Length: 1, Urgent: t.readers.waiting}, io.Discard)
	if errors.Is(err, source.ErrNoRanges) {
		return nil
	}
	return err
}

// nextRange returns how many of the missing pieces, from a position on, go into the next range.
func (t *Transfer) nextRange(missing []int, at int) (pieces int) {
	quick := int(t.Origin.ConnectionRate() * rangeSeconds / blob.PieceSize)
	longest := min(maxRangePieces, quick, len(missing)/(t.Origin.Connections()*minRounds), len(missing)-at)
	for pieces = 1; pieces < longest && missing[at+pieces] == missing[at]+pieces; {
		pieces++
	}
	return pieces
}

// fetchRanges always has one range waiting for a connection, so that the blobs of a directory take turns.
func (t *Transfer) fetchRanges(ctx context.Context, missing []int) error {
	r := &ranges{Transfer: t, changed: make(chan struct{}, 1)}
	r.group, r.groupCtx = errgroup.WithContext(ctx)
	for len(missing) > 0 && r.awaitTurn() {
		at, distance := 0, -1
		if !t.Checksummed { // A digest is computed in order, and a reader can have no piece before all of them.
			at, distance = t.readers.next(missing, t.Origin.Connections())
		}
		first, pieces := missing[at], t.nextRange(missing, at)
		// Peers take a piece's bytes as they come, which they cannot if it comes in parts.
		rate := t.Origin.ConnectionRate()
		inParts := rate > 0 && rate < blob.PieceSize && (distance == 0 || len(missing) < t.Origin.Connections()) &&
			!t.Origin.Followed()
		missing = without(missing, at, pieces)
		if inParts && pieces == 1 {
			r.beginParts(first)
			continue
		}
		w, offset := t.Pieces.NewWriter(first), int64(first)*blob.PieceSize
		r.begin(offset, min(int64(pieces)*blob.PieceSize, t.Blob.Size-offset), w, w.Close)
	}
	return cmp.Or(r.group.Wait(), context.Cause(ctx))
}

// ranges is the requests of one call of fetchRanges.
type ranges struct {
	*Transfer
	group    *errgroup.Group
	groupCtx context.Context
	begun    int
	// waiting counts those of the running ranges that have not had a connection yet.
	running, waiting atomic.Int64
	served           atomic.Bool
	changed          chan struct{}
}

func (r *ranges) notify() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

// awaitTurn waits until another range may begin. It returns false once one has failed.
func (r *ranges) awaitTurn() bool {
	// Only this many ranges begin before the source has served one, since one that does not sends the whole blob.
	const probes = 2
	// A range that has failed holds no connection while it waits to try again, so running has a limit of its own.
	for r.begun == probes && !r.served.Load() || r.waiting.Load() > 0 || r.running.Load() > int64(r.Origin.Connections()) {
		select {
		case <-r.changed:
		case <-r.groupCtx.Done():
			return false
		}
	}
	return r.groupCtx.Err() == nil
}

// begin writes a range to w in the background, and then calls finish.
func (r *ranges) begin(offset, length int64, w io.Writer, finish func() error) {
	request := origin.Request{Blob: r.Blob, Offset: offset, Length: length, Urgent: r.readers.waiting}
	request.Admitted = sync.OnceFunc(func() { r.waiting.Add(-1); r.notify() })
	if offset > 0 {
		request.Opened = func() { r.served.Store(true); r.notify() }
	}
	r.begun++
	r.running.Add(1)
	r.waiting.Add(1)
	r.group.Go(func() error {
		if err := r.Origin.Read(r.groupCtx, request, w); err != nil {
			return err
		}
		defer r.notify()
		defer r.running.Add(-1)
		return finish()
	})
}

func (r *ranges) beginParts(index int) {
	offset, length := blob.PieceRange(r.Blob.Size, index)
	var left atomic.Int64
	left.Store(length)
	for at := offset; at < offset+length && r.awaitTurn(); at += partSize {
		size := min(partSize, offset+length-at)
		r.begin(at, size, io.NewOffsetWriter(r.Pieces, at), func() error {
			if left.Add(-size) > 0 {
				return nil
			}
			return r.Pieces.SetFromFile(index, length)
		})
	}
}

// fetchStream reads from the first missing piece to the end of the blob.
func (t *Transfer) fetchStream(ctx context.Context) error {
	request := origin.Request{Blob: t.Blob, Length: -1, Urgent: t.readers.waiting}
	w := &streamWriter{transfer: t}
	if t.Pieces.Restartable {
		request.Restart = func() {
			t.Pieces.Restart()
			w.Writer, w.offset = t.Pieces.NewWriter(0), 0
		}
		request.Restart()
	} else {
		// The last complete piece is read again if it may be the blob's last, since a request needs at least one byte.
		first := max(len(t.Pieces.Hashes().Pieces)-1, 0)
		if missing := t.Pieces.Missing(max(t.Blob.Size, 0)); len(missing) > 0 {
			first = missing[0]
		}
		request.Offset = int64(first) * blob.PieceSize
		w.Writer, w.offset = t.Pieces.NewWriter(first), request.Offset
	}
	if err := t.Origin.Read(ctx, request, w); err != nil {
		return err
	}
	return w.Close()
}

// streamWriter reserves room as a blob of unknown size grows.
type streamWriter struct {
	*blob.Writer
	transfer *Transfer
	offset   int64
}

func (w *streamWriter) Write(data []byte) (int, error) {
	w.offset += int64(len(data))
	if err := w.transfer.reserve(w.offset); err != nil {
		return 0, err
	}
	return w.Writer.Write(data)
}
