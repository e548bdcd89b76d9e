package download

import (
	"context"
	"errors"
	"time"
)

const (
	// pausePoll is how often a download asks whether it must pause, or may go on.
	pausePoll = 200 * time.Millisecond
	// pauseGrace is how long open ranges may go on in a pause. Hanging up loses the bytes that are on their way.
	pauseGrace = time.Second
)

var errPaused = errors.New("the download is paused")

// PauseWhile has downloads make no request for as long as mustPause returns true, and hang up on open ranges, which
// they resume later. A single stream may not be resumable, so it runs on. Call it before the Gate is used.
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
