package source

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

// FirstByteTimeout is the longest that a server may take to prepare a file, as a forge does when it builds an archive.
const FirstByteTimeout = 10 * time.Minute

type requestSentKey struct{}

// OnRequestSent returns a context with which a source calls notify, from any goroutine, each time that it has sent a
// request to a server that may take minutes to answer. Only HTTP does. An earlier notify is still called.
func OnRequestSent(ctx context.Context, notify func(host string)) context.Context {
	return context.WithValue(ctx, requestSentKey{}, func(host string) {
		RequestSent(ctx, host)
		notify(host)
	})
}

// RequestSent calls the functions that OnRequestSent put in ctx.
func RequestSent(ctx context.Context, host string) {
	if notify, ok := ctx.Value(requestSentKey{}).(func(string)); ok {
		notify(host)
	}
}

// FirstByteTimer tells a slow server from a stalled request, by how that server has answered so far.
// The readers of one source share it. The zero value is ready to use.
type FirstByteTimer struct {
	answered, slow atomic.Bool
	// timedOut is set if a request has timed out since the last answer.
	timedOut atomic.Bool
}

// Open is from.Open for a caller whose watchdog cancels ctx after stall. While a server has the request, the watchdog
// is extended: up to longest, unless that server has only ever answered promptly. The caller then resets it.
func (t *FirstByteTimer) Open(ctx context.Context, from Opener, blob content.Blob, offset, length int64,
	watchdog *time.Timer, stall, longest time.Duration,
) (io.ReadCloser, error) {
	began := time.Now()
	body, err := from.Open(OnRequestSent(ctx, func(string) {
		switch {
		case !t.answered.Load() || t.slow.Load():
			watchdog.Reset(max(longest, stall))
		case t.timedOut.Load():
			watchdog.Reset(2 * stall)
		}
	}), blob, offset, length)

	took := time.Since(began)
	switch {
	case err == nil:
		if took > stall/2 {
			t.slow.Store(true)
		}
		t.answered.Store(true)
		t.timedOut.Store(false)
	case ctx.Err() != nil && took > stall/2:
		t.timedOut.Store(true)
	}
	return body, err
}
