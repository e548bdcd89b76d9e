package peer

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// These bound the nodes that download from this one. maxReceivers and maxConnections grow with the node's budget.
const (
	maxReceiversOfEntry = 2*pipeline.Stripes + 4
	maxReceivers        = 128
	// Past maxConnections, only a node that has fewer than minConnections gets another.
	maxConnections, minConnections = 1024, 4
)

// receiver is another node that downloads one entry from this one.
type receiver struct {
	peercert.Client
	connections int
	// buffers keeps a node that does not read from holding up the others.
	buffers *budget.Share
}

// connection is one of a receiver's.
type connection struct {
	*batchingConn
	// receiver is set once the connection is admitted. Node.mu guards it.
	receiver *receiver
}

type connectionKey struct{}

// Serve answers other nodes until ctx ends.
func (n *Node) Serve(ctx context.Context, listener net.Listener) error {
	calls := http.NewServeMux()
	calls.Handle("GET "+pathPiece, n.handler((*upload).piece))
	calls.Handle("GET "+pathStatus, n.handler((*upload).status))
	calls.Handle("GET "+pathMeta, n.handler((*upload).metaFile))
	calls.Handle("GET "+pathHasPages, n.handler((*upload).hasPages))
	calls.Handle("GET "+pathPage, n.handler((*upload).page))
	var connections sync.Map
	server := &http.Server{
		Handler: calls, Protocols: new(http.Protocols), TLSConfig: &tls.Config{GetConfigForClient: n.serverTLS},
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 10 * time.Second, MaxHeaderBytes: 16 << 10,
		// Anything may connect to the port, and must not fill the log.
		ErrorLog: slog.NewLogLogger(logr.ToSlogHandler(log.FromContext(ctx)), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			c := &connection{batchingConn: conn.(*tls.Conn).NetConn().(*batchingConn)}
			connections.Store(conn, c)
			return context.WithValue(ctx, connectionKey{}, c)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				c, _ := connections.LoadAndDelete(conn)
				n.dismiss(c.(*connection))
			}
		},
	}
	server.Protocols.SetHTTP1(true)
	ctx, stop := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	background.Go(func() {
		n.keepIdentityFresh(ctx)
		// TLS would wait behind a stalled write to say goodbye. The nodes that were downloading turn to others.
		for _, c := range connections.Range {
			_ = c.(*connection).Close()
		}
		_ = server.Close()
	})
	if err := server.ServeTLS(batchingListener{listener}, "", ""); ctx.Err() == nil {
		return err
	}
	return nil
}

func (n *Node) handler(call func(*upload) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		client, err := peercert.ClientOf(request.TLS.PeerCertificates[0])
		if err != nil {
			http.Error(w, err.Error(), http.StatusForbidden)
			return
		}
		u := &upload{node: n, client: client, callerKey: request.TLS.PeerCertificates[0].PublicKey, ctx: request.Context(), w: w}
		u.connection = u.ctx.Value(connectionKey{}).(*connection)
		if !n.admit(u) {
			http.Error(w, errBusy.Error(), http.StatusTooManyRequests)
			return
		}
		w.Header()["Content-Type"], w.Header()["Date"] = nil, nil
		w.Header()["Trailer"] = []string{trailerPiece, trailerFailure}
		u.run(request.URL.Query(), call)
	})
}

// admit counts a new connection against the limits, and finds the entry's offer if it has one.
func (n *Node) admit(u *upload) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	u.offer = n.offers[u.client.Key]
	if u.connection.receiver != nil {
		return true
	}
	ofEntry := n.receivers[u.client.Key]
	r := ofEntry[u.client.Node]
	switch {
	case r == nil && (n.allReceivers >= maxReceivers*n.budget.Scale || len(ofEntry) >= maxReceiversOfEntry):
		return false
	case r == nil:
		r = &receiver{Client: u.client, buffers: n.budget.Uploads.Share(&budget.User{Tenant: u.client.Node})}
		if ofEntry == nil {
			ofEntry = map[string]*receiver{}
		}
		ofEntry[r.Node], n.receivers[r.Key] = r, ofEntry
		n.allReceivers++
	case n.allConnections >= maxConnections*n.budget.Scale && r.connections >= minConnections:
		return false
	}
	u.connection.receiver = r
	r.connections++
	n.allConnections++
	return true
}

func (n *Node) dismiss(c *connection) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := c.receiver
	if r == nil {
		return
	}
	n.allConnections--
	if r.connections--; r.connections > 0 {
		return
	}
	n.allReceivers--
	if delete(n.receivers[r.Key], r.Node); len(n.receivers[r.Key]) == 0 {
		delete(n.receivers, r.Key)
	}
}
