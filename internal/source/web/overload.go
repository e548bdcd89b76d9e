package web

import (
	"errors"
	"net/http"
	"sync"
	"time"
)

// A 429 or 503 with no Retry-After usually means that the server is overloaded, so it is not asked again at once.
// But some servers answer so to every Range header. A request with no range is therefore tried too, after a pause.

// overloadPause is that pause.
const overloadPause = time.Second

// overloadError is a 429 or 503 with no Retry-After.
type overloadError struct{ error }

func (e *overloadError) Unwrap() error { return e.error }

func isOverloadStatus(status int) bool {
	return status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable
}

func isOverload(err error) bool {
	_, ok := errors.AsType[*overloadError](err)
	return ok
}

// rangeHistory is how a server has answered requests with a range. It is safe for concurrent use.
type rangeHistory struct {
	mu sync.Mutex
	// accepted is set once one has succeeded.
	accepted bool
	// nextTrial is the earliest time for a request with no range. It is zero before the first overloadError.
	nextTrial time.Time
}

// record takes the result of a request with a range, and reports whether to repeat that request without it.
func (h *rangeHistory) record(err error) (tryWithoutRange bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.accepted = h.accepted || err == nil
	if h.accepted || !isOverload(err) || time.Now().Before(h.nextTrial) {
		return false
	}
	paused := !h.nextTrial.IsZero()
	h.nextTrial = time.Now().Add(overloadPause)
	return paused
}
