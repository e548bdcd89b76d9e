package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// link is a fill's connections to one peer. When the client leaves the peer, ctx ends with the cause.
type link struct {
	pipeline.Peer
	client    *Client
	ctx       context.Context
	leave     context.CancelCauseFunc
	transport *http.Transport

	// waiting counts the requests that are waiting for the peer, and not for our disk.
	waiting  atomic.Int64
	received atomic.Int64
	// idleRate is the bytes a second that the peer gave, while it has nothing to do. It is 0 while it has.
	idleRate atomic.Int64

	mu sync.Mutex
	// open has the requests that are under way, oldest first.
	open []*request
}

// request names a piece or a meta file.
type request struct {
	path, name string
	index      int
}

// stripe returns which of the trees of peers the piece flows down. Every node computes the same.
func (r *request) stripe() int {
	return (int(crc32.ChecksumIEEE([]byte(r.name))>>8) + max(r.index, 0)) % pipeline.Stripes
}

func (c *Client) dial(peer pipeline.Peer) *link {
	l := &link{Peer: peer, client: c}
	l.ctx, l.leave = context.WithCancelCause(c.ctx)
	l.transport = c.node.transport(l.ctx, peer, func() []byte { return c.assignment.Load().ClientCert })
	return l
}

// transport returns one whose connections to a peer are closed when ctx ends.
func (n *Node) transport(ctx context.Context, peer pipeline.Peer, clientCert func() []byte) *http.Transport {
	return &http.Transport{
		DisableCompression: true, MaxResponseHeaderBytes: 16 << 10, MaxIdleConnsPerHost: n.budget.Connections.Most(),
		TLSClientConfig: &tls.Config{
			MinVersion: tls.VersionTLS13, NextProtos: []string{protocol},
			RootCAs: n.identity.Load().roots, ServerName: peercert.ServerName(peer.Node),
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
				return n.certificate(clientCert()), nil
			},
		},
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			conn, err := (&net.Dialer{}).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return &ownedConn{conn, context.AfterFunc(ctx, func() { _ = conn.Close() })}, nil
		},
	}
}

// ownedConn is closed with a context, which forgets it if it is closed earlier.
type ownedConn struct {
	net.Conn
	forget func() bool
}

func (c *ownedConn) Close() error {
	c.forget()
	return c.Conn.Close()
}

func (l *link) get(ctx context.Context, path string, r *request) (*http.Response, error) {
	query := url.Values{"name": {r.name}, "piece": {strconv.Itoa(r.index)}, "manifest": {l.client.ManifestDigest()}}
	if l.client.User.Background.Load() {
		query.Set(queryBackground, "")
	}
	if ctx.Value(urgentKey{}) != nil {
		query.Set(queryUrgent, "")
	}
	return get(ctx, l.transport, l.Peer, path, query)
}

func get(ctx context.Context, transport *http.Transport, peer pipeline.Peer, path string, query url.Values) (*http.Response, error) {
	target := &url.URL{Scheme: "https", Host: peer.Address, Path: path, RawQuery: query.Encode()}
	return transport.RoundTrip((&http.Request{Method: http.MethodGet, URL: target, Header: http.Header{}}).WithContext(ctx))
}

// localError is a failure on this node, for which no peer is to blame.
type localError struct{ error }

// do makes one request, has read take all of the body, and returns the trailer.
func (l *link) do(ctx context.Context, r *request, read func(io.Reader) error) (http.Header, error) {
	l.mu.Lock()
	l.open = append(l.open, r)
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.open = slices.DeleteFunc(l.open, func(other *request) bool { return other == r })
	}()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()

	l.client.Meter.Enter(stage.Peer)
	defer l.client.Meter.Leave(stage.Peer)
	began := time.Now()
	l.waiting.Add(1)
	response, err := l.get(ctx, r.path, r)
	l.waiting.Add(-1)
	if err != nil {
		return nil, err
	}
	l.client.limiter.Responded(time.Since(began))
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
	case http.StatusGone:
		return nil, errGone
	case http.StatusTooManyRequests:
		return nil, errBusy
	default:
		return nil, fmt.Errorf("%w: it answered %d", errProtocol, response.StatusCode)
	}
	body := &countedBody{link: l, body: response.Body}
	err = read(body)
	switch failure := response.Trailer.Get(trailerFailure); {
	case body.err != nil:
		return nil, body.err
	case failure == failureRetry:
		return nil, errRetry
	case failure != "":
		return nil, errFailed
	case err != nil && !errors.Is(err, errDamaged):
		return nil, localError{err}
	}
	l.count(budget.ResponseWorth)
	return response.Trailer, err
}

func (l *link) count(bytes int64) {
	l.received.Add(bytes)
	l.client.node.received.Add(bytes)
	l.client.progressed()
}

// oldest returns the request that has been open the longest, or nil.
func (l *link) oldest() *request {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) == 0 {
		return nil
	}
	return l.open[0]
}

// countedBody tells a link's monitor when the peer is waited for, and what it sends.
type countedBody struct {
	link *link
	body io.Reader
	// err is a failure of the connection.
	err error
}

func (b *countedBody) Read(p []byte) (int, error) {
	b.link.waiting.Add(1)
	defer b.link.waiting.Add(-1)
	n, err := b.body.Read(p)
	b.link.count(int64(n))
	b.link.client.limiter.Received(n)
	if !errors.Is(err, io.EOF) {
		b.err = err
	}
	return n, err
}
