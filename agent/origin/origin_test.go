package origin

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

var (
	data    = sourcetest.Bytes(1, 1<<20)
	pinned  = content.Blob{Version: "1", Size: int64(len(data))}
	whole   = Request{Blob: pinned, Length: -1}
	errDown = fault.New(fault.SourceUnavailable, "down")
)

// server is a source that wants a token, and a controller that hands one out. Its tests run in a synctest bubble.
type server struct {
	// answer, if set, may refuse a request or change its body.
	answer func(ctx context.Context, body io.Reader) (io.Reader, error)

	mu                       sync.Mutex
	valid, secret            string
	connectErr               error
	connects, requests, sent int
}

type connection struct {
	*server
	token string
}

func (connection) Close() error { return nil }

func (c connection) Open(ctx context.Context, _ content.Blob, offset, length int64) (_ io.ReadCloser, err error) {
	c.mu.Lock()
	c.requests++
	denied := c.token != c.valid
	c.mu.Unlock()
	if denied {
		return nil, fault.New(fault.AccessDenied, "the token has expired")
	}
	var body io.Reader = bytes.NewReader(data[offset:])
	if length >= 0 {
		body = io.LimitReader(body, length)
	}
	if c.answer != nil {
		body, err = c.answer(ctx, body)
	}
	return io.NopCloser(body), err
}

func (s *server) set(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *server) origin() *Origin {
	return New(Config{
		Timeouts: DefaultTimeouts(), Budget: budget.New(budget.Machine{}, 0), User: &budget.User{},
		Received: func(bytes int64) { s.set(func() { s.sent += int(bytes) }) },
		Connect: func(context.Context, bool) (*Session, error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.connects++
			return &Session{Source: connection{s, s.secret}, Credentials: sha256.Sum256([]byte(s.secret))}, s.connectErr
		},
	})
}

// read returns how long a read took, and its error. One that succeeds must have the right bytes.
func read(t *testing.T, o *Origin, request Request) (time.Duration, error) {
	var got bytes.Buffer
	start := time.Now()
	err := o.Read(t.Context(), request, &got)
	if err == nil {
		assert.True(t, bytes.Equal(data, got.Bytes()))
	}
	return time.Since(start), err
}

// paced gives so many bytes a second.
type paced struct {
	ctx  context.Context
	body io.Reader
	rate int
}

func (p paced) Read(into []byte) (int, error) {
	if err := clock.Sleep(p.ctx, time.Second); err != nil {
		return 0, err
	}
	return p.body.Read(into[:min(len(into), p.rate)])
}

func TestADripIsGivenUpAndASlowLinkIsNot(t *testing.T) {
	for rate, want := range map[int]fault.Reason{1: fault.SourceUnavailable, 1000: fault.SourceUnavailable, 8000: ""} {
		synctest.Test(t, func(t *testing.T) {
			s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) { return paced{ctx, body, rate}, nil }}
			took, err := read(t, s.origin(), whole)
			assert.Equal(t, want, fault.ReasonOf(err), "%d bytes a second: %v", rate, err)
			assert.True(t, err == nil || took < time.Minute, took)
		})
	}
}

func TestASmallFileArrivesOverAVerySlowLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 125_000
		s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) {
			return paced{ctx, io.LimitReader(body, size), 500}, nil
		}}
		require.NoError(t, s.origin().Read(t.Context(), Request{Blob: content.Blob{Version: "1", Size: size}, Length: -1}, io.Discard))
		assert.Equal(t, 1, s.requests)
	})
}

func TestASlowFirstByteIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) {
			source.RequestSent(ctx, "forge")
			return body, clock.Sleep(ctx, 3*time.Minute)
		}}
		_, err := read(t, s.origin(), whole)
		require.NoError(t, err)
		assert.Equal(t, 1, s.requests)
	})
}

// expiring cuts the first response in the middle. The token expires then, and the Secret has the next one after a delay.
func expiring(delay time.Duration) *server {
	s := &server{valid: "old", secret: "old"}
	var once sync.Once
	s.answer = func(_ context.Context, body io.Reader) (io.Reader, error) {
		once.Do(func() {
			s.set(func() { s.valid = "new" })
			time.AfterFunc(delay, func() { s.set(func() { s.secret = "new" }) })
			body = io.MultiReader(io.LimitReader(body, pinned.Size/2), iotest.ErrReader(errDown))
		})
		return body, nil
	}
	return s
}

func TestAnExpiredCredentialIsRenewedAndNoByteComesTwice(t *testing.T) {
	for _, delay := range []time.Duration{0, 20 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			s := expiring(delay)
			_, err := read(t, s.origin(), whole)
			require.NoError(t, err)
			assert.Equal(t, len(data), s.sent)
			assert.Less(t, s.connects, 25)
		})
	}
}

func TestACredentialThatIsNotRenewedKeepsWhatWasFetched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		took, err := read(t, expiring(time.Hour).origin(), whole)
		assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
		assert.True(t, fault.Is(err, fault.KeepsStaging))
		assert.Less(t, took, time.Minute)
	})
}

func TestACredentialThatNeverWorkedFailsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		took, err := read(t, (&server{valid: "right", secret: "wrong"}).origin(), whole)
		assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
		assert.Zero(t, took)
	})
}

func TestOldCredentialsServeOnUnlessTheyAreRevoked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{}
		o := s.origin()
		o.config.RenewAfter = time.Minute
		for _, step := range []struct{ broker, want fault.Reason }{
			{}, {broker: fault.ControllerUnavailable}, {fault.SecretNotFound, fault.SecretNotFound}, {},
		} {
			if s.connectErr = nil; step.broker != "" {
				s.connectErr = fault.New(step.broker, "says the broker")
			}
			_, err := read(t, o, whole)
			assert.Equal(t, step.want, fault.ReasonOf(err))
			time.Sleep(2 * time.Minute)
		}
		assert.Equal(t, 4, s.connects)
	})
}

func TestABlockedReaderGetsAnAnswerByItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := (&server{answer: func(context.Context, io.Reader) (io.Reader, error) { return nil, errDown }}).origin()
		var readers sync.WaitGroup
		for range 300 {
			readers.Go(func() {
				took, err := read(t, o, Request{Blob: pinned, Length: pinned.Size, Deadline: time.Now().Add(10 * time.Second)})
				assert.ErrorIs(t, err, errDown)
				assert.InDelta(t, 10, took.Seconds(), 0.5)
			})
		}
		readers.Wait()
	})
}

func TestASourceThatTakesFewConnectionsIsNotFlooded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const most, reads = 4, 500
		var open atomic.Int64
		s := &server{answer: func(_ context.Context, body io.Reader) (io.Reader, error) {
			defer open.Add(-1)
			if open.Add(1) > most {
				return nil, errDown
			}
			time.Sleep(100 * time.Millisecond)
			return body, nil
		}}
		o := s.origin()
		var readers sync.WaitGroup
		for range reads {
			readers.Go(func() { assert.NoError(t, o.Read(t.Context(), Request{Blob: pinned, Length: 1}, io.Discard)) })
		}
		readers.Wait()
		assert.Less(t, s.requests, 3*reads/2)
		assert.Zero(t, o.limiter.Open())

		// Once the refusals have ceased, the limit is back within a round of requests.
		time.Sleep(time.Minute)
		for range DefaultConnections {
			require.NoError(t, o.Read(t.Context(), Request{Blob: pinned, Length: 1}, io.Discard))
		}
		assert.GreaterOrEqual(t, o.limiter.ceiling, DefaultConnections)
	})
}

func TestCancelledReadsLoseNoConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := (&server{answer: func(ctx context.Context, body io.Reader) (io.Reader, error) {
			return body, clock.Sleep(ctx, time.Second)
		}}).origin()
		var readers sync.WaitGroup
		for i := range 400 {
			readers.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*10*time.Millisecond)
				defer cancel()
				_ = o.Read(ctx, Request{Blob: pinned, Length: 1}, io.Discard)
			})
		}
		readers.Wait()
		assert.Equal(t, budget.New(budget.Machine{}, 0).Connections, o.config.Budget.Connections)
	})
}
