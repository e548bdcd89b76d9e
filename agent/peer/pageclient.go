package peer

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
)

const (
	// Of the nodes that read an entry, askedPeers are asked for a page. They are the same for regionPages in a row.
	askedPeers, regionPages = 4, 64
	// askWait is how long a read waits for their answers. A peer that is later is not asked again until it has answered.
	askWait = 100 * time.Millisecond
	// pageWait is how long a peer may take to send a page, which it may still be getting itself.
	pageWait = 5 * time.Second
	// peersMaxAge is how long the controller's list is used. A peer that has failed is left alone for as long.
	peersMaxAge = time.Minute
)

// PageClient gets an on-demand entry's pages from the other nodes that read it. It is safe for concurrent use.
type PageClient struct {
	node *Node
	key  content.Key
	ctx  context.Context
	// claims returns those of the pods that have the entry.
	claims   func() []brokerapi.Claim
	received func(bytes int64)
	// joined closes once the controller has been asked, or askWait has passed. outdated asks it again.
	joined, outdated chan struct{}
	certificate      atomic.Pointer[[]byte]

	mu      sync.Mutex
	peers   []*pagePeer
	fetched time.Time
	// callers has the ticket of each node that has asked this one for pages.
	callers map[string]uint64
}

type pagePeer struct {
	pipeline.Peer
	transport *http.Transport
	// late counts its requests that have been open for longer than askWait.
	late     atomic.Int32
	failedAt atomic.Pointer[time.Time]
}

// NewPageClient tells the controller that this node reads an entry. The client works until ctx ends.
func (n *Node) NewPageClient(
	ctx context.Context, key content.Key, claims func() []brokerapi.Claim, received func(bytes int64),
) *PageClient {
	c := &PageClient{
		node: n, key: key, ctx: ctx, claims: claims, received: received,
		joined: make(chan struct{}), outdated: make(chan struct{}, 1), callers: map[string]uint64{},
	}
	n.pageClients.Store(c, key)
	joined := sync.OnceFunc(func() { close(c.joined) })
	time.AfterFunc(askWait, joined)
	go func() {
		defer n.pageClients.Delete(c)
		for ticket := uint64(0); ; {
			ticket = c.refresh(ticket)
			joined()
			select {
			case <-c.outdated:
			case <-ctx.Done():
				return
			}
		}
	}()
	return c
}

// refresh asks the controller for the other nodes. ticket is 0 until this node has joined them.
func (c *PageClient) refresh(ticket uint64) uint64 {
	request := brokerapi.PeersRequest{IdentityRequest: c.node.identityRequest(), Want: brokerapi.Pages, Ticket: ticket}
	c.mu.Lock()
	c.fetched = time.Now()
	for _, theirs := range c.callers {
		if ticket != 0 { // The controller's replica then waits until it knows of that node.
			request.Ticket = max(request.Ticket, theirs)
		}
	}
	c.mu.Unlock()
	for _, claim := range c.claims() {
		request.AccessRequest = brokerapi.AccessRequest{Claim: claim, Key: c.key, Reading: true}
		answer, err := c.node.broker.Peers(c.ctx, request)
		if brokerapi.Withdrawn(err) {
			continue
		}
		if err == nil {
			err = c.node.setIdentity(answer.Identity)
		}
		if err != nil {
			log.FromContext(c.ctx).V(1).Info("The controller named no peers for pages", "key", c.key, "error", err)
			break
		}
		c.certificate.Store(&answer.ClientCert)
		if !answer.Behind {
			c.setPeers(answer.Readers)
		}
		return answer.Ticket
	}
	return ticket
}

func (c *PageClient) setPeers(readers []pipeline.Peer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var peers []*pagePeer
	for _, reader := range readers {
		if at := slices.IndexFunc(c.peers, func(p *pagePeer) bool { return p.Peer == reader }); at >= 0 {
			peers = append(peers, c.peers[at])
			continue
		}
		transport := c.node.transport(c.ctx, reader, func() []byte { return *c.certificate.Load() })
		peers = append(peers, &pagePeer{Peer: reader, transport: transport})
	}
	c.peers = peers
}

func (c *PageClient) markOutdated() {
	select {
	case c.outdated <- struct{}{}:
	default:
	}
}

// heardFrom lets this node learn at once of one that began to read an entry after it.
func (n *Node) heardFrom(caller peercert.Client) {
	for value, key := range n.pageClients.Range {
		if key != caller.Key {
			continue
		}
		c := value.(*PageClient)
		c.mu.Lock()
		if _, known := c.callers[caller.Node]; !known && len(c.peers) < brokerapi.MaxReaders {
			c.callers[caller.Node] = caller.Ticket
			c.markOutdated()
		}
		c.mu.Unlock()
	}
}

// choose returns the peers to ask for a page. All nodes rank them alike, so they meet at the same ones.
func (c *PageClient) choose(number int64) []*pagePeer {
	<-c.joined
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.fetched) > peersMaxAge {
		c.markOutdated()
	}
	peers := slices.DeleteFunc(slices.Clone(c.peers), func(p *pagePeer) bool {
		failed := p.failedAt.Load()
		return p.late.Load() > 0 || failed != nil && time.Since(*failed) < peersMaxAge
	})
	rank := func(p *pagePeer) uint64 { return xxh3.HashStringSeed(p.Node, uint64(number/regionPages)) }
	slices.SortFunc(peers, func(a, b *pagePeer) int { return cmp.Compare(rank(a), rank(b)) })
	return peers[:min(len(peers), askedPeers)]
}

// Find returns, for each of count pages, a function that fills a buffer with it from a peer, or nil.
func (c *PageClient) Find(first int64, count int) []func(into []byte) error {
	type answer struct {
		from  *pagePeer
		pages string
	}
	getters, peers := make([]func([]byte) error, count), c.choose(first)
	answers := make(chan answer, len(peers))
	waiting, stop := context.WithCancel(c.ctx)
	defer stop()
	for _, p := range peers {
		go func() { answers <- answer{p, c.ask(p, first, count)} }()
	}
	go func() { _ = clock.Sleep(waiting, askWait); stop() }()
	for range peers {
		select {
		case got := <-answers:
			for i := range min(len(got.pages), count) {
				if got.pages[i] == '1' && getters[i] == nil {
					getters[i] = func(into []byte) error { return c.page(got.from, first+int64(i), into) }
				}
			}
		case <-waiting.Done():
			return getters
		}
		if !slices.ContainsFunc(getters, func(get func([]byte) error) bool { return get == nil }) {
			break
		}
	}
	return getters
}

func (c *PageClient) ask(p *pagePeer, first int64, count int) (pages string) {
	timer := time.AfterFunc(askWait, func() { p.late.Add(1) })
	_ = c.call(p, pathHasPages, first, strconv.Itoa(count), func(response *http.Response) error {
		pages = response.Header.Get(headerPages)
		return nil
	})
	if !timer.Stop() {
		p.late.Add(-1)
	}
	return pages
}

func (c *PageClient) page(p *pagePeer, number int64, into []byte) error {
	return c.call(p, pathPage, number, "", func(response *http.Response) error {
		n, err := io.ReadFull(response.Body, into)
		c.received(int64(n))
		if more, _ := io.CopyN(io.Discard, response.Body, 1); more > 0 {
			return errDamaged
		}
		return err
	})
}

// call makes one request. After any failure but a missing page, the peer is left alone for a while.
func (c *PageClient) call(p *pagePeer, path string, number int64, name string, read func(*http.Response) error) error {
	ctx, cancel := context.WithTimeout(c.ctx, pageWait)
	defer cancel()
	query := url.Values{"name": {name}, "piece": {strconv.FormatInt(number, 10)}}
	response, err := get(ctx, p.transport, p.Peer, path, query)
	if err == nil {
		defer response.Body.Close()
		defer io.CopyN(io.Discard, response.Body, 1) //nolint:errcheck // Only a body that was read to its end frees the connection.
		switch response.StatusCode {
		case http.StatusOK:
			err = read(response)
		case http.StatusGone:
			return errGone
		default:
			err = fmt.Errorf("%w: it answered %d", errProtocol, response.StatusCode)
		}
	}
	if err != nil && c.ctx.Err() == nil {
		log.FromContext(c.ctx).V(1).Info("Stopped asking a peer for pages", "node", p.Node, "key", c.key, "error", err)
		p.failedAt.Store(new(time.Now()))
	}
	return err
}
