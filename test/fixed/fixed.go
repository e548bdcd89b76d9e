// Package fixed gives tests the agent's read path over a source that is already open.
package fixed

import (
	"context"
	"os"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/internal/source"
)

// Config returns the configuration of an origin whose credentials never change. Closing the origin leaves the source
// open.
func Config(from source.Opener) origin.Config {
	return origin.Config{
		Timeouts: origin.DefaultTimeouts(), Budget: budget.New(budget.Machine{}, 0), User: &budget.User{}, Received: func(int64) {},
		Connect: func(context.Context, bool) (*origin.Session, error) {
			return &origin.Session{Source: unclosed{Opener: from}}, nil
		},
	}
}

type unclosed struct{ source.Opener }

func (unclosed) Close() error { return nil }

// Download gets a blob into a file as a fill does, with no peers, and returns its bytes.
func Download(ctx context.Context, config origin.Config, request download.Request) ([]byte, error) {
	request.Grow = func(int64) error { return nil }
	if _, err := (&download.Downloader{Origin: origin.New(config)}).Start(ctx, request).Pieces.Wait(); err != nil {
		return nil, err
	}
	return os.ReadFile(request.File.Name())
}
