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
	"golang.org/x/sync/semaphore"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/peercert"
)

// A connection carries one entry to one node. These bound the uploads, and their buffers to 64 MiB.
const (
	maxUploads        = 128
	maxUploadsOfEntry = 12
	maxRequests       = 64
	buffersOfUpload   = 4
)

// connection is one node's connection to this one.
type connection struct {
	// key is set once the connection is admitted. Node.mu guards it, and closed.
	key    content.Key
	closed bool
	// buffers is the connection's own, so a node that does not read holds up only itself.
	buffers *semaphore.Weighted
}

type connectionKey struct{}

// Serve answers other nodes until ctx ends.
func (n *Node) Serve(ctx context.Context, listener net.Listener) error {
	calls := http.NewServeMux()
	calls.Handle("GET "+pathPiece, n.handler((*upload).piece))
	calls.Handle("GET "+pathStatus, n.handler((*upload).status))
	calls.Handle("GET "+pathMeta, n.handler((*upload).metaFile))
	var connections sync.Map
	server := &http.Server{
		Handler: calls, Protocols: onlyHTTP2(), TLSConfig: &tls.Config{GetConfigForClient: n.serverTLS},
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 10 * time.Second, MaxHeaderBytes: 16 << 10,
		// Pings free the place of a node that has lost power.
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 2 * maxRequests, SendPingTimeout: 5 * time.Second, PingTimeout: 10 * time.Second,
		},
		// Anything may connect to the port, and must not fill the log.
		ErrorLog: slog.NewLogLogger(logr.ToSlogHandler(log.FromContext(ctx)), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			c := &connection{buffers: semaphore.NewWeighted(buffersOfUpload)}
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
	ctx, stop := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	background.Go(func() {
		n.keepIdentityFresh(ctx)
		_ = server.Close() // The nodes that were downloading turn to others.
	})
	if err := server.ServeTLS(listener, "", ""); ctx.Err() == nil {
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
		u := &upload{node: n, client: client, ctx: request.Context(), w: w}
		u.connection = u.ctx.Value(connectionKey{}).(*connection)
		if !n.admit(u) {
			http.Error(w, errBusy.Error(), http.StatusTooManyRequests)
			return
		}
		w.Header()["Content-Type"], w.Header()["Date"] = nil, nil
		u.run(request.URL.Query(), call)
	})
}

// admit counts a new connection against the limits, and finds the entry's offer if it has one.
func (n *Node) admit(u *upload) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	c, key := u.connection, u.client.Key
	if c.key == "" && !c.closed && n.allUploads < maxUploads && n.uploads[key] < maxUploadsOfEntry {
		c.key = key
		n.uploads[key]++
		n.allUploads++
	}
	u.offer = n.offers[key]
	return c.key != ""
}

func (n *Node) dismiss(c *connection) {
	n.mu.Lock()
	defer n.mu.Unlock()
	c.closed = true
	if c.key == "" {
		return
	}
	n.allUploads--
	n.uploads[c.key]--
	if n.uploads[c.key] == 0 {
		delete(n.uploads, c.key)
	}
}
