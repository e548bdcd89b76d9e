package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// requestWorth is the bytes that an answer counts for on top of its own, so that a peer is not slow for sending small files.
const requestWorth = 64 << 10

var errBusy = errors.New("it has all the uploads that it takes")

// link is a fetch's connection to one peer. Its context ends, with the cause, when the peer is left.
type link struct {
	pipeline.Peer
	group     *Group
	ctx       context.Context
	leave     context.CancelCauseFunc
	transport *http.Transport

	// awaited counts the requests that are waiting for the peer, and not for our disk.
	awaited atomic.Int64
	// These only grow: reads that brought anything, bytes of work, and frameWaits. progress is what the last of those held.
	heard, work, waits atomic.Int64
	progress           atomic.Uint64

	mu sync.Mutex
	// open has the requests under way, oldest first.
	open []*question
}

// question is one request.
type question struct {
	path   string
	query  url.Values
	stripe int
	// limit is the most data that the answer may hold.
	limit int64
}

func (g *Group) dial(peer pipeline.Peer) *link {
	l := &link{Peer: peer, group: g}
	l.ctx, l.leave = context.WithCancelCause(g.ctx)
	l.transport = &http.Transport{
		Protocols: onlyHTTP2(), MaxConnsPerHost: 1, DisableCompression: true, MaxResponseHeaderBytes: 16 << 10,
		HTTP2: &http.HTTP2Config{MaxReadFrameSize: 2 * maxData, MaxReceiveBufferPerStream: 1 << 20, MaxReceiveBufferPerConnection: 3 << 20},
		TLSClientConfig: &tls.Config{
			MinVersion: tls.VersionTLS13, RootCAs: g.node.identity.Load().authority, ServerName: peercert.ServerName(peer.Node),
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return g.grant.Load(), nil },
		},
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			conn, err := (&net.Dialer{}).DialContext(l.ctx, network, address)
			if err == nil {
				context.AfterFunc(l.ctx, func() { _ = conn.Close() })
			}
			return conn, err
		},
	}
	return l
}

// ownError is a failure on this node, for which no peer is to blame.
type ownError struct{ error }

// ask makes one request, and has consume read the answer.
func (l *link) ask(ctx context.Context, q *question, consume func(*answer) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	l.mu.Lock()
	l.open = append(l.open, q)
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.open = slices.DeleteFunc(l.open, func(other *question) bool { return other == q })
	}()

	request := &http.Request{Method: http.MethodGet, URL: &url.URL{Scheme: "https", Host: l.Address, Path: q.path, RawQuery: q.query.Encode()}, Header: http.Header{}}
	l.awaited.Add(1)
	response, err := l.transport.RoundTrip(request.WithContext(ctx))
	l.awaited.Add(-1)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch l.heard.Add(1); response.StatusCode {
	case http.StatusOK:
	case http.StatusTooManyRequests:
		return errBusy
	default:
		return fmt.Errorf("%w: its status is %d", errMalformed, response.StatusCode)
	}
	if err := consume(&answer{frames: watchedBody{l, response.Body}, room: q.limit, waited: l.waited}); err != nil {
		return err
	}
	l.worked(requestWorth)
	return nil
}

func (l *link) waited(progress uint64) {
	l.waits.Add(1)
	if l.progress.Swap(progress) != progress {
		l.group.offer.Progressed()
	}
}

func (l *link) worked(bytes int64) {
	l.work.Add(bytes)
	l.group.node.received.Add(bytes)
	l.group.offer.Progressed()
}

// oldest returns the request that has been open the longest, or nil.
func (l *link) oldest() *question {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) == 0 {
		return nil
	}
	return l.open[0]
}

// watchedBody tells a link's watch when the peer is waited for, and when it is heard.
type watchedBody struct {
	link *link
	body io.Reader
}

func (b watchedBody) Read(p []byte) (int, error) {
	b.link.awaited.Add(1)
	defer b.link.awaited.Add(-1)
	n, err := b.body.Read(p)
	if n > 0 {
		b.link.heard.Add(1)
	}
	return n, err
}
