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
)

// fromOrigin gets the missing pieces in parallel ranges or, if the source has none, in one stream.
func (t *transfer) fromOrigin(ctx context.Context) (err error) {
	defer func() { t.sourceChanged = fault.ReasonOf(err) == fault.SourceChanged }()
	if t.Blob.Size > oneRequest {
		err = t.fetchRanges(ctx, t.blob.Missing(t.Blob.Size))
	}
	if t.Blob.Size <= oneRequest || errors.Is(err, source.ErrNoRanges) {
		err = t.fetchStream(ctx)
	}
	if err != nil || t.Blob.Version == "" || t.Checksummed || t.blob.Hashes().Size <= oneRequest {
		return err
	}
	// A web server labels a response when it starts, so a file that is overwritten in place goes on flowing under its
	// old version. One more request shows that.
	err = t.Origin.Read(ctx, origin.Request{Blob: t.Blob, Length: 1}, io.Discard)
	if errors.Is(err, source.ErrNoRanges) {
		return nil
	}
	return err
}

// nextRange returns how many of the missing pieces go into the next range.
func (t *transfer) nextRange(missing []int) (pieces int) {
	quick := int(t.Origin.ConnectionRate() * rangeSeconds / blob.PieceSize)
	longest := min(maxRangePieces, quick, len(missing)/(t.Origin.Connections()*minRounds))
	for pieces = 1; pieces < longest && missing[pieces] == missing[0]+pieces; {
		pieces++
	}
	return pieces
}

// fetchRanges always has one range waiting for a connection, so that the blobs of a directory take turns.
func (t *transfer) fetchRanges(ctx context.Context, missing []int) error {
	// Only this many ranges begin before the source has served one, since one that does not sends the whole blob.
	const probes = 2
	group, groupCtx := errgroup.WithContext(ctx)
	var running, waiting atomic.Int64
	var served atomic.Bool
	changed := make(chan struct{}, 1)
	notify := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	for begun := 0; len(missing) > 0 && groupCtx.Err() == nil; {
		// A range that has failed holds no connection while it waits to try again, so running has a limit of its own.
		if begun == probes && !served.Load() || waiting.Load() > 0 || running.Load() > int64(t.Origin.Connections()) {
			select {
			case <-changed:
			case <-groupCtx.Done():
			}
			continue
		}
		first, pieces := missing[0], t.nextRange(missing)
		request := origin.Request{Blob: t.Blob, Offset: int64(first) * blob.PieceSize}
		request.Length = min(int64(pieces)*blob.PieceSize, t.Blob.Size-request.Offset)
		request.Admitted = sync.OnceFunc(func() { waiting.Add(-1); notify() })
		if request.Offset > 0 {
			request.Opened = func() { served.Store(true); notify() }
		}
		missing, begun = missing[pieces:], begun+1
		running.Add(1)
		waiting.Add(1)
		group.Go(func() error {
			w := t.blob.NewWriter(first)
			if err := t.Origin.Read(groupCtx, request, w); err != nil {
				return err
			}
			defer notify()
			defer running.Add(-1)
			return w.Close()
		})
	}
	return cmp.Or(group.Wait(), context.Cause(ctx))
}

// fetchStream reads from the first missing piece to the end of the blob.
func (t *transfer) fetchStream(ctx context.Context) error {
	request := origin.Request{Blob: t.Blob, Length: -1}
	w := &streamWriter{transfer: t}
	if t.blob.Restartable {
		request.Restart = func() {
			t.blob.Restart()
			w.Writer, w.offset = t.blob.NewWriter(0), 0
		}
		request.Restart()
	} else {
		// The last complete piece is read again if it may be the blob's last, since a request needs at least one byte.
		first := max(len(t.blob.Hashes().Pieces)-1, 0)
		if missing := t.blob.Missing(max(t.Blob.Size, 0)); len(missing) > 0 {
			first = missing[0]
		}
		request.Offset = int64(first) * blob.PieceSize
		w.Writer, w.offset = t.blob.NewWriter(first), request.Offset
	}
	if err := t.Origin.Read(ctx, request, w); err != nil {
		return err
	}
	return w.Close()
}

// streamWriter reserves room as a blob of unknown size grows.
type streamWriter struct {
	*blob.Writer
	transfer *transfer
	offset   int64
}

func (w *streamWriter) Write(data []byte) (int, error) {
	w.offset += int64(len(data))
	if err := w.transfer.reserve(w.offset); err != nil {
		return 0, err
	}
	return w.Writer.Write(data)
}
