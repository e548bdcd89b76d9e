package download

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"lukechampine.com/blake3"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

var (
	data    = sourcetest.Bytes(1, 4*PieceSize+999)
	eager   = Timings{Stall: time.Minute, GiveUp: time.Minute, MinBackoff: time.Millisecond, MaxBackoff: 4 * time.Millisecond, MaxRetryAfter: time.Minute}
	errDown = fault.New(fault.SourceUnavailable, "down")
)

type opener func(ctx context.Context, offset, length int64) (io.Reader, error)

func (o opener) Open(ctx context.Context, _ content.Blob, offset, length int64) (io.ReadCloser, error) {
	body, err := o(ctx, offset, length)
	return io.NopCloser(body), err
}

func part(data []byte, offset, length int64) *bytes.Reader {
	if length < 0 {
		return bytes.NewReader(data[offset:])
	}
	return bytes.NewReader(data[offset : offset+length])
}

func requestFor(t *testing.T, size int, from opener) Request {
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return Request{
		From: from, Blob: content.Blob{Version: "1", Size: int64(size)}, File: file,
		Gate: NewGate(MaxRanges, eager), Journal: file.Name() + ".journal",
	}
}

// moody refuses, cuts, ends early or forgets ranges at random.
func moody(seed uint64, data []byte) opener {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 0))
	return func(_ context.Context, offset, length int64) (io.Reader, error) {
		mu.Lock()
		defer mu.Unlock()
		body := part(data, offset, length)
		switch mood := random.IntN(12); {
		case mood < 2:
			return nil, errDown
		case mood < 5:
			return io.MultiReader(io.LimitReader(body, random.Int64N(body.Size()+1)), iotest.ErrReader(errDown)), nil
		case mood < 7:
			return io.MultiReader(body, iotest.ErrReader(errDown)), nil
		case mood == 7 && offset > 0:
			return nil, source.ErrNoRanges
		}
		return body, nil
	}
}

func TestAnyRunOfFaultsGivesTheRightBytes(t *testing.T) {
	sizes := []int{0, 1, bufferSize, PieceSize + 1, oneRequest + 1, 3 * PieceSize, len(data)}
	for seed := range 3 * len(sizes) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			want := data[:sizes[seed%len(sizes)]]
			request := requestFor(t, len(want), moody(uint64(seed), want))
			if seed%3 == 0 {
				request.Blob.Size = content.UnknownSize
			}
			running := Start(t.Context(), request)
			followed, err := io.ReadAll(running.Follow())
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, followed), "the reader behind the download")

			result, err := running.Wait()
			require.NoError(t, err)
			onDisk, err := os.ReadFile(request.File.Name())
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, onDisk))
			require.EqualValues(t, len(want), result.Size)
			require.Len(t, result.Pieces, pieceCount(result.Size))
			for i, hash := range result.Pieces {
				require.Equal(t, Hash(blake3.Sum256(want[i*PieceSize:min((i+1)*PieceSize, len(want))])), hash, i)
			}
		})
	}
}

// waiting is a body that starts once ready is closed.
type waiting struct {
	io.Reader
	ctx   context.Context
	ready <-chan struct{}
}

func (w waiting) Read(p []byte) (int, error) {
	select {
	case <-w.ready:
		return w.Reader.Read(p)
	case <-w.ctx.Done():
		return 0, w.ctx.Err()
	}
}

func TestRangesAreOpenAtOnce(t *testing.T) {
	var opened atomic.Int64
	all := make(chan struct{})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err := Fetch(ctx, requestFor(t, len(data), func(ctx context.Context, offset, length int64) (io.Reader, error) {
		if opened.Add(1) == int64(pieceCount(int64(len(data)))) {
			close(all)
		}
		return waiting{part(data, offset, length), ctx, all}, nil
	}))
	require.NoError(t, err)
}

func TestAReaderDoesNotWaitForTheEnd(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	running := Start(ctx, requestFor(t, len(data), func(ctx context.Context, offset, length int64) (io.Reader, error) {
		if offset == 2*PieceSize {
			return waiting{ctx: ctx}, nil
		}
		return part(data, offset, length), nil
	}))
	reader, head := running.Follow(), make([]byte, 2*PieceSize)
	_, err := io.ReadFull(reader, head)
	require.NoError(t, err)
	require.True(t, bytes.HasPrefix(data, head))
	cancel()
	n, err := reader.Read(head)
	require.ErrorIs(t, err, context.Canceled)
	assert.Zero(t, n, "what lies past a gap is not to be read")
}

func TestABlobOverwrittenInPlaceIsNotKept(t *testing.T) {
	var opened atomic.Int64
	request := requestFor(t, len(data), func(_ context.Context, offset, length int64) (io.Reader, error) {
		if opened.Add(1) > int64(pieceCount(int64(len(data)))) {
			return nil, source.Changed("every range had begun by then")
		}
		return part(data, offset, length), nil
	})
	_, err := Fetch(t.Context(), request)
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.NoFileExists(t, request.Journal)
}

func TestABodyOfAnotherLengthIsRefused(t *testing.T) {
	for size, want := range map[int]fault.Reason{999: fault.SourceUnavailable, 1001: fault.SourceChanged} {
		request := requestFor(t, 1000, func(_ context.Context, offset, _ int64) (io.Reader, error) { return part(data[:size], offset, -1), nil })
		request.Gate.timings.GiveUp = 20 * time.Millisecond
		_, err := Fetch(t.Context(), request)
		assert.Equal(t, want, fault.ReasonOf(err), err)
	}
}

func TestTheGateBoundsConnectionsAndLosesNone(t *testing.T) {
	const most = 3
	gate := NewGate(most, eager)
	var open, requests atomic.Int64
	var callers sync.WaitGroup
	for i := range 200 {
		callers.Go(func() {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			if i%4 == 0 {
				go cancel()
			}
			err := gate.persist(ctx, func() attempt {
				defer open.Add(-1)
				assert.LessOrEqual(t, open.Add(1), int64(most))
				runtime.Gosched()
				if requests.Add(1)%20 == 0 {
					return attempt{err: errDown, refused: true}
				}
				return attempt{}
			})
			assert.True(t, err == nil || i%4 == 0, err)
		})
	}
	callers.Wait()
	assert.Zero(t, gate.open)
	assert.Empty(t, gate.waiting)
}

func TestTheGateNarrowsOnARefusalAndWidensAgain(t *testing.T) {
	gate := NewGate(4, eager)
	pass := func(result attempt) {
		require.NoError(t, gate.enter(t.Context()))
		gate.leave(result, unavailable(result.err))
	}
	pass(attempt{err: errDown, refused: true})
	assert.Equal(t, 1, gate.limit)
	for range 10 {
		pass(attempt{})
	}
	assert.Equal(t, 4, gate.limit)
}

func TestHashesAsText(t *testing.T) {
	pieces, err := HashPieces(t.Context(), bytes.NewReader([]byte("abc")))
	require.NoError(t, err)
	text, err := json.Marshal(pieces)
	require.NoError(t, err)
	assert.JSONEq(t, `["6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85"]`, string(text))
	var again Pieces
	require.NoError(t, json.Unmarshal(text, &again))
	assert.Equal(t, pieces, again)
	assert.Error(t, json.Unmarshal([]byte(`["6437"]`), &again))
}
