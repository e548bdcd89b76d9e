package source_test

import (
	"context"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
)

// delayed answers after a while. It says that it has sent its request only if it is like HTTP.
type delayed struct {
	delay    time.Duration
	likeHTTP bool
}

func (d delayed) Open(ctx context.Context, _ content.Blob, _, _ int64) (io.ReadCloser, error) {
	if d.likeHTTP {
		source.RequestSent(ctx, "host")
	}
	select {
	case <-time.After(d.delay):
		return http.NoBody, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func TestHowLongAFirstByteIsAwaited(t *testing.T) {
	const stall, longest, never = 15 * time.Second, 10 * time.Minute, time.Hour
	type step struct{ delay, waited time.Duration }
	for name, c := range map[string]struct {
		likeHTTP bool
		steps    []step
	}{
		"a server that has yet to answer": {true, []step{{never, longest}, {5 * time.Minute, 5 * time.Minute}}},
		"one that was once slow":          {true, []step{{time.Minute, time.Minute}, {0, 0}, {never, longest}}},
		"a prompt one that falls silent":  {true, []step{{0, 0}, {never, stall}, {never, 2 * stall}, {0, 0}, {never, stall}}},
		"a prompt one that becomes slow":  {true, []step{{0, 0}, {never, stall}, {20 * time.Second, 20 * time.Second}, {never, longest}}},
		"another kind of source":          {false, []step{{never, stall}, {never, stall}}},
	} {
		synctest.Test(t, func(t *testing.T) {
			var timer source.FirstByteTimer
			for i, step := range c.steps {
				ctx, cancel := context.WithCancel(t.Context())
				began, watchdog := time.Now(), time.AfterFunc(stall, cancel)
				_, err := timer.Open(ctx, delayed{step.delay, c.likeHTTP}, content.Blob{}, 0, -1, watchdog, stall, longest)
				watchdog.Stop()
				cancel()
				assert.Equal(t, step.waited, time.Since(began), "%s, step %d", name, i)
				assert.Equal(t, step.delay == never, err != nil, "%s, step %d", name, i)
			}
		})
	}
}
