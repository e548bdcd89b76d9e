package peer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// A fill goes to the origin after it has left maxLeft peers, or after maxFailedChoices choices in a row of which it
// waited for one in vain. A firewall may stand between the nodes, or the origin may be failing each node in turn.
const maxLeft, maxFailedChoices = 32, 3

// wholeConnections is how many a fill begins with if its peers have the whole entry.
const wholeConnections = 8

var (
	// ErrNoPeers means that no peer is left to ask.
	ErrNoPeers = errors.New("no peer is left")
	// ErrPeerLookup is in a TransientError that is about the controller, and not about a node.
	ErrPeerLookup = errors.New("the controller does not say which nodes hold it")
)

// Options say what a Client is for.
type Options struct {
	Request brokerapi.AccessRequest
	Want    brokerapi.Want
	// Offer is the fill's own. It is nil if no other node may follow.
	Offer *Offer
	// MetaDir is where a peer's manifest is saved. It may be empty if the caller knows the hash of each piece.
	MetaDir string
	// Received is told of pieces' bytes as they come.
	Received func(bytes int64)
	// User is whose part of the budget the requests take.
	User *budget.User
	// Connections is the fewest that Acquire gives, if the peers are still downloading.
	Connections int
	// Meter may be nil.
	Meter *stage.Meter
}

// Client takes one entry's pieces from the peers that the controller names. It is safe for concurrent use.
type Client struct {
	Options
	node *Node
	// ctx ends at Close.
	ctx     context.Context
	stop    context.CancelFunc
	limiter *budget.Limiter
	// assignment is the broker's latest answer.
	assignment atomic.Pointer[brokerapi.Peers]
	// served is set by each good response. patient is set once the origin has failed, so that slow peers are kept.
	served, patient atomic.Bool
	trust           trust

	// choosing is held across a call to the broker, and guards the next three.
	choosing      sync.Mutex
	request       brokerapi.PeersRequest
	failedChoices int
	exhausted     bool

	mu      sync.Mutex
	stripes [pipeline.Stripes]stripe
	// transient is why bytes that some node holds may be out of reach only for now.
	transient error
}

// stripe is where one part of the pieces comes from.
type stripe struct {
	link *link
	// upstream is where that peer gets them, if it does not have them all.
	upstream *pipeline.Peer
}

// NewClient asks the controller for peers. It never fails: at worst the client has none. The caller closes it.
func (n *Node) NewClient(ctx context.Context, options Options) *Client {
	c := &Client{Options: options, node: n}
	c.ctx, c.stop = context.WithCancel(ctx)
	c.request = brokerapi.PeersRequest{AccessRequest: options.Request, IdentityRequest: n.identityRequest(), Want: options.Want}
	c.assignment.Store(&brokerapi.Peers{})
	c.choose()
	start, least := options.Connections, options.Connections
	if c.assignment.Load().FromWhole() {
		start, least = wholeConnections, wholeConnections/2
	}
	c.limiter = n.budget.NewLimiter(options.User, start, least)
	return c
}

// Close drops the connections.
func (c *Client) Close() {
	c.stop()
	if index := c.trust.manifest.Load(); index != nil {
		index.Close()
	}
}

// Acquire waits for a connection. A caller that gets many pieces at once calls it before each, and Release afterwards.
func (c *Client) Acquire(ctx context.Context, urgent func() bool) error {
	return c.limiter.Acquire(ctx, urgent)
}

// Release gives back a connection.
func (c *Client) Release() { c.limiter.Release() }

// Exhausted reports whether no peer is left.
func (c *Client) Exhausted() bool {
	c.choosing.Lock()
	defer c.choosing.Unlock()
	return c.exhausted
}

// TransientError says why a node that may hold the entry was of no use. It is nil if there is no such node.
func (c *Client) TransientError() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.transient
}

// ResetExcluded gives all peers another chance, however slow they are. It is for when the origin has failed too.
func (c *Client) ResetExcluded() {
	c.choosing.Lock()
	defer c.choosing.Unlock()
	c.patient.Store(true)
	c.setTransient(nil)
	c.request.Avoid, c.request.Want, c.failedChoices, c.exhausted = nil, c.Want, 0, false
	c.choose()
}

func (c *Client) setTransient(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.transient = err
}

func (c *Client) progressed() {
	if c.Offer != nil {
		c.Offer.Progressed()
	}
}

// ask calls try with the peer of the request's stripe, and with the next peer whenever one fails.
func (c *Client) ask(ctx context.Context, r *request, try func(*link) error) error {
	const maxRetries, busyPause = 8, 100 * time.Millisecond
	for l := c.linkOf(r.stripe()); l != nil; l = c.linkOf(r.stripe()) {
		for retries, since, received := 0, time.Now(), l.received.Load(); l.ctx.Err() == nil; {
			err := try(l)
			if now := l.received.Load(); now != received { // A peer that refuses only further connections is of use.
				since, received = time.Now(), now
			}
			local, isLocal := errors.AsType[localError](err)
			switch {
			case err == nil:
				c.served.Store(true)
				return nil
			case isLocal:
				return local.error
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case errors.Is(err, errRetry) && retries < maxRetries:
				retries++
			case errors.Is(err, errBusy) && time.Since(since) < c.node.Timeouts.Busy:
				_ = clock.Sleep(ctx, busyPause) // The next try notices the end of ctx.
			default:
				l.leave(err)
			}
		}
	}
	return cmp.Or(context.Cause(ctx), ErrNoPeers)
}

// linkOf returns a stripe's link, or nil if no peer is left.
func (c *Client) linkOf(stripe int) *link {
	if l := c.stripe(stripe).link; l != nil && l.ctx.Err() == nil {
		return l
	}
	c.choosing.Lock()
	defer c.choosing.Unlock()
	for !c.exhausted && c.ctx.Err() == nil {
		if l := c.stripe(stripe).link; l != nil && l.ctx.Err() == nil {
			return l
		}
		c.choose()
	}
	return nil
}

func (c *Client) stripe(index int) stripe {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stripes[index]
}

// links returns those in use, each once.
func (c *Client) links() (links []*link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.stripes {
		if s.link != nil && !slices.Contains(links, s.link) {
			links = append(links, s.link)
		}
	}
	return links
}
