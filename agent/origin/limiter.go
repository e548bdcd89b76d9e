package origin

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/fault"
)

// maxConnections is the most requests that are open to one item's source.
const maxConnections = 64

var errNoConnection = fault.New(fault.SourceUnavailable,
	"the source refuses or stalls other requests, so this one was not made: check the server, and its rate limit")

// limiter admits requests to one source in order. It admits fewer while the source refuses some.
type limiter struct {
	pool *budget.Pool

	mu          sync.Mutex
	limit, open int
	waiting     []chan struct{}
	// successes counts towards the next rise of limit.
	successes int
	// No request starts before pausedUntil, and limit does not rise before heldUntil.
	pausedUntil, heldUntil time.Time
}

// acquire waits for a connection, and then for any pause that the source has asked for. The deadline may be zero.
func (l *limiter) acquire(ctx context.Context, deadline time.Time) error {
	if !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadlineCause(ctx, deadline, errNoConnection)
		defer cancel()
	}
	admitted := make(chan struct{})
	l.mu.Lock()
	l.waiting = append(l.waiting, admitted)
	l.admit()
	l.mu.Unlock()
	select {
	case <-admitted:
	case <-ctx.Done():
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for ctx.Err() == nil {
		pause := time.Until(l.pausedUntil)
		if pause <= 0 {
			return nil
		}
		l.mu.Unlock()
		_ = clock.Sleep(ctx, pause) // The loop notices the end of ctx.
		l.mu.Lock()
	}
	if at := slices.Index(l.waiting, admitted); at >= 0 {
		l.waiting = slices.Delete(l.waiting, at, at+1)
	} else {
		l.close()
	}
	return context.Cause(ctx)
}

// admit need not be called when another source frees a connection: while any request waits, one of ours is open.
func (l *limiter) admit() {
	for len(l.waiting) > 0 && l.open < l.limit && l.pool.TryTake(l, 1) {
		close(l.waiting[0])
		l.waiting = l.waiting[1:]
		l.open++
	}
}

func (l *limiter) close() {
	l.open--
	l.pool.Release(l, 1)
	l.admit()
}

// release ends a request. If the source seems overloaded, pause is how long no other may start.
func (l *limiter) release(succeeded, overloaded bool, pause time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	switch {
	case overloaded:
		// The source takes no more than are still open. To find out whether it takes more may cost another pause.
		l.limit, l.successes = max(min(l.limit, l.open-1), 1), 0
		pause = min(pause, maxRetryAfter)
		if until := now.Add(pause); until.After(l.pausedUntil) {
			l.pausedUntil, l.heldUntil = until, until.Add(min(4*pause, 30*time.Second))
		}
	case succeeded && l.limit < maxConnections && now.After(l.heldUntil):
		// One more is admitted for each round of successes, or for each success once the refusals have ceased.
		l.successes++
		if l.successes >= l.limit || now.Sub(l.heldUntil) > maxBackoff {
			l.limit, l.successes = l.limit+1, 0
		}
	}
	l.close()
}
