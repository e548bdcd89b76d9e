package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pipeline"
)

const (
	// A fetch goes to the origin after leaving so many peers, or after so many choices in a row
	// of which it waited for one in vain:
	// a firewall may stand between the nodes, or the origin may be failing each in turn, which every pod should be told.
	maxAvoided, maxVainChoices = 32, 3
	// maxRetries bounds how often a peer may take one piece back.
	maxRetries = 8
	// busyBeats is how long a peer's place is waited for, and behindBeats a replica that lags.
	busyBeats, behindBeats = 3, 20
	// brokerTries is enough to reach the other replica when one has lost power.
	brokerTries = 3
)

// ErrUntold is in a Doubt that is about the broker, and not about a node.
var ErrUntold = errors.New("the controller does not say which nodes hold it")

// Group is the peers that one fetch takes its pieces from. It is safe for concurrent use.
type Group struct {
	node    *Node
	offer   *Offer
	kind    content.Kind
	fetched func(bytes int64)
	// ctx ends with the fetch.
	ctx   context.Context
	grant atomic.Pointer[tls.Certificate]
	// turns is a semaphore for requests.
	turns chan struct{}
	// served is set by each good answer, and patient keeps a peer that is slow.
	served, patient atomic.Bool

	// choosing is held across a call to the broker, and guards the next three.
	choosing    sync.Mutex
	request     brokerapi.PeersRequest
	vainChoices int
	exhausted   bool

	mu sync.Mutex
	// told is the broker's latest answer.
	told    brokerapi.Peers
	stripes [pipeline.Stripes]stripe
	// doubt is why bytes that some node holds may be out of reach only for now.
	doubt error
}

// stripe is where one part of the pieces comes from.
type stripe struct {
	link *link
	// upstream is where that peer gets them, if it needs to.
	upstream *pipeline.Peer
}

// Join puts the node in the entry's line. It never fails: at worst the group has no peers.
// fetched is told of bytes as they come. End ctx to close the connections.
func (o *Offer) Join(ctx context.Context, claim brokerapi.Claim, kind content.Kind, fetched func(bytes int64)) *Group {
	g := &Group{
		node: o.node, offer: o, kind: kind, fetched: fetched, ctx: ctx, turns: make(chan struct{}, maxRequests),
		request: brokerapi.PeersRequest{AccessRequest: brokerapi.AccessRequest{Claim: claim, Key: o.key}, IdentityRequest: o.node.identityRequest()},
	}
	g.choose()
	go g.watch()
	return g
}

// Empty reports whether the rest must come from the origin.
func (g *Group) Empty() bool {
	g.choosing.Lock()
	defer g.choosing.Unlock()
	return g.exhausted
}

// Doubt is nil if no node is left that may hold the entry. Otherwise it says why that node was of no use, or wraps ErrUntold.
func (g *Group) Doubt() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.doubt
}

// Forgive gives all peers another chance, however slow they are. It is for when the origin has failed, and no request is open.
func (g *Group) Forgive() {
	g.choosing.Lock()
	defer g.choosing.Unlock()
	g.patient.Store(true)
	g.mu.Lock()
	g.stripes, g.doubt = [pipeline.Stripes]stripe{}, nil
	g.mu.Unlock()
	g.request.Avoid, g.vainChoices, g.exhausted = nil, 0, false
	g.choose()
}

// ask puts a question to its stripe's peer, and to the next whenever one fails.
func (g *Group) ask(ctx context.Context, q *question, consume func(*link, *answer) error) error {
	select {
	case g.turns <- struct{}{}:
		defer func() { <-g.turns }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	const pausesPerBeat = 10
	var last *link
	for retries, pauses := 0, 0; ; {
		l := g.linkOf(q.stripe)
		if l == nil {
			return download.ErrNoPeers
		}
		if l != last {
			last, retries, pauses = l, 0, 0
		}
		err := l.ask(ctx, q, func(a *answer) error { return consume(l, a) })
		if own, ok := errors.AsType[ownError](err); ok {
			return own.error
		}
		switch {
		case err == nil:
			g.served.Store(true)
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case errors.Is(err, errAgain) && retries < maxRetries:
			retries++
		case errors.Is(err, errBusy) && pauses < busyBeats*pausesPerBeat:
			pauses++
			_ = download.Sleep(ctx, g.node.Beat/pausesPerBeat) // The next request notices the end of ctx.
		default:
			l.leave(err)
		}
	}
}

// linkOf returns a stripe's link, or nil if there is no peer left.
func (g *Group) linkOf(stripe int) *link {
	current := func() *link {
		g.mu.Lock()
		defer g.mu.Unlock()
		if l := g.stripes[stripe].link; l != nil && l.ctx.Err() == nil {
			return l
		}
		return nil
	}
	if l := current(); l != nil {
		return l
	}
	g.choosing.Lock()
	defer g.choosing.Unlock()
	for !g.exhausted && g.ctx.Err() == nil {
		if l := current(); l != nil {
			return l
		}
		g.choose()
	}
	return nil
}

// links returns those in use, each once.
func (g *Group) links() (links []*link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, s := range g.stripes {
		if s.link != nil && !slices.Contains(links, s.link) {
			links = append(links, s.link)
		}
	}
	return links
}

// choose finds a peer for each stripe that lacks one, or sets exhausted.
func (g *Group) choose() {
	kept := g.dropLeft()
	var parents []pipeline.Parent
	if len(g.request.Avoid) < maxAvoided && g.vainChoices < maxVainChoices {
		var err error
		if parents, err = g.askBroker(); err != nil && g.ctx.Err() == nil {
			log.FromContext(g.ctx).Info("The controller names no peers", "key", g.offer.key, "error", err)
			g.mu.Lock()
			g.doubt = fmt.Errorf("%w: %w", ErrUntold, err)
			g.mu.Unlock()
		}
	}
	if len(parents) != pipeline.Stripes {
		if g.exhausted = len(kept) == 0; g.exhausted {
			return
		}
		parents = slices.Repeat([]pipeline.Parent{{Peer: kept[0].Peer}}, pipeline.Stripes)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for i, parent := range parents {
		if g.stripes[i].link != nil {
			continue
		}
		at := slices.IndexFunc(kept, func(l *link) bool { return l.Peer == parent.Peer })
		if at < 0 {
			at, kept = len(kept), append(kept, g.dial(parent.Peer))
		}
		g.stripes[i] = stripe{link: kept[at], upstream: parent.Upstream}
	}
}

// dropLeft frees the stripes of the peers that were left, and returns the other links.
func (g *Group) dropLeft() (kept []*link) {
	inVain := false
	for _, l := range g.links() {
		cause := context.Cause(l.ctx)
		if cause == nil {
			kept = append(kept, l)
			continue
		}
		log.FromContext(g.ctx).Info("Left a peer", "key", g.offer.key, "node", l.Node, "cause", cause.Error())
		g.request.Avoid = append(g.request.Avoid, l.Node)
		inVain = inVain || errors.Is(cause, errSilent) || errors.Is(cause, errStuck) || errors.Is(cause, errGone) && l.waits.Load() > 0
		g.mu.Lock()
		for i := range g.stripes {
			if g.stripes[i].link == l {
				g.stripes[i] = stripe{}
			}
		}
		if !errors.Is(cause, errGone) && !errors.Is(cause, errDamaged) && !errors.Is(cause, errMalformed) {
			g.doubt = fault.New(fault.Internal, "node %s may hold it, but was of no use: %w", l.Node, cause)
		}
		g.mu.Unlock()
	}
	if g.served.Swap(false) {
		g.vainChoices = 0
	}
	if inVain {
		g.vainChoices++
	}
	return kept
}

func (g *Group) askBroker() ([]pipeline.Parent, error) {
	deadline := time.Now().Add(behindBeats * g.node.Beat)
	for failures := 0; ; {
		told, err := g.node.broker.Peers(g.ctx, g.request)
		if err == nil {
			err = g.accept(told)
		}
		switch reason := fault.ReasonOf(err); {
		case err == nil:
			return told.Parents, nil
		case reason == brokerapi.Pending && time.Now().Before(deadline):
		case reason == fault.Internal && failures < brokerTries-1 && download.Sleep(g.ctx, g.node.Beat/10) == nil:
			failures++
		default:
			return nil, err
		}
	}
}

func (g *Group) accept(told brokerapi.Peers) error {
	if err := g.node.adopt(told.Identity); err != nil {
		return err
	}
	g.request.Ticket = told.Ticket
	g.offer.ticket.Store(told.Ticket)
	g.grant.Store(g.node.certificate(told.Grant))
	g.mu.Lock()
	defer g.mu.Unlock()
	if told.Away != "" {
		g.doubt = fault.New(fault.Internal, "node %s may hold it, but its agent is not ready", told.Away)
	}
	// A node that is second only because it has left others is no standby, or all would go to a slow origin in turn.
	told.Standby = told.Standby && len(g.request.Avoid) == 0
	if g.told = told; told.Behind {
		return fault.New(brokerapi.Pending, "the controller's view of the cluster lags")
	}
	return nil
}
