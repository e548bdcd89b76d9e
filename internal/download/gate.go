package download

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Timings say how patient a download is.
type Timings struct {
	// Stall is how long a request may bring no byte before it is made again.
	Stall time.Duration
	// GiveUp is how long requests may fail with no progress on any connection.
	GiveUp time.Duration
	// MinBackoff doubles with each failure of one range, up to MaxBackoff.
	MinBackoff, MaxBackoff time.Duration
	// MaxRetryAfter is the longest Retry-After that is waited for.
	MaxRetryAfter time.Duration
}

// DefaultTimings outlast a server's restart, and a rate limit counted over five minutes.
func DefaultTimings() Timings {
	return Timings{
		Stall:         15 * time.Second,
		GiveUp:        30 * time.Second,
		MinBackoff:    200 * time.Millisecond,
		MaxBackoff:    4 * time.Second,
		MaxRetryAfter: 5 * time.Minute,
	}
}

// Gate paces the requests to one source. It bounds how many are open, admits fewer while the
// source refuses some, and decides when to try again and when to give up.
type Gate struct {
	timings Timings
	most    int
	// mustPause may be nil.
	mustPause func() bool
	firstByte source.FirstByteTimer
	// failingSince is nil unless a request has failed since the last new byte.
	failingSince atomic.Pointer[time.Time]

	mu          sync.Mutex
	limit, open int
	waiting     []chan struct{}
	// successes counts towards the next rise of limit.
	successes int
	// No request starts before pausedUntil, and limit does not rise before heldUntil.
	pausedUntil, heldUntil time.Time
}

// NewGate returns a Gate that admits so many connections at once.
func NewGate(connections int, timings Timings) *Gate {
	return &Gate{timings: timings, most: connections, limit: connections}
}

// persist repeats request for as long as it is worth it.
func (g *Gate) persist(ctx context.Context, request func() attempt) error {
	backoff := g.timings.MinBackoff
	for {
		if err := g.enter(ctx); err != nil {
			return err
		}
		result := attempt{err: g.awaitResume(ctx)}
		if result.err == nil {
			result = request()
		}
		failure := unavailable(result.err)
		g.leave(result, failure)
		if errors.Is(result.err, errPaused) {
			continue
		}
		if failure == nil {
			return result.err
		}
		if err := g.giveUp(result, failure); err != nil {
			return err
		}
		if result.gained >= bufferSize {
			backoff = g.timings.MinBackoff
			continue // The source works, but cuts long responses.
		}
		if err := Sleep(ctx, failure.RetryAfter+backoff/2+rand.N(backoff/2+1)); err != nil {
			return err
		}
		backoff = min(2*backoff, g.timings.MaxBackoff)
	}
}

func (g *Gate) progressed() {
	if g.failingSince.Load() != nil {
		g.failingSince.Store(nil)
	}
}

func (g *Gate) giveUp(result attempt, failure *fault.Error) error {
	since := time.Now().Add(-result.silent)
	if earlier := g.failingSince.Load(); earlier != nil {
		since = *earlier
	} else {
		g.failingSince.CompareAndSwap(nil, &since)
	}
	var err *fault.Error
	switch idle := time.Since(since); {
	case failure.RetryAfter > g.timings.MaxRetryAfter:
		err = fault.New(fault.SourceUnavailable, "the source asks for a pause of %v: %w", failure.RetryAfter, result.err)
	case idle >= g.timings.GiveUp:
		err = fault.New(fault.SourceUnavailable, "no progress for %v: %w", idle.Round(time.Second), result.err)
	default:
		return nil
	}
	err.RetryAfter = failure.RetryAfter
	return err
}

// enter waits its turn for a connection, and then for any pause to end.
func (g *Gate) enter(ctx context.Context) error {
	turn := make(chan struct{})
	g.mu.Lock()
	g.waiting = append(g.waiting, turn)
	g.admit()
	g.mu.Unlock()
	select {
	case <-turn:
	case <-ctx.Done():
	}
	for ctx.Err() == nil {
		g.mu.Lock()
		pause := time.Until(g.pausedUntil)
		g.mu.Unlock()
		if pause <= 0 {
			return nil
		}
		_ = Sleep(ctx, pause)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if at := slices.Index(g.waiting, turn); at >= 0 {
		g.waiting = slices.Delete(g.waiting, at, at+1)
	} else {
		g.open--
		g.admit()
	}
	return context.Cause(ctx)
}

func (g *Gate) admit() {
	for len(g.waiting) > 0 && g.open < g.limit {
		close(g.waiting[0])
		g.waiting = g.waiting[1:]
		g.open++
	}
}

func (g *Gate) leave(result attempt, failure *fault.Error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open--
	now := time.Now()
	switch {
	case result.err == nil:
		g.progressed()
		g.widen(now)
	case failure != nil && result.refused:
		// The source bears no more than are still open. Finding out if it bears more may cost another pause.
		g.limit, g.successes = max(min(g.limit, g.open), 1), 0
		pause := min(failure.RetryAfter, g.timings.MaxRetryAfter)
		g.pausedUntil = later(g.pausedUntil, now.Add(pause))
		g.heldUntil = later(g.heldUntil, now.Add(pause+min(4*pause, g.timings.GiveUp)))
	}
	g.admit()
}

// widen admits one more connection for each round of successes, or for each success once refusals have ceased.
func (g *Gate) widen(now time.Time) {
	if g.limit == g.most || now.Before(g.heldUntil) {
		return
	}
	if g.successes++; g.successes >= g.limit || now.Sub(g.heldUntil) > g.timings.MaxBackoff {
		g.limit, g.successes = g.limit+1, 0
	}
}

// unavailable returns err's fault if another try may work, and else nil.
func unavailable(err error) *fault.Error {
	if failure, ok := errors.AsType[*fault.Error](err); ok && failure.Reason == fault.SourceUnavailable {
		return failure
	}
	return nil
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// Sleep waits, unless ctx ends first.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
