package revision

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// maxRetryAfter bounds the harm of a mistaken Retry-After. Most rate limits are counted over an hour or less.
const maxRetryAfter = time.Hour

// retryAfters keeps checks away from the sources that have asked for a pause. The zero value is ready to use.
type retryAfters struct {
	mu     sync.Mutex
	pauses map[content.Key]pause
}

type pause struct {
	until time.Time
	cause error
}

// run calls ask, unless the source that key stands for is paused. Then it repeats that source's last failure.
func (r *retryAfters) run(key content.Key, ask func() error) error {
	r.mu.Lock()
	current := r.pauses[key]
	r.mu.Unlock()
	if time.Now().Before(current.until) {
		return current.cause
	}
	err := ask()
	failure, ok := errors.AsType[*fault.Error](err)
	if !ok || failure.RetryAfter <= 0 {
		return err
	}
	until := time.Now().Add(min(failure.RetryAfter, maxRetryAfter))
	err = fmt.Errorf("%w; as it asked, it is not checked again before %s", err, until.UTC().Format(time.RFC3339))

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pauses == nil {
		r.pauses = map[content.Key]pause{}
	}
	maps.DeleteFunc(r.pauses, func(_ content.Key, old pause) bool { return time.Now().After(old.until) })
	r.pauses[key] = pause{until: until, cause: err}
	return err
}
