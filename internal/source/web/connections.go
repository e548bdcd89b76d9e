package web

import (
	"net/http"
	"sync"
	"time"
)

// A server that allows a client one connection may refuse a second with any status, such as 403. So a refusal is
// final only if no other request was open at the time.

const (
	// hangUpDelay is how long a server may take to notice that a response has ended.
	hangUpDelay = time.Second
	// firstBusyPause doubles with each refusal that comes within hangUpDelay.
	firstBusyPause = 200 * time.Millisecond
	// queuedAfter is how long a request waits for its answer before it may be queued behind another connection.
	queuedAfter = time.Second
)

// mayMeanBusy reports whether a refusal could be that of a second connection. With Retry-After, the caller waits.
func mayMeanBusy(resp *http.Response) bool {
	switch resp.StatusCode {
	case http.StatusUnauthorized, http.StatusProxyAuthRequired,
		http.StatusPreconditionFailed, http.StatusRequestedRangeNotSatisfiable:
		return false
	}
	refused := resp.StatusCode/100 == 4 || resp.StatusCode == http.StatusServiceUnavailable
	return refused && resp.Header.Get("Retry-After") == ""
}

// closeIdleWhileQueued keeps closing idle connections while a request waits for its response. A server that serves
// one connection at a time would otherwise wait on an idle one, and never get to that request.
func (f *httpSource) closeIdleWhileQueued() (stop func()) {
	stopped := make(chan struct{})
	timer := time.AfterFunc(queuedAfter, func() {
		for {
			f.transport.CloseIdleConnections()
			select {
			case <-time.After(queuedAfter / 4):
			case <-stopped:
				return
			}
		}
	})
	return func() {
		timer.Stop()
		close(stopped)
	}
}

// requestCounter counts the requests that are open.
type requestCounter struct {
	mu          sync.Mutex
	open, begun int
	lastEnded   time.Time
}

// countedRequest is one request that a requestCounter has counted. It must be ended once.
type countedRequest struct {
	counter *requestCounter
	number  int
	// joined is true if another request was open when it began, and followedClosely if one had only just ended.
	joined, followedClosely bool
}

// assumeRecentCheck is called before a read. The first may come just after the controller's check, from the same address.
func (c *requestCounter) assumeRecentCheck() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.begun == 0 {
		c.lastEnded = time.Now()
	}
}

func (c *requestCounter) begin() countedRequest {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open++
	c.begun++
	return countedRequest{
		counter: c, number: c.begun, joined: c.open > 1, followedClosely: time.Since(c.lastEnded) < hangUpDelay,
	}
}

// end reports whether another request was open at any time during this one.
// refused is true if the server did no work on it, and so needs no time to notice its end.
func (r countedRequest) end(refused bool) (overlapped bool) {
	r.counter.mu.Lock()
	defer r.counter.mu.Unlock()
	r.counter.open--
	if !refused {
		r.counter.lastEnded = time.Now()
	}
	return r.joined || r.counter.begun != r.number
}
