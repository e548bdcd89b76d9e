package download

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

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
)

// fromOrigin gets the missing pieces in parallel ranges or, if the source has none, in one stream.
func (t *transfer) fromOrigin(ctx context.Context) (err error) {
	defer func() { t.sourceChanged = fault.ReasonOf(err) == fault.SourceChanged }()
	if t.Blob.Size > oneRequest {
		err = t.fetchRanges(ctx, plan(t.blob.Missing(t.Blob.Size), t.Blob.Size))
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

// plan joins neighbouring pieces into ranges.
func plan(missing []int, size int64) (ranges []origin.Request) {
	longest := blob.PieceSize * int64(min(max(blob.PieceCount(size)/(maxRanges*minRounds), 1), maxRangePieces))
	for _, index := range missing {
		offset, length := blob.PieceRange(size, index)
		if n := len(ranges) - 1; n >= 0 && ranges[n].Offset+ranges[n].Length == offset && ranges[n].Length < longest {
			ranges[n].Length += length
		} else {
			ranges = append(ranges, origin.Request{Offset: offset, Length: length})
		}
	}
	return ranges
}

// fetchRanges opens only two requests until the source has served a range, since one that does not sends the whole blob.
func (t *transfer) fetchRanges(ctx context.Context, ranges []origin.Request) error {
	const probes = 2
	slots := semaphore.NewWeighted(maxRanges)
	slots.TryAcquire(maxRanges - probes)
	widen := sync.OnceFunc(func() { slots.Release(maxRanges - probes) })
	group, groupCtx := errgroup.WithContext(ctx)
	for _, request := range ranges {
		if slots.Acquire(groupCtx, 1) != nil {
			break
		}
		request.Blob = t.Blob
		if request.Offset > 0 {
			request.Opened = widen
		}
		group.Go(func() error {
			w := t.blob.NewWriter(int(request.Offset / blob.PieceSize))
			if err := t.Origin.Read(groupCtx, request, w); err != nil {
				return err // The slot stays taken, so that no other range starts.
			}
			defer slots.Release(1)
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
