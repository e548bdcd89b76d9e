package web

import (
	"net/http"
	"sync"
	"time"
)

// A server that allows a client one connection may refuse a second with any status, such as 403. So a refusal is
// believed only if the request was alone.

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
	case http.StatusUnauthorized, http.StatusProxyAuthRequired, http.StatusPreconditionFailed, http.StatusRequestedRangeNotSatisfiable:
		return false
	}
	return (resp.StatusCode/100 == 4 || resp.StatusCode == http.StatusServiceUnavailable) && resp.Header.Get("Retry-After") == ""
}

// closeIdleWhileQueued is for the time that a request awaits its answer. A server that serves one connection at a
// time would otherwise wait on an idle one of ours, and not get to that request.
func (f *file) closeIdleWhileQueued() (stop func()) {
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

// load counts the requests that are open.
type load struct {
	mu          sync.Mutex
	open, begun int
	lastEnded   time.Time
}

// countedRequest is one request of a load. It must be ended once.
type countedRequest struct {
	load   *load
	number int
	// joined is true if another request was open when it began, and followedClosely if one had only just ended.
	joined, followedClosely bool
}

// allowForCheck is called before a read. The first may come just after the controller's check, from the same address.
func (l *load) allowForCheck() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.begun == 0 {
		l.lastEnded = time.Now()
	}
}

func (l *load) begin() countedRequest {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open++
	l.begun++
	return countedRequest{load: l, number: l.begun, joined: l.open > 1, followedClosely: time.Since(l.lastEnded) < hangUpDelay}
}

// end reports whether another request was open at any time during this one.
// turnedAway is true if the server did no work on it, and so needs no time to notice its end.
func (r countedRequest) end(turnedAway bool) (overlapped bool) {
	r.load.mu.Lock()
	defer r.load.mu.Unlock()
	r.load.open--
	if !turnedAway {
		r.load.lastEnded = time.Now()
	}
	return r.joined || r.load.begun != r.number
}
