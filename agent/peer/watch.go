package peer

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/jobcache/jobcache/internal/download"
)

const (
	// The watch counts its own ticks, not the clock, so a pause of this process is not held against a peer.
	ticksPerBeat = 10
	// A peer is left after so many beats in which it was waited for and
	silentBeats  = 4  // sent nothing,
	slowBeats    = 4  // had the bytes and sent them slowly,
	laggingBeats = 6  // was slow to get bytes that its own peer has,
	stuckBeats   = 45 // or got nowhere, though by then it should have given the origin up.
	// stuckBeatsPerHop lets the node nearest to a stuck one move first.
	stuckBeatsPerHop = 5
	// crawlBeats is how long the standby bears a first node that is slow. Only trying the origin tells which of the two is to blame.
	crawlBeats = 20

	// Slow is less than slowRate bytes a second from all peers together, or less than a part of what an idle peer gave.
	slowRate  = 1 << 20
	slowParts = 8
)

var (
	errSilent  = errors.New("it does not answer")
	errSlow    = errors.New("it is slow")
	errLagging = errors.New("it is slow to get the bytes itself")
	errStuck   = errors.New("its own fetch does not advance")
	errCrawls  = errors.New("it is slow to get the bytes from the origin")
)

// record is what the watch has seen of a link.
type record struct {
	// These are the link's counters, as of the last tick or beat.
	heard, work, waits int64
	progress           uint64
	// awaitedTicks counts within this beat, and allAwaitedTicks since the start.
	awaitedTicks, allAwaitedTicks int64
	// These count how long each has been so without a break.
	silentTicks, slowBeats, starvedBeats, stuckBeats int
	// crawled is what the node has received in the last crawlBeats. It is a sum, as the bytes of a slow download come in bursts.
	crawlBeats int
	crawled    int64
}

// watch leaves the peers that hold the fetch up. One that waits for the origin says so, and is kept by all but the standby.
func (g *Group) watch() {
	ticker := time.NewTicker(g.node.Beat / ticksPerBeat)
	defer ticker.Stop()
	records, received := map[*link]*record{}, g.node.received.Load()
	for tick := 1; ; tick++ {
		select {
		case <-ticker.C:
		case <-g.ctx.Done():
			return
		}
		links := g.links()
		for _, l := range links {
			if records[l] == nil {
				records[l] = &record{}
			}
			records[l].tick(l)
		}
		if tick%ticksPerBeat != 0 {
			continue
		}
		before := received
		received = g.node.received.Load()
		crawling := !g.patient.Load() && float64(received-before) < slowRate*g.node.Beat.Seconds()
		var idlePace int64
		for _, l := range links {
			if r := records[l]; r.awaitedTicks <= 1 {
				idlePace = max(idlePace, l.work.Load()*ticksPerBeat/(r.allAwaitedTicks+1))
			}
		}
		for _, l := range links {
			g.judgeCrawl(l, records[l], received-before)
			g.judge(l, records[l], crawling, idlePace)
		}
	}
}

func (r *record) tick(l *link) {
	heard, awaited := l.heard.Load(), l.awaited.Load() > 0
	if awaited {
		r.awaitedTicks++
		r.allAwaitedTicks++
	}
	r.silentTicks, r.heard = streak(r.silentTicks, awaited && heard == r.heard), heard
	if r.silentTicks >= silentBeats*ticksPerBeat {
		l.leave(errSilent)
	}
}

// judgeCrawl has the standby leave a first node that advances, but slowly. One that has stalled is left to judge.
func (g *Group) judgeCrawl(l *link, r *record, received int64) {
	r.crawlBeats++
	r.crawled += received
	q := l.oldest()
	if q == nil || q.path != pathPiece || r.awaitedTicks <= ticksPerBeat/2 || float64(r.crawled) >= crawlBeats*slowRate*g.node.Beat.Seconds() {
		r.crawlBeats, r.crawled = 0, 0
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.told.Standby && !g.patient.Load() && r.crawlBeats >= crawlBeats && r.stuckBeats < crawlBeats/2 {
		l.leave(errCrawls)
	}
}

// judge ends a beat. idlePace is the most bytes a beat that a peer gave which now has nothing to do.
func (g *Group) judge(l *link, r *record, crawling bool, idlePace int64) {
	work, waits, progress := l.work.Load(), l.waits.Load(), l.progress.Load()
	awaited, starved := r.awaitedTicks == ticksPerBeat, waits != r.waits
	slow := awaited && (crawling || (work-r.work)*slowParts < idlePace)
	r.slowBeats = streak(r.slowBeats, slow && !starved)
	r.starvedBeats = streak(r.starvedBeats, slow)
	r.stuckBeats = streak(r.stuckBeats, awaited && work == r.work && progress == r.progress)
	r.work, r.waits, r.progress, r.awaitedTicks = work, waits, progress, 0

	g.mu.Lock()
	depth := g.told.Depth
	g.mu.Unlock()
	switch {
	case r.slowBeats >= slowBeats && r.silentTicks >= slowBeats*ticksPerBeat/2:
		l.leave(errSilent)
	case r.slowBeats >= slowBeats:
		l.leave(errSlow)
	case r.stuckBeats >= stuckBeats+stuckBeatsPerHop*depth:
		l.leave(errStuck)
	case r.starvedBeats >= laggingBeats:
		r.starvedBeats = 0
		go g.checkUpstream(l, max(int64(slowRate*g.node.Beat.Seconds()), idlePace/slowParts))
	}
}

func streak(length int, goesOn bool) int {
	if goesOn {
		return length + 1
	}
	return 0
}

// checkUpstream tells a peer that is itself the bottleneck from one that waits, as all do, for the origin.
// The upstream may have only just got the piece, so the peer has one more beat to end it, or to send pace bytes.
func (g *Group) checkUpstream(l *link, pace int64) {
	q := l.oldest()
	if q == nil || q.path != pathPiece {
		return
	}
	g.mu.Lock()
	upstream := g.stripes[q.stripe].upstream
	g.mu.Unlock()
	if upstream == nil {
		return
	}
	ctx, cancel := context.WithTimeout(l.ctx, silentBeats*g.node.Beat)
	defer cancel()
	probe := g.dial(*upstream)
	defer probe.leave(nil)
	err := probe.ask(ctx, &question{path: pathHas, query: q.query}, func(a *answer) error {
		_, err := io.Copy(io.Discard, a)
		return err
	})
	before := l.work.Load()
	if err == nil && download.Sleep(l.ctx, g.node.Beat) == nil && l.oldest() == q && l.work.Load()-before < pace {
		l.leave(errLagging)
	}
}
