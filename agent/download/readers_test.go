package download

import (
	"bytes"
	"context"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

func begin(ctx context.Context, t *task) *Transfer {
	return (&Downloader{Origin: t.from.origin(budget.New(budget.Machine{}, 0))}).Start(ctx, t.Request)
}

// sharedLink serves one request at a time.
func sharedLink(data []byte) opener {
	link := make(chan struct{}, 1)
	return func(ctx context.Context, offset, length int64) (io.Reader, error) {
		link <- struct{}{}
		defer func() { <-link }()
		return part(data, offset, length), clock.Sleep(ctx, time.Duration(length)*10*time.Millisecond/blob.PieceSize)
	}
}

func TestThePieceThatAReaderWaitsForComesFirst(t *testing.T) {
	large := sourcetest.Bytes(2, 48*blob.PieceSize)
	synctest.Test(t, func(t *testing.T) {
		request := requestFor(t, len(large), sharedLink(large))
		running := begin(t.Context(), request)
		const offset = 40*blob.PieceSize - 5
		require.True(t, running.Await(t.Context(), offset, 10))
		got := make([]byte, 10)
		_, err := request.File.ReadAt(got, offset)
		require.NoError(t, err)
		assert.Equal(t, large[offset:][:10], got)
		assert.Contains(t, running.Pieces.Missing(request.Blob.Size), 35)

		_, err = running.Pieces.Wait()
		require.NoError(t, err)
		onDisk, err := os.ReadFile(request.File.Name())
		require.NoError(t, err)
		assert.True(t, bytes.Equal(large, onDisk))
	})
}

func TestAReaderGetsNoPieceThatIsNotChecked(t *testing.T) {
	for name, c := range map[string]struct{ checksummed, overwritten, readable bool }{
		"the origin still has the version":              {readable: true},
		"the file was overwritten while the piece came": {overwritten: true},
		"only a digest of the whole can tell":           {checksummed: true},
	} {
		inBubble(t, name, func(t *testing.T) {
			request := requestFor(t, len(data), func(ctx context.Context, offset, length int64) (io.Reader, error) {
				switch {
				case length == 1 && c.overwritten:
					return nil, source.Changed("it has another ETag")
				case offset >= 3*blob.PieceSize:
					return part(data, offset, length), clock.Sleep(ctx, 10*time.Second)
				}
				return part(data, offset, length), nil
			})
			request.Checksummed = c.checksummed
			running := begin(t.Context(), request)
			assert.Equal(t, c.readable, running.Await(t.Context(), 0, 1))
			_, err := running.Pieces.Wait()
			assert.Equal(t, c.overwritten, fault.ReasonOf(err) == fault.SourceChanged)
		})
	}
}

// paced is a response that brings a MiB a second.
type paced struct{ io.Reader }

func (p paced) Read(buf []byte) (int, error) {
	n, err := p.Reader.Read(buf[:min(len(buf), 64<<10)])
	time.Sleep(time.Duration(n) * time.Second / (1 << 20))
	return n, err
}

func TestTheLastPiecesComeInPartsOnSlowConnections(t *testing.T) {
	large := sourcetest.Bytes(3, 8*blob.PieceSize+999)
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var lengths []int64
		var open atomic.Int64
		request := requestFor(t, len(large), func(_ context.Context, offset, length int64) (io.Reader, error) {
			if open.Add(1) == 5 { // The download then stays at four connections until the first piece has come.
				busy := fault.New(fault.SourceUnavailable, "busy")
				busy.RetryAfter = time.Second
				return nil, busy
			}
			mu.Lock()
			defer mu.Unlock()
			lengths = append(lengths, length)
			return paced{part(large, offset, length)}, nil
		})
		hashes, err := fetch(t.Context(), request)
		require.NoError(t, err)
		want, err := blob.HashAll(t.Context(), bytes.NewReader(large))
		require.NoError(t, err)
		assert.Equal(t, want, hashes)
		assert.True(t, slices.Contains(lengths, partSize), "%v", lengths)
	})
}
