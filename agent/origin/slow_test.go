package origin

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/internal/clock"
)

// flowing gives so many bytes in each hundredth of a second.
type flowing struct {
	ctx  context.Context
	body io.Reader
	step int
}

func (f flowing) Read(into []byte) (int, error) {
	if err := clock.Sleep(f.ctx, 10*time.Millisecond); err != nil {
		return 0, err
	}
	return f.body.Read(into[:min(len(into), f.step)])
}

// readMany reads all of the data so many times at once, and returns how long that took.
func readMany(t *testing.T, o *Origin, times int) time.Duration {
	start := time.Now()
	var readers sync.WaitGroup
	for range times {
		readers.Go(func() {
			_, err := read(t, o, Request{Blob: pinned, Length: pinned.Size})
			assert.NoError(t, err)
		})
	}
	readers.Wait()
	return time.Since(start)
}

func TestASlowConnectionIsReplacedAndNoByteComesTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requests atomic.Int64
		s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) {
			if requests.Add(1)%20 == 0 {
				return flowing{ctx, body, 100}, nil
			}
			return flowing{ctx, body, 10_000}, nil
		}}
		assert.Less(t, readMany(t, s.origin(), 100), 3*time.Second, "a slow connection would take 105 s")
		assert.Equal(t, 100*len(data), s.sent)
		assert.Equal(t, 105, s.requests)
	})
}

func TestConnectionsThatAreAllSlowAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) { return flowing{ctx, body, 1000}, nil }}
		readMany(t, s.origin(), 30)
		assert.Equal(t, 30, s.requests)
	})
}

func TestARangeThatIsSlowOnEveryConnectionArrives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		step := 100_000
		s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) { return flowing{ctx, body, step}, nil }}
		o := s.origin()
		readMany(t, o, 30)
		step = 1000
		readMany(t, o, 1)
		assert.Equal(t, 31+maxReplacements, s.requests)
	})
}

func TestASourceThatLeavesExtraConnectionsWaitingDoesNotHoldTheDownloadUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var open atomic.Int64
		s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) {
			if open.Add(1) > 4 {
				open.Add(-1)
				return nil, clock.Sleep(ctx, time.Hour)
			}
			defer open.Add(-1)
			return body, clock.Sleep(ctx, 100*time.Millisecond)
		}}
		assert.Less(t, readMany(t, s.origin(), 200), DefaultTimeouts().Stall, "four connections take 5 s")
		assert.Less(t, s.requests, 300)
	})
}

func TestWaitingForTheNodesBandwidthIsNoStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{}
		o := s.origin()
		o.config.Budget.Bandwidth = budget.NewBandwidth(100 << 10)
		assert.InDelta(t, 30*10.24, readMany(t, o, 30).Seconds(), 3)
		assert.Equal(t, 30, s.requests)
	})
}

func TestABlockedReaderWaitsItsTurnAtASourceThatWorks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := (&server{}).origin()
		o.config.Budget.Bandwidth = budget.NewBandwidth(1 << 20)
		var readers sync.WaitGroup
		for range 60 {
			readers.Go(func() {
				_, err := read(t, o, Request{Blob: pinned, Length: pinned.Size, Deadline: time.Now().Add(10 * time.Second)})
				assert.NoError(t, err)
			})
		}
		readers.Wait()
	})
}

func TestASlowFollowedDownloadOutlastsFailuresThatAreFarApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := (&server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) {
			return io.MultiReader(io.LimitReader(paced{ctx, body, 5000}, 200_000), iotest.ErrReader(errDown)), nil
		}}).origin()
		o.config.Followed = func() bool { return true }
		err := o.Read(t.Context(), Request{Blob: pinned, Length: pinned.Size}, &untilFull{left: 900_000})
		assert.ErrorIs(t, err, io.ErrShortWrite, "it got past four failures")
	})
}

// untilFull fails once it has taken so many bytes.
type untilFull struct{ left int }

func (w *untilFull) Write(p []byte) (int, error) {
	if w.left -= len(p); w.left < 0 {
		return 0, io.ErrShortWrite
	}
	return len(p), nil
}
