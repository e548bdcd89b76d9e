package origin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// The pause after a failed request doubles from minBackoff up to maxBackoff.
	minBackoff, maxBackoff = 200 * time.Millisecond, 4 * time.Second
	// maxRetryAfter is the longest Retry-After that is waited for. Some rate limits are counted over five minutes.
	maxRetryAfter = 5 * time.Minute
	// renewalInterval is how often credentials are asked for while the source rejects them.
	renewalInterval = time.Second
)

// Request is a range of a blob.
type Request struct {
	Blob content.Blob
	// Length is negative for all the rest. Only such a request is served by a source that has no ranges.
	Offset, Length int64
	// Restart is set if nothing would show that two responses are of different bytes.
	// Each try then calls it, and writes the blob again from its start.
	Restart func()
	// Admitted and Opened, if set, are called for each try: when it has a connection, and when its response has begun.
	Admitted, Opened func()
	// Urgent, if set, reports whether a reader waits. The request then gets a connection before others.
	Urgent func() bool
	// Deadline, if set, is when retries end even though other requests make progress, because a reader is blocked.
	Deadline time.Time
}

// Read writes the range to w, in order and each byte once. The bytes are the pinned version's only if it returns nil.
// It returns source.ErrNoRanges if the source will not serve the range.
func (o *Origin) Read(ctx context.Context, request Request, w io.Writer) error {
	t := &transfer{origin: o, Request: request, to: w}
	// rejected has the credentials that the source has refused for this request.
	rejected := map[[sha256.Size]byte]bool{}
	var failure error
	patience := time.Until(request.Deadline)
	for backoff := minBackoff; ; {
		if notAdmitted := o.acquire(ctx, request, patience, failure == nil); notAdmitted != nil {
			return cmp.Or(context.Cause(ctx), failure, notAdmitted)
		}
		if !request.Deadline.IsZero() && failure == nil && o.failingSince.Load() == nil {
			request.Deadline = time.Now().Add(patience) // Time in the queue of a source that works does not count.
		}
		if request.Admitted != nil {
			request.Admitted()
		}
		result := t.try(ctx)
		err := result.err
		wait, retry := o.retryAfter(request, result, rejected)
		// Some servers do not refuse the connections that they have no room for, but leave them waiting.
		overloaded := retry && wait != atOnce && !result.responded && result.silent == 0 || errors.Is(err, errUnanswered)
		o.limiter.release(err == nil, overloaded, wait)
		switch {
		case !retry:
			return err
		case wait == atOnce:
			// If the download must pause, it waits here, where it holds no connection that other downloads need.
			if err := o.AwaitResume(ctx); err != nil {
				return err
			}
			continue
		}
		failure = err
		if err := o.giveUp(request, result, wait); err != nil {
			return err
		}
		if result.gained >= int64(blob.BlockSize) { // The source works, but cuts long responses.
			backoff = minBackoff
			continue
		}
		wait += backoff/2 + rand.N(backoff/2)
		if !request.Deadline.IsZero() {
			wait = min(wait, time.Until(request.Deadline))
		}
		if err := clock.Sleep(ctx, wait); err != nil {
			return err
		}
		backoff = min(2*backoff, maxBackoff)
	}
}

// acquire waits for a connection until the request's deadline, which may be zero.
// A request that has not failed waits on, for patience at a time, while those before it make progress.
func (o *Origin) acquire(ctx context.Context, request Request, patience time.Duration, mayWaitOn bool) error {
	deadline := request.Deadline
	if deadline.IsZero() {
		return o.limiter.acquire(ctx, request.Urgent)
	}
	if !mayWaitOn && time.Until(deadline) <= 0 {
		return errNoConnection
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		wait := time.Until(deadline)
		if wait <= 0 {
			wait = patience
		}
		for seen := o.progress.Load(); clock.Sleep(ctx, wait) == nil; seen, wait = o.progress.Load(), patience {
			if !mayWaitOn || o.progress.Load() == seen {
				cancel(errNoConnection)
			}
		}
	}()
	return o.limiter.acquire(ctx, request.Urgent)
}

// atOnce is the wait of a retry that is no sign of trouble.
const atOnce = -1

// retryAfter has the rules for which failures are retried, and for how long to wait on top of the back-off.
func (o *Origin) retryAfter(request Request, result attempt, rejected map[[sha256.Size]byte]bool) (time.Duration, bool) {
	err := result.err
	switch {
	case err == nil || result.local:
		return 0, false
	case errors.Is(err, errPaused), errors.Is(err, errSlow), errors.Is(err, errUnanswered):
		return atOnce, true
	case errors.Is(err, source.ErrNoRanges):
		// A blocked reader has no other way to its bytes, and some servers ignore a range only now and then.
		return 0, !request.Deadline.IsZero()
	case fault.ReasonOf(err) == fault.AccessDenied && result.session != nil:
		if credentials := result.session.Credentials; !rejected[credentials] {
			rejected[credentials] = true
			return atOnce, true
		}
		// Credentials that once worked have expired, and whatever rotates the Secret may be a little late.
		return renewalInterval, o.served.Load() && request.Deadline.IsZero()
	}
	return fault.RetryAfterOf(err), fault.Is(err, fault.Transient)
}

// giveUp returns the error with which a Read ends, or nil if it is to try again.
func (o *Origin) giveUp(request Request, result attempt, wait time.Duration) error {
	since := time.Now().Add(-result.silent)
	if earlier := o.failingSince.Load(); earlier != nil {
		since = *earlier
	} else {
		o.failingSince.CompareAndSwap(nil, &since)
	}
	var err *fault.Error
	switch reason, idle := fault.ReasonOf(result.err), time.Since(since); {
	case !request.Deadline.IsZero():
		if time.Until(request.Deadline) <= wait {
			return result.err
		}
		return nil
	case wait > maxRetryAfter:
		err = fault.New(reason, "the source asks for a pause of %v: %w", wait, result.err)
	case idle >= o.config.Timeouts.GiveUp:
		err = fault.New(reason, "no progress for %v: %w", idle.Round(time.Second), result.err)
	default:
		return nil
	}
	err.RetryAfter = fault.RetryAfterOf(result.err)
	return err
}

func (o *Origin) progressed() {
	o.progress.Add(1)
	if o.failingSince.Load() != nil {
		o.failingSince.Store(nil)
	}
}
