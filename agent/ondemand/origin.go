package ondemand

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/jobcache/jobcache/agent/store"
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
	// minProgress is the least that counts as a sign of life. A reader cannot be killed while it waits for a drip.
	minProgress = 64 << 10
	// slowServerFactor times the patience is how long a server that is not known to be prompt may take to begin.
	slowServerFactor = 10
)

var errStalled = fault.New(fault.SourceUnavailable, "the source has stopped sending, or nearly: check the server, and any proxy before it")

// origin is a view's way to its source. The credentials are those of any pod that has the view, and are only ever in memory.
type origin struct {
	view      *view
	renewals  singleflight.Group
	firstByte source.FirstByteTimer
	// lifetime ends with the mount.
	lifetime context.Context
	end      context.CancelFunc

	mu      sync.Mutex
	current *login
}

// login is a source with the credentials of one moment.
type login struct {
	source.Source
	// revision is that of the pod whose credentials these are. Pods of one revision have the same.
	revision string
	// users and the rest belong to origin.mu. The last user of one that is no longer current closes it.
	users   int
	checked time.Time
}

// fetch fills pages from offset. They are right only if it returns nil.
func (o *origin) fetch(blob content.Blob, offset int64, pages [][]byte) error {
	deadline := time.Now().Add(o.view.Patience)
	var refused *login
	refusals := 0
	for backoff := minBackoff; o.lifetime.Err() == nil; backoff = min(2*backoff, maxBackoff) {
		began := time.Now()
		from, err := o.enter(refused)
		if err == nil {
			err = o.try(began, from, blob, offset, pages)
			o.leave(from)
		}
		pause := backoff/2 + rand.N(backoff/2)
		switch reason := fault.ReasonOf(err); {
		case errors.Is(err, source.ErrNoRanges): // some servers ignore a range only now and then
			err = fault.New(fault.SourceUnavailable, "%w: use fetchPolicy Eager", err)
		case reason == fault.AccessDenied && from != nil && refusals < o.revisions(): // another's Secret may do, or this one renewed
			refused, refusals, pause = from, refusals+1, 0
		case reason == fault.SourceUnavailable:
			failure, _ := errors.AsType[*fault.Error](err)
			pause += failure.RetryAfter
		case reason != fault.Internal && reason != brokerapi.Pending:
			return err
		}
		if time.Until(deadline) < pause {
			return err
		}
		select {
		case <-time.After(pause):
		case <-o.lifetime.Done():
		}
	}
	return errNoPod
}

// try counts as silence the time since it began, which the broker may have taken.
func (o *origin) try(began time.Time, from source.Opener, blob content.Blob, offset int64, pages [][]byte) (err error) {
	ctx, cancel := context.WithCancel(o.lifetime)
	defer cancel()
	stall := o.view.Patience / 2
	watchdog := time.AfterFunc(stall-time.Since(began), cancel)
	defer func() {
		if watchdog.Stop(); err != nil && ctx.Err() != nil {
			err = errStalled
		}
	}()
	var length int64
	for _, page := range pages {
		length += int64(len(page))
	}
	body, err := o.firstByte.Open(ctx, from, blob, offset, length, watchdog, stall, slowServerFactor*o.view.Patience)
	if err != nil {
		return err
	}
	watchdog.Reset(stall)
	defer body.Close()
	progress := 0
	for _, rest := range pages {
		for len(rest) > 0 {
			if err != nil {
				return endedEarly(err)
			}
			var n int
			if n, err = body.Read(rest); n > 0 {
				rest = rest[n:]
				if progress += n; progress >= minProgress {
					progress = 0
					watchdog.Reset(stall)
				}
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
		_, err, _ = o.renewals.Do("", func() (any, error) { return nil, o.renew(refused) })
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
func (o *origin) renew(refused *login) error {
	next, err := o.login(o.inTurn(refused))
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

// revisions counts those of the view's pods.
func (o *origin) revisions() int {
	seen := map[string]bool{}
	for _, hold := range o.view.holds() {
		seen[hold.Revision.ID] = true
	}
	return len(seen)
}

// inTurn returns the view's holds, beginning with the current login's revision, or with the next if that was refused.
func (o *origin) inTurn(refused *login) []store.Hold {
	o.mu.Lock()
	current := o.current
	o.mu.Unlock()
	holds := o.view.holds()
	slices.SortStableFunc(holds, func(a, b store.Hold) int { return strings.Compare(a.Revision.ID, b.Revision.ID) })
	first := max(0, slices.IndexFunc(holds, func(hold store.Hold) bool {
		return current == nil || hold.Revision.ID > current.revision || hold.Revision.ID == current.revision && current != refused
	}))
	return slices.Concat(holds[first:], holds[:first])
}

// login uses the first of holds that has credentials.
func (o *origin) login(holds []store.Hold) (*login, error) {
	ctx, cancel := context.WithTimeout(o.lifetime, o.view.Patience/2)
	defer cancel()
	var failure error = errNoPod
	for _, hold := range holds {
		access, err := o.view.Broker.Access(ctx, brokerapi.AccessRequest{Claim: hold.Claim, Key: o.view.Key, Reading: true})
		if err == nil {
			var from source.Source
			if from, err = schemes.Open(access.URI, access.Secret, o.expected(hold), o.view.Network.For(access.Tenant)); err == nil {
				return &login{Source: from, revision: hold.Revision.ID, checked: time.Now()}, nil
			}
		}
		if reason := fault.ReasonOf(err); reason == fault.Internal {
			return nil, err
		} else if reason != brokerapi.ClaimEnded {
			failure = err
		}
	}
	return nil, failure
}

// expected returns what a pod's revision says of the view's item.
func (o *origin) expected(hold store.Hold) source.Expected {
	for _, item := range hold.Revision.Items {
		if item.Key == o.view.Key {
			return source.ExpectedOf(item)
		}
	}
	return source.Expected{}
}

func (o *origin) replace(next *login) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.current != nil && o.current.users == 0 {
		go o.current.Close()
	}
	if o.current = next; o.lifetime.Err() != nil && next != nil {
		o.current = nil
		go next.Close()
	}
}

// close also ends the fetches that are still trying.
func (o *origin) close() {
	o.end()
	o.replace(nil)
}
