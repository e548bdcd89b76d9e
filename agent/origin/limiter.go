package origin

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// firstConnections is how many requests are made before the source has answered any.
	firstConnections = 4
	// DefaultConnections is where the search for the best number of connections begins.
	DefaultConnections = 16
)

var errNoConnection = fault.New(fault.SourceUnavailable,
	"the source refuses or stalls other requests, so this one was not made: check the server, and its rate limit")

// limiter adds to a budget.Limiter what the source says: that it takes no more connections, or wants a pause.
type limiter struct {
	*budget.Limiter
	// start is the number of connections that the first responses lead up to.
	start int

	mu      sync.Mutex
	ceiling int
	refused bool
	// successes counts towards the next rise of ceiling.
	successes int
	// No request starts before pausedUntil, and ceiling does not rise before heldUntil.
	pausedUntil, heldUntil time.Time
}

func newLimiter(node *budget.Budget, user *budget.User, start int) *limiter {
	l := &limiter{Limiter: node.NewLimiter(user, start, firstConnections), start: start}
	l.setCeiling(firstConnections)
	return l
}

func (l *limiter) setCeiling(connections int) {
	l.ceiling, l.successes = connections, 0
	l.SetCeiling(connections)
}

// acquire waits for a connection, and then for any pause that the source has asked for.
func (l *limiter) acquire(ctx context.Context, urgent func() bool) error {
	if err := l.Acquire(ctx, urgent); err != nil {
		return err
	}
	for {
		l.mu.Lock()
		pause := time.Until(l.pausedUntil)
		l.mu.Unlock()
		if pause <= 0 {
			return nil
		}
		if clock.Sleep(ctx, pause) != nil {
			l.Release()
			return context.Cause(ctx)
		}
	}
}

// responded allows one more connection for each of the first responses, so that a server which takes few refuses few.
func (l *limiter) responded(after time.Duration) {
	l.Responded(after)
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.refused || l.ceiling == math.MaxInt:
	case l.ceiling+1 < l.start:
		l.setCeiling(l.ceiling + 1)
	default:
		l.setCeiling(math.MaxInt)
	}
}

// release ends a request. If the source seems overloaded, pause is how long no other may start.
func (l *limiter) release(succeeded, overloaded bool, pause time.Duration) {
	defer l.Release()
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	switch {
	case overloaded:
		// The source takes no more than are still open. To find out whether it takes more may cost another pause.
		l.refused = true
		l.setCeiling(max(min(l.ceiling, l.Open()-1), 1))
		pause = min(pause, maxRetryAfter)
		if until := now.Add(pause); until.After(l.pausedUntil) {
			l.pausedUntil, l.heldUntil = until, until.Add(min(4*pause, 30*time.Second))
		}
	case succeeded && l.refused && now.After(l.heldUntil):
		// One more is admitted for each round of successes, or for each success once the refusals have ceased.
		l.successes++
		if l.successes >= l.ceiling || now.Sub(l.heldUntil) > maxBackoff {
			l.setCeiling(l.ceiling + 1)
		}
	}
}
