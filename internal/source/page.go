package source

import (
	"context"
	"time"

	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	pageTries = 4
	// A page is asked for again after a multiple of pagePause, unless the server wants more than maxPagePause.
	pagePause, maxPagePause = 200 * time.Millisecond, 10 * time.Second
)

// GetPage calls get for one page of a listing. Unless it is the first, a failure that may pass is tried again a few
// times, because the caller's own retry would begin the whole listing anew.
func GetPage(ctx context.Context, first bool, get func() error) error {
	for try := 1; ; try++ {
		err := get()
		pause := fault.RetryAfterOf(err)
		if first || !fault.Is(err, fault.Transient) || try == pageTries || pause > maxPagePause ||
			clock.Sleep(ctx, pause+time.Duration(try)*pagePause) != nil {
			return err
		}
	}
}
