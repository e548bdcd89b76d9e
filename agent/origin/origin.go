// Package origin reads ranges of pinned blobs from their source. It renews credentials, limits connections, and retries.
// No other package of the agent repeats a request to a source.
package origin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Timeouts say how long an Origin waits for its source.
type Timeouts struct {
	// FirstByte is how long a slow server may take to begin its response, as one does that builds an archive first.
	FirstByte time.Duration
	// Stall is how long a response may take to bring minProgress bytes before the request is made again.
	Stall time.Duration
	// GiveUp is how long requests may go on failing while none of them makes progress.
	GiveUp time.Duration
}

// DefaultTimeouts outlast the restart of a server or of the controller.
func DefaultTimeouts() Timeouts {
	return Timeouts{FirstByte: source.FirstByteTimeout, Stall: 15 * time.Second, GiveUp: 30 * time.Second}
}

// Config describes one item's source.
type Config struct {
	// Connect opens the source with the current credentials. refused is true if the source rejected the last ones.
	Connect func(ctx context.Context, refused bool) (*Session, error)
	// RenewAfter, if set, is the age at which credentials are asked for again, so that revoking them ends the reads.
	RenewAfter time.Duration
	Timeouts   Timeouts
	Budget     *budget.Budget
	// User is whose part of the budget the requests take.
	User *budget.User
	// Connections, if set, is how many to begin with.
	Connections int
	// Meter may be nil.
	Meter *stage.Meter
	// Followed, if set, reports whether another node is waiting for the bytes.
	Followed func() bool
	// Received is told of bytes as they arrive, from several goroutines.
	Received func(bytes int64)
	// MustPause, if set, reports whether other downloads need the network more.
	MustPause func() bool
}

// Origin is one item's source. It is safe for concurrent use.
type Origin struct {
	config    Config
	limiter   *limiter
	flows     flows
	addresses source.Addresses
	firstByte source.FirstByteTimer
	// progress changes whenever a request makes some.
	progress atomic.Int64
	// failingSince is nil unless a request has failed since the last progress of any.
	failingSince atomic.Pointer[time.Time]
	// served is true once the source has accepted any of our credentials.
	served atomic.Bool

	// renewing is a lock for which a caller can stop waiting. It guards session and renewed.
	renewing chan struct{}
	session  *Session
	renewed  time.Time
}

// New returns an Origin, which connects at its first Read. The caller closes it.
func New(config Config) *Origin {
	limiter := newLimiter(config.Budget, config.User, cmp.Or(config.Connections, DefaultConnections))
	return &Origin{
		config: config, limiter: limiter, flows: flows{limiter: limiter, open: map[*flow]bool{}},
		renewing: make(chan struct{}, 1),
	}
}

// Connections returns how many requests may be open now.
func (o *Origin) Connections() int { return o.limiter.Limit() }

// ConnectionRate returns the bytes a second that one connection has lately brought, or 0 if that is not known yet.
func (o *Origin) ConnectionRate() float64 { return float64(o.flows.pieceRate.Load()) }

// Followed reports whether another node is waiting for the bytes.
func (o *Origin) Followed() bool { return o.config.Followed != nil && o.config.Followed() }

// Close drops the source's connections once the reads that use them have ended.
func (o *Origin) Close() {
	o.renewing <- struct{}{}
	defer func() { <-o.renewing }()
	o.replace(nil)
}

// Session is a source that was opened with the credentials of one moment.
type Session struct {
	Source interface {
		source.Opener
		io.Closer
	}
	// Credentials is equal for two sessions if their credentials are.
	Credentials [sha256.Size]byte

	requests sync.WaitGroup
}

// Opener opens the source that the broker has described. Package schemes has one for all kinds of source.
type Opener func(brokerapi.Access) (source.Source, error)

// Session opens one.
func (open Opener) Session(access brokerapi.Access) (*Session, error) {
	opened, err := open(access)
	if err != nil {
		return nil, err
	}
	return &Session{Source: opened, Credentials: sha256.Sum256(fmt.Append(nil, access.URI, access.Secret))}, nil
}

// useSession returns the session for one request, after which the caller calls requests.Done.
// refused is the session that the source rejected in the caller's last request, if it did.
func (o *Origin) useSession(ctx context.Context, refused *Session) (*Session, error) {
	select {
	case o.renewing <- struct{}{}:
		defer func() { <-o.renewing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	unusable := o.session == nil || o.session == refused
	if unusable || o.config.RenewAfter > 0 && time.Since(o.renewed) > o.config.RenewAfter {
		next, err := o.config.Connect(ctx, o.session != nil && unusable)
		o.renewed = time.Now()
		switch {
		case err == nil && !unusable && next.Credentials == o.session.Credentials:
			_ = next.Source.Close() // The session that we have keeps its connections.
		case err == nil:
			o.replace(next)
		case fault.Is(err, fault.Unauthorized):
			o.replace(nil)
			return nil, err
		case unusable:
			return nil, err
		} // After any other failure, such as the controller being down, the session goes on serving.
	}
	o.session.requests.Add(1)
	return o.session, nil
}

func (o *Origin) replace(next *Session) {
	if old := o.session; old != nil {
		go func() {
			old.requests.Wait()
			_ = old.Source.Close() // It was only read.
		}()
	}
	o.session = next
}
