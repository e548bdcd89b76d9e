package peer

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/clock"
)

// Timeouts say how long a peer is waited for before it is left.
type Timeouts struct {
	// Interval is how often each peer is judged.
	Interval time.Duration
	// Busy is for a peer that is at its upload limit.
	Busy time.Duration
	// Silent is for one that does not answer a request for its status.
	Silent time.Duration
	// Slow is for one that has the bytes, and sends them slowly.
	Slow time.Duration
	// Lagging is for one that is slow to get bytes that its own peer has.
	Lagging time.Duration
	// Stuck is for one whose own download does not advance, though by then it should have given the origin up.
	// StuckPerHop is added for each node between, so that the node nearest to the stuck one moves first.
	Stuck, StuckPerHop time.Duration
	// SlowOrigin is how long the second in line waits for a first that is slow.
	// Only trying the origin shows whether that node or the origin is to blame.
	SlowOrigin time.Duration
}

// DefaultTimeouts are those in docs/peers.md.
func DefaultTimeouts() Timeouts {
	return Timeouts{
		Interval: time.Second, Busy: 3 * time.Second, Silent: 3 * time.Second, Slow: 4 * time.Second,
		Lagging: 6 * time.Second, Stuck: 45 * time.Second, StuckPerHop: 5 * time.Second, SlowOrigin: 20 * time.Second,
	}
}

// A peer is slow if all peers together send less than slowRate bytes a second,
// or if it sends less than one slowShare of what an idle peer gave.
const slowRate, slowShare = 1 << 20, 8

var (
	errSilent     = errors.New("the peer does not answer")
	errSlow       = errors.New("the peer is slow")
	errLagging    = errors.New("the peer is slow to get the bytes itself")
	errStuck      = errors.New("the peer's own download does not advance")
	errSlowOrigin = errors.New("the peer is slow to get the bytes from the origin")
)

// sample is what happened on a link in one interval in which a request waited for the peer.
type sample struct {
	// rate is the link's bytes a second, nodeRate that of all of the node's links, and idleRate the best idle link's.
	rate, nodeRate, idleRate int64
	// complete is whether the peer has the oldest piece that we wait for, and advanced whether its own download has.
	complete, advanced bool
	// upstreamHas is whether the node from which the peer takes that piece has it.
	upstreamHas bool
	// patient, standby and depth are the client's.
	patient, standby bool
	depth            int
}

func (s sample) slow() bool {
	return !s.patient && s.nodeRate < slowRate || s.rate*slowShare < s.idleRate
}

// history is how long each kind of trouble has lasted without a break.
// It adds up intervals and reads no clock, so that a pause of this process is not held against a peer.
type history struct {
	slow, lagging, stuck, slowOrigin time.Duration
	// sinceSlowOrigin is the bytes that came in that time. It is a sum, as those of a slow download come in bursts.
	sinceSlowOrigin float64
}

// judge returns why the peer is to be left, or nil. One that waits for the origin is kept by all but the standby.
func (h *history) judge(s sample, t Timeouts) error {
	extend := func(lasted *time.Duration, goesOn bool) {
		*lasted += t.Interval
		if !goesOn {
			*lasted = 0
		}
	}
	extend(&h.slow, s.slow() && s.complete)
	extend(&h.lagging, s.slow() && !s.complete && s.upstreamHas)
	extend(&h.stuck, s.rate == 0 && !s.advanced)
	h.sinceSlowOrigin += float64(s.nodeRate) * t.Interval.Seconds()
	extend(&h.slowOrigin, s.standby && !s.patient && h.sinceSlowOrigin < slowRate*t.SlowOrigin.Seconds())
	if h.slowOrigin == 0 {
		h.sinceSlowOrigin = 0
	}
	switch {
	case h.slow >= t.Slow:
		return errSlow
	case h.lagging >= t.Lagging:
		return errLagging
	case h.stuck >= t.Stuck+time.Duration(s.depth)*t.StuckPerHop:
		return errStuck
	case h.slowOrigin >= t.SlowOrigin && h.stuck < t.SlowOrigin/2:
		return errSlowOrigin
	}
	return nil
}

// monitor leaves the peer if it holds the fill up.
func (l *link) monitor() {
	c, timeouts := l.client, l.client.node.Timeouts
	perSecond := func(bytes int64, over time.Duration) int64 { return int64(float64(bytes) / over.Seconds()) }
	var past history
	var progress string
	for busy := time.Duration(0); ; {
		received, receivedByNode := l.received.Load(), c.node.received.Load()
		if clock.Sleep(l.ctx, timeouts.Interval) != nil {
			return
		}
		oldest := l.oldest()
		if oldest == nil || l.waiting.Load() == 0 {
			past = history{}
			l.idleRate.Store(perSecond(l.received.Load(), busy+timeouts.Interval))
			continue
		}
		busy += timeouts.Interval
		l.idleRate.Store(0)
		assignment := c.assignment.Load()
		s := sample{
			rate:     perSecond(l.received.Load()-received, timeouts.Interval),
			nodeRate: perSecond(c.node.received.Load()-receivedByNode, timeouts.Interval),
			patient:  c.patient.Load(), depth: assignment.Depth,
			standby: assignment.Standby && oldest.path == pathPiece && oldest.index != blob.Whole,
		}
		for _, other := range c.links() {
			s.idleRate = max(s.idleRate, other.idleRate.Load())
		}
		if s.slow() || s.rate == 0 {
			l.askStatus(oldest, &s, &progress)
		}
		if err := past.judge(s, timeouts); err != nil {
			l.leave(err)
		}
	}
}

// askStatus completes a sample with what the peer, and its own peer, say of a piece.
func (l *link) askStatus(r *request, s *sample, progress *string) {
	before := l.received.Load()
	status, err := l.status(r)
	if err != nil && l.received.Load() == before {
		l.leave(errSilent)
	}
	// A peer that sends other bytes, but no answer in time, has a slow link.
	s.complete = err != nil || status.Get(headerComplete) != ""
	s.advanced, *progress = status.Get(headerProgress) != *progress, status.Get(headerProgress)
	if s.advanced {
		l.client.progressed()
	}
	if upstream := l.client.stripe(r.stripe()).upstream; upstream != nil && !s.complete && r.path == pathPiece {
		other := l.client.dial(*upstream)
		defer other.leave(nil)
		status, _ := other.status(r)
		s.upstreamHas = status.Get(headerComplete) != "" && l.oldest() == r
	}
}

func (l *link) status(r *request) (http.Header, error) {
	ctx, cancel := context.WithTimeout(l.ctx, l.client.node.Timeouts.Silent)
	defer cancel()
	response, err := l.get(ctx, pathStatus, r)
	if err != nil {
		return nil, err
	}
	return response.Header, response.Body.Close()
}
