package ondemand

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

const (
	minBackoff, maxBackoff = 100 * time.Millisecond, 2 * time.Second
	// accessAge is how long credentials are used before the broker is asked again.
	accessAge = time.Minute
)

var errStalled = fault.New(fault.SourceUnavailable, "the source has stopped sending: check the server, and any proxy before it")

// origin is a view's way to its source. The credentials are those of any pod that has the view, and are only ever in memory.
type origin struct {
	view     *view
	renewals singleflight.Group

	mu      sync.Mutex
	current *login
	closed  bool
}

// login is a source with the credentials of one moment.
type login struct {
	source.Source
	// users and the rest belong to origin.mu. The last user of one that is no longer current closes it.
	users   int
	checked time.Time
}

// fetch fills pages from offset. They are right only if it returns nil.
func (o *origin) fetch(blob content.Blob, offset int64, pages [][]byte) error {
	deadline := time.Now().Add(o.view.Patience)
	var refused *login
	for backoff := minBackoff; ; backoff = min(2*backoff, maxBackoff) {
		from, err := o.enter(refused)
		if err == nil {
			err = o.try(from, blob, offset, pages)
			o.leave(from)
		}
		pause := backoff/2 + rand.N(backoff/2)
		switch reason := fault.ReasonOf(err); {
		case errors.Is(err, source.ErrNoRanges): // some servers ignore a range only now and then
			err = fault.New(fault.SourceUnavailable, "%w: use fetchPolicy Eager", err)
		case reason == fault.AccessDenied && refused == nil && from != nil: // the Secret may have been renewed
			refused = from
			continue
		case reason == fault.SourceUnavailable:
			failure, _ := errors.AsType[*fault.Error](err)
			pause += failure.RetryAfter
		case reason != fault.Internal && reason != brokerapi.Pending:
			return err
		}
		if time.Until(deadline) < pause {
			return err
		}
		time.Sleep(pause)
	}
}

func (o *origin) try(from source.Opener, blob content.Blob, offset int64, pages [][]byte) (err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stall := o.view.Patience / 2
	watchdog := time.AfterFunc(stall, cancel)
	defer func() {
		if watchdog.Stop(); err != nil && ctx.Err() != nil {
			err = errStalled
		}
	}()
	var length int64
	for _, page := range pages {
		length += int64(len(page))
	}
	body, err := from.Open(ctx, blob, offset, length)
	if err != nil {
		return err
	}
	defer body.Close()
	for _, rest := range pages {
		for len(rest) > 0 {
			if err != nil {
				return endedEarly(err)
			}
			var n int
			if n, err = body.Read(rest); n > 0 {
				rest = rest[n:]
				watchdog.Reset(stall)
				o.view.Metrics.ReceivedOnDemand(int64(n))
			}
		}
	}
	// Only io.EOF says that the bytes were the pinned version's.
	if err == nil {
		if _, err = io.ReadFull(body, make([]byte, 1)); err == nil {
			return source.Changed("it has grown")
		}
	}
	if err == io.EOF { //nolint:errorlint // a wrapped one is a broken connection
		return nil
	}
	return err
}

func endedEarly(err error) error {
	if err == io.EOF { //nolint:errorlint // as in try
		return source.Changed("it has shrunk")
	}
	return err
}

// enter returns the login to use, which is not refused unless the broker has no other to give.
func (o *origin) enter(refused *login) (*login, error) {
	o.mu.Lock()
	due := o.current == nil || o.current == refused || time.Since(o.current.checked) > accessAge
	o.mu.Unlock()
	var err error
	if due {
		_, err, _ = o.renewals.Do("", func() (any, error) { return nil, o.renew() })
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.current == nil {
		return nil, cmp.Or[error](err, errNoPod)
	}
	o.current.users++
	return o.current, nil
}

func (o *origin) leave(l *login) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if l.users--; l.users == 0 && l != o.current {
		go l.Close()
	}
}

var (
	errNoPod   = fault.New(brokerapi.ClaimEnded, "no pod on this node has the item any more")
	errMovedOn = fault.New(fault.SourceChanged, "this pod's job has moved on to another revision; replace the pod")
)

// renew asks the broker. If that has nothing to say against the current login, as when it is down, the login serves on.
func (o *origin) renew() error {
	next, err := o.login()
	switch fault.ReasonOf(err) {
	case fault.Internal, fault.SourceUnavailable, brokerapi.Pending, brokerapi.Superseded:
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.current != nil {
			o.current.checked = time.Now()
		}
		if fault.ReasonOf(err) == brokerapi.Superseded {
			return errMovedOn
		}
	default:
		o.replace(next)
	}
	return err
}

func (o *origin) login() (*login, error) {
	ctx, cancel := context.WithTimeout(context.Background(), o.view.Patience/2)
	defer cancel()
	var failure error = errNoPod
	for _, hold := range o.view.holds() {
		access, err := o.view.Broker.Access(ctx, brokerapi.AccessRequest{Claim: hold.Claim, Key: o.view.Key, Reading: true})
		if err == nil {
			from, err := schemes.Open(access.URI, access.Secret, o.view.Network)
			if err != nil {
				return nil, err
			}
			return &login{Source: from, checked: time.Now()}, nil
		}
		if reason := fault.ReasonOf(err); reason == fault.Internal {
			return nil, err
		} else if reason != brokerapi.ClaimEnded {
			failure = err
		}
	}
	return nil, failure
}

func (o *origin) replace(next *login) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.current != nil && o.current.users == 0 {
		go o.current.Close()
	}
	if o.current = next; o.closed && next != nil {
		o.current = nil
		go next.Close()
	}
}

// close also ends the fetches that are still trying.
func (o *origin) close() {
	o.mu.Lock()
	o.closed = true
	o.mu.Unlock()
	o.replace(nil)
}
