package download

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"lukechampine.com/blake3"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

var (
	data    = sourcetest.Bytes(1, 4*blob.PieceSize+999)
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

// task is a download that has yet to start.
type task struct {
	Request
	from opener
}

func requestFor(t *testing.T, size int, from opener) *task {
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return &task{from: from, Request: Request{
		Blob: content.Blob{Version: "1", Size: int64(size)}, File: file, Journal: file.Name() + ".journal",
		Grow: func(int64) error { return nil },
	}}
}

func (o opener) Close() error { return nil }

func (o opener) origin(shared *budget.Budget) *origin.Origin {
	return origin.New(origin.Config{
		Timeouts: origin.DefaultTimeouts(), Budget: shared, User: &budget.User{}, Received: func(int64) {},
		Connect: func(context.Context, bool) (*origin.Session, error) { return &origin.Session{Source: o}, nil },
	})
}

func start(ctx context.Context, t *task) *blob.Blob {
	return begin(ctx, t).Pieces
}

func fetch(ctx context.Context, t *task) (blob.Hashes, error) { return start(ctx, t).Wait() }

// inBubble runs a subtest in which back-off takes no real time.
func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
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
	sizes := []int{0, 1, 256 << 10, blob.PieceSize + 1, oneRequest + 1, 3 * blob.PieceSize, len(data)}
	for seed := range 6 * len(sizes) {
		inBubble(t, fmt.Sprint(seed), func(t *testing.T) {
			want := data[:sizes[seed%len(sizes)]]
			request := requestFor(t, len(want), moody(uint64(seed), want))
			if seed%3 == 0 {
				request.Blob.Size = content.UnknownSize
			}
			running := start(t.Context(), request)
			followed, err := io.ReadAll(&blob.Reader{Blob: running})
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, followed), "the reader behind the download")

			result, err := running.Wait()
			require.NoError(t, err)
			onDisk, err := os.ReadFile(request.File.Name())
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, onDisk))
			require.EqualValues(t, len(want), result.Size)
			require.Len(t, result.Pieces, blob.PieceCount(result.Size))
			for i, hash := range result.Pieces {
				require.Equal(t, blob.Hash(blake3.Sum256(want[i*blob.PieceSize:min((i+1)*blob.PieceSize, len(want))])), hash, i)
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
	_, err := fetch(ctx, requestFor(t, len(data), func(ctx context.Context, offset, length int64) (io.Reader, error) {
		if opened.Add(1) == int64(blob.PieceCount(int64(len(data)))) {
			close(all)
		}
		return waiting{part(data, offset, length), ctx, all}, nil
	}))
	require.NoError(t, err)
}

func TestAReaderDoesNotWaitForTheEnd(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	running := start(ctx, requestFor(t, len(data), func(ctx context.Context, offset, length int64) (io.Reader, error) {
		if offset == 2*blob.PieceSize {
			return waiting{ctx: ctx}, nil
		}
		return part(data, offset, length), nil
	}))
	reader, head := &blob.Reader{Blob: running}, make([]byte, 2*blob.PieceSize)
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
		if opened.Add(1) > int64(blob.PieceCount(int64(len(data)))) {
			return nil, source.Changed("every range had begun by then")
		}
		return part(data, offset, length), nil
	})
	_, err := fetch(t.Context(), request)
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.NoFileExists(t, request.Journal)
}

func TestABodyOfAnotherLengthIsRefused(t *testing.T) {
	for size, want := range map[int]fault.Reason{999: fault.SourceUnavailable, 1001: fault.SourceChanged} {
		inBubble(t, fmt.Sprint(size), func(t *testing.T) {
			_, err := fetch(t.Context(), requestFor(t, 1000, func(_ context.Context, offset, _ int64) (io.Reader, error) {
				return part(data[:size], offset, -1), nil
			}))
			assert.Equal(t, want, fault.ReasonOf(err), err)
		})
	}
}

// fakePeers is a node whose holder is away until a time.
type fakePeers struct {
	Peers
	back      time.Time
	transient error
	reachable bool
}

func (p *fakePeers) Exhausted() bool       { return !p.reachable }
func (p *fakePeers) TransientError() error { return p.transient }
func (p *fakePeers) ResetExcluded()        { p.reachable = time.Now().After(p.back) }

func TestAHolderIsWaitedForAfterTheOriginRefuses(t *testing.T) {
	away, changed := errors.New("node n1 is restarting"), source.Changed("it is new")
	lookup := func(cause error) error { return fmt.Errorf("%w: %w", peer.ErrPeerLookup, cause) }
	for name, c := range map[string]struct {
		refusal, transient error
		back, took         time.Duration
		want               fault.Reason
	}{
		"no node has it":            {changed, nil, 0, 0, fault.SourceChanged},
		"the holder comes back":     {changed, away, 49500 * time.Millisecond, 50 * time.Second, ""},
		"the holder stays away":     {changed, away, time.Hour, time.Minute, fault.SourceChanged},
		"the origin is only down":   {errDown, away, time.Hour, 15 * time.Second, fault.SourceUnavailable},
		"the controller is down":    {changed, lookup(errors.New("down")), time.Hour, 15 * time.Second, fault.ControllerUnavailable},
		"the pod has gone":          {changed, lookup(fault.New(brokerapi.ClaimEnded, "gone")), time.Hour, 0, fault.ControllerUnavailable},
		"the failure is our disk's": {fault.New(fault.NoSpace, "full"), away, 0, 0, fault.NoSpace},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start, asked := time.Now(), 0
				d := &Downloader{Peers: &fakePeers{back: start.Add(c.back), transient: c.transient}}
				err := d.Try(t.Context(), func() error { return nil }, func() error { asked++; return c.refusal })
				assert.Equal(t, c.want, fault.ReasonOf(err), err)
				assert.Equal(t, c.took, time.Since(start))
				assert.Equal(t, 1, asked)
			})
		})
	}
}

func TestAPeerThatAlwaysFailsIsNotTriedForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		peers := &fakePeers{transient: errors.New("node n1 does not answer")}
		start := time.Now()
		err := (&Downloader{Peers: peers}).Try(t.Context(), func() error {
			peers.reachable = false
			return peer.ErrNoPeers
		}, func() error { return source.Changed("it is new") })
		assert.ErrorContains(t, err, "n1 does not answer")
		assert.Equal(t, restartWindow, time.Since(start))
	})
}
