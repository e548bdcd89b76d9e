package origin

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/jobcache/jobcache/internal/clock"
)

const (
	// pausePoll is how often a download asks whether it must pause, or may go on.
	pausePoll = 200 * time.Millisecond
	// pauseGrace is how long open ranges go on in a pause. Cancelling one loses the bytes that are on their way.
	pauseGrace = time.Second
	// pausedReadInterval is how long a stream rests between reads in a pause. A server drops one that rests for long.
	pausedReadInterval = 2 * time.Second
	// smallStream is the size up to which a stream is left to finish in a pause.
	smallStream = 8 << 20
)

var errPaused = errors.New("the download is paused")

func (o *Origin) mustPause() bool { return o.config.MustPause != nil && o.config.MustPause() }

// AwaitResume waits while the download must pause.
func (o *Origin) AwaitResume(ctx context.Context) error {
	for o.mustPause() {
		if err := clock.Sleep(ctx, pausePoll); err != nil {
			return err
		}
		o.progressed() // A pause is not the source's failure.
	}
	return nil
}

// cancelOnPause cancels a range's request once a pause has lasted for pauseGrace. The range is resumed afterwards.
func (o *Origin) cancelOnPause(ctx context.Context, cancel context.CancelCauseFunc) {
	if o.config.MustPause == nil {
		return
	}
	go func() {
		for running := time.Now(); clock.Sleep(ctx, pausePoll) == nil; {
			if !o.config.MustPause() {
				running = time.Now()
			} else if time.Since(running) > pauseGrace {
				cancel(errPaused)
			}
		}
	}()
}

// slowInPauses wraps a response that has all the rest of a blob. It may not be resumable, so a pause only slows it.
func (o *Origin) slowInPauses(ctx context.Context, body io.Reader, size int64) io.Reader {
	if o.config.MustPause == nil || size >= 0 && size <= smallStream {
		return body
	}
	return &pausedReader{ctx: ctx, origin: o, body: body}
}

type pausedReader struct {
	ctx    context.Context
	origin *Origin
	body   io.Reader
	// nextPoll keeps a fast stream from asking at each read.
	nextPoll time.Time
}

func (r *pausedReader) Read(p []byte) (int, error) {
	if time.Now().After(r.nextPoll) {
		ctx, cancel := context.WithTimeout(r.ctx, pausedReadInterval)
		defer cancel()
		if r.origin.AwaitResume(ctx) == nil {
			r.nextPoll = time.Now().Add(pausePoll)
		}
	}
	return r.body.Read(p)
}
