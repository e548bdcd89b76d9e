package peer

import (
	"context"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// choose finds a peer for each stripe that lacks one, or sets exhausted. The caller holds c.choosing.
func (c *Client) choose() {
	kept := c.dropLeft()
	if len(c.request.Avoid) >= maxLeft || c.failedChoices >= maxFailedChoices {
		c.request.Want |= brokerapi.NoPeers
	}
	parents, err := c.askBroker()
	if err != nil && c.ctx.Err() == nil {
		log.FromContext(c.ctx).Info("The controller named no peers", "error", err)
		c.setTransient(fmt.Errorf("%w: %w", ErrPeerLookup, err))
	}
	if len(parents) != 0 && len(parents) != pipeline.Stripes {
		c.setTransient(fmt.Errorf("%w: it is of another release than this agent", ErrPeerLookup))
	}
	if len(parents) != pipeline.Stripes || c.request.Want&brokerapi.NoPeers != 0 {
		c.exhausted = len(kept) == 0
		if c.exhausted {
			return
		}
		parents = slices.Repeat([]pipeline.Parent{{Peer: kept[0].Peer}}, pipeline.Stripes)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, parent := range parents {
		if c.stripes[i].link != nil {
			continue
		}
		at := slices.IndexFunc(kept, func(l *link) bool { return l.Peer == parent.Peer })
		if at < 0 {
			at, kept = len(kept), append(kept, c.dial(parent.Peer))
			go kept[at].monitor()
		}
		c.stripes[i] = stripe{link: kept[at], upstream: parent.Upstream}
	}
}

// dropLeft frees the stripes of the peers that were left, and returns the other links.
func (c *Client) dropLeft() (kept []*link) {
	waitedInVain := false
	for _, l := range c.links() {
		cause := context.Cause(l.ctx)
		if cause == nil {
			kept = append(kept, l)
			continue
		}
		log.FromContext(c.ctx).Info("Stopped downloading from peer", "node", l.Node, "cause", cause.Error())
		c.request.Avoid = append(c.request.Avoid, l.Node)
		waitedInVain = waitedInVain || slices.Contains([]error{errSilent, errStuck, errFailed}, cause)
		// errUnsigned may pass too: the controller may record the peer's manifest in a moment.
		if !slices.Contains([]error{errGone, errFailed, errDamaged}, cause) {
			c.setTransient(fault.New(fault.Internal, "node %s may hold it, but was of no use: %w", l.Node, cause))
		}
		c.mu.Lock()
		for i := range c.stripes {
			if c.stripes[i].link == l {
				c.stripes[i] = stripe{}
			}
		}
		c.mu.Unlock()
	}
	if c.served.Swap(false) {
		c.failedChoices = 0
	}
	if waitedInVain {
		c.failedChoices++
	}
	return kept
}

func (c *Client) askBroker() ([]pipeline.Parent, error) {
	// Three tries reach the other replica when one has lost power.
	const tries, pause, lagPatience = 3, 100 * time.Millisecond, 20 * time.Second
	for failures, start := 0, time.Now(); ; {
		assignment, err := c.node.broker.Peers(c.ctx, c.request)
		if err == nil {
			err = c.accept(assignment)
		}
		switch {
		case err == nil:
			return assignment.Parents, nil
		case fault.ReasonOf(err) == brokerapi.Pending && time.Since(start) < lagPatience:
		case fault.Is(err, fault.Transient) && failures < tries-1 && clock.Sleep(c.ctx, pause) == nil:
			failures++
		default:
			return nil, err
		}
	}
}

func (c *Client) accept(assignment brokerapi.Peers) error {
	if err := c.node.setIdentity(assignment.Identity); err != nil {
		return err
	}
	c.request.Ticket = assignment.Ticket
	if c.Offer != nil {
		c.Offer.ticket.Store(assignment.Ticket)
		if assignment.Permit != nil {
			c.Offer.permit.Store(&assignment.Permit)
		}
	}
	if assignment.Away != "" {
		c.setTransient(fault.New(fault.Internal, "node %s may hold it, but its agent is not ready", assignment.Away))
	}
	// A node that is second only because it has left others is no standby, or all would go to a slow origin in turn.
	assignment.Standby = assignment.Standby && len(c.request.Avoid) == 0
	c.assignment.Store(&assignment)
	if assignment.Behind {
		return fault.New(brokerapi.Pending, "the controller's view of the cluster lags")
	}
	return nil
}
