package download

import (
	"context"
	"errors"
	"io"
	"time"
)

const (
	// pausePoll is how often a download asks whether it must pause, or may go on.
	pausePoll = 200 * time.Millisecond
	// pauseGrace is how long open ranges may go on in a pause. Hanging up loses the bytes that are on their way.
	pauseGrace = time.Second
	// trickleInterval is how long a stream rests between reads in a pause. A server hangs up on one that rests for long.
	trickleInterval = 2 * time.Second
)

var errPaused = errors.New("the download is paused")

// PauseWhile has downloads make no request for as long as mustPause returns true, and hang up on open ranges, which
// they resume later. A single stream may not be resumable, so it only slows down. Call it before the Gate is used.
func (g *Gate) PauseWhile(mustPause func() bool) { g.mustPause = mustPause }

func (g *Gate) awaitResume(ctx context.Context) error {
	for g.mustPause != nil && g.mustPause() {
		if err := Sleep(ctx, pausePoll); err != nil {
			return err
		}
		g.progressed() // A pause is not the source's failure.
	}
	return nil
}

// untilPaused returns a context that ends with errPaused once a pause has lasted for pauseGrace.
func (g *Gate) untilPaused(ctx context.Context) (_ context.Context, stop func()) {
	if g.mustPause == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		var paused time.Duration
		for Sleep(ctx, pausePoll) == nil {
			if !g.mustPause() {
				paused = 0
				continue
			}
			paused += pausePoll
			if paused > pauseGrace {
				cancel(errPaused)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// trickler reads a stream slowly during a pause.
type trickler struct {
	ctx       context.Context
	body      io.Reader
	mustPause func() bool
	// nextPoll keeps a fast stream from asking at each read.
	nextPoll time.Time
}

func (t *trickler) Read(p []byte) (int, error) {
	start := time.Now()
	if start.Before(t.nextPoll) {
		return t.body.Read(p)
	}
	for t.mustPause() {
		if time.Since(start) >= trickleInterval || Sleep(t.ctx, pausePoll) != nil {
			return t.body.Read(p)
		}
	}
	t.nextPoll = time.Now().Add(pausePoll)
	return t.body.Read(p)
}

// slowInPauses wraps the body of a request for all the rest of a blob, unless that is small enough to finish soon.
func (d *Download) slowInPauses(ctx context.Context, body io.Reader, length int64) io.Reader {
	if d.Gate.mustPause == nil || length >= 0 || d.Blob.Size >= 0 && d.Blob.Size <= oneRequest {
		return body
	}
	return &trickler{ctx: ctx, body: body, mustPause: d.Gate.mustPause}
}
