package revision

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

const rangeTimeout = 15 * time.Second

var errNoOnDemand = fault.New(fault.InvalidSpec,
	"fetchPolicy OnDemand is turned off in this cluster; use Eager, or set the chart's onDemand.enabled")

// checkOnDemand refuses an item that cannot be read page by page. Each file needs a size, a version that guarantees
// that all pages belong together, and a server that serves ranges.
func (r *Resolver) checkOnDemand(ctx context.Context, config source.Config, blobs listing.Blobs) error {
	if r.NoOnDemand {
		return errNoOnDemand
	}
	var largest content.Blob
	for blob, err := range blobs {
		switch {
		case err != nil:
			return err
		case blob.Unpack:
			return notOnDemand(subject(blob) + " is a packed layer, which must be fetched whole")
		case blob.Size == content.UnknownSize:
			return notOnDemand("the source does not say how large " + subject(blob) + " is")
		case blob.Version == "" && blob.Digest == "":
			return notOnDemand(
				"the server sends neither ETag nor Last-Modified, or none that tells its files apart, " +
					"so pages of two versions could be mixed")
		case blob.Size > largest.Size:
			largest = blob
		}
	}
	if largest.Size < 2 {
		return nil
	}
	err := readSecondByte(ctx, config, largest)
	switch reason := fault.ReasonOf(err); {
	case errors.Is(err, source.ErrNoRanges):
		return notOnDemand(source.ErrNoRanges.Error())
	case reason == fault.SourceChanged: // The file is being written. Its readers will get that error themselves.
		return nil
	case reason == fault.Internal:
		return fault.New(fault.SourceUnavailable, "%w", err)
	}
	return err
}

func subject(blob content.Blob) string {
	if blob.Path == "" {
		return "it"
	}
	return fmt.Sprintf("its file %.300q", blob.Path)
}

func notOnDemand(cause string) error {
	return fault.New(fault.InvalidSpec, "fetchPolicy OnDemand cannot be used: %s; use Eager", cause)
}

// readSecondByte tests whether a source serves ranges. A server that ignores ranges would get the first byte right.
func readSecondByte(ctx context.Context, config source.Config, blob content.Blob) (err error) {
	defer recoverPanic(ctx, config.URI, &err)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(rangeTimeout, func() { cancel(context.DeadlineExceeded) })
	defer watchdog.Stop()
	from, err := schemes.New(config)
	if err != nil {
		return err
	}
	defer from.Close()
	body, err := new(source.FirstByteTimer).Open(ctx, from, blob, 1, 1, watchdog, rangeTimeout, source.FirstByteTimeout)
	if err != nil {
		return err
	}
	watchdog.Reset(rangeTimeout)
	defer body.Close()
	_, err = io.Copy(io.Discard, body)
	return err
}
