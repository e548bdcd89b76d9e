package peer_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/swarm"
)

const crawls = "the peer is slow to get the bytes from the origin"

// steadyButNeverSilent keeps a peer that a loaded machine makes late with its status.
func steadyButNeverSilent() *peer.Timeouts {
	timeouts := *steady
	timeouts.Silent = calm.Silent
	return &timeouts
}

// badLink is a controller that sends its node to the origin by a slow way.
type badLink struct{ swarm.Controller }

func (b badLink) Access(ctx context.Context, request brokerapi.AccessRequest) (brokerapi.Access, error) {
	access, err := b.Controller.Access(ctx, request)
	access.URI += "?slowly"
	return access, err
}

func withBadLink(o *swarm.Options) { o.Controller = badLink{o.Controller} }

// trickled returns an entry of which a node with a bad link gets 64 KiB an interval, until mended closes.
func (w *world) trickled(data []byte, mended <-chan struct{}) content.Entry {
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("ETag", `"one"`)
		out.Header().Set("Content-Length", fmt.Sprint(len(data)))
		for part := range slices.Chunk(data, 64<<10) {
			if _, err := out.Write(part); err != nil {
				return
			}
			if r.URL.Query().Has("slowly") {
				select {
				case <-mended:
				case <-time.After(w.timeouts.Interval):
				}
			}
		}
	}))
	w.Cleanup(server.Close)
	return w.pin(content.Entry{Kind: content.File}, server.URL+"/table", nil)
}

func TestFirstNodeWithABadLinkIsLeft(t *testing.T) {
	w := newWorld(t, steadyButNeverSilent())
	data := noise(16, 2*piece)
	entry := w.trickled(data, nil)
	w.node(withBadLink).join(entry)
	second, third := w.node(), w.node()
	for _, f := range []*fetching{second.join(entry), third.join(entry)} {
		w.requireFile(f.wait(), data)
	}
	assert.Contains(t, second.logged(), crawls)
	assert.Contains(t, third.logged(), `"node"="n1" "cause"="the peer is slow to get the bytes itself"`)
	assert.Zero(t, third.bytes("read_external origin"))
}

func TestSlowOriginIsTriedByOneMoreNodeOnly(t *testing.T) {
	w := newWorld(t, steadyButNeverSilent())
	data, mended := noise(17, 2*piece), make(chan struct{})
	entry := w.trickled(data, mended)
	first, second, third := w.node(withBadLink), w.node(withBadLink), w.node(withBadLink)
	// This one leaves a node that lacks the entry, and is then told that it is second.
	fourth := w.node(withBadLink, at(w.node()), told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		answer.Standby = len(request.Avoid) > 0
		return nil
	}))
	fetches := []*fetching{first.join(entry), second.join(entry), third.join(entry), fourth.join(entry)}
	w.until("the second node to get bytes from the origin", func() bool { return second.bytes("read_external origin") > 0 })
	close(mended)
	for _, f := range fetches {
		w.requireFile(f.wait(), data)
	}
	assert.NotContains(t, third.logged()+fourth.logged(), crawls)
	assert.Zero(t, third.bytes("read_external origin")+fourth.bytes("read_external origin"))
}
