package peer

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
	"github.com/jobcache/jobcache/internal/peercert"
)

// A connection carries one entry to one node. These bound the uploads, and their buffers to 64 MiB.
const (
	maxBorrowers        = 128
	maxBorrowersOfEntry = 12
	maxRequests         = 64
	buffersOfBorrower   = 4
)

// borrower is one connection.
type borrower struct {
	// key is set once it is admitted. It and closed belong to Node.mu.
	key    content.Key
	closed bool
	// turns is a semaphore for buffers. Each connection has its own, so one that does not read holds up only itself.
	turns chan struct{}
	// lastWait is when it was last sent a frameWait, in Unix nanoseconds.
	lastWait atomic.Int64
}

type borrowerKey struct{}

// Serve lends entries until ctx ends.
func (n *Node) Serve(ctx context.Context, listener net.Listener) error {
	var borrowers sync.Map
	calls := http.NewServeMux()
	for path, call := range map[string]func(*loan) (ending, error){
		pathPiece: (*loan).piece, pathHas: (*loan).has, pathSummary: (*loan).summary, pathListing: (*loan).listing,
	} {
		calls.HandleFunc("GET "+path, func(w http.ResponseWriter, request *http.Request) { n.lend(w, request, call) })
	}
	server := &http.Server{
		Handler: calls, Protocols: onlyHTTP2(), TLSConfig: &tls.Config{GetConfigForClient: n.serverTLS},
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 10 * time.Second, MaxHeaderBytes: 16 << 10,
		// Pings free the place of a node that has lost power.
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 2 * maxRequests, SendPingTimeout: 5 * time.Second, PingTimeout: 10 * time.Second},
		// Anything may knock at the port, and must not fill the log.
		ErrorLog: slog.NewLogLogger(logr.ToSlogHandler(log.FromContext(ctx)), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			b := &borrower{turns: make(chan struct{}, buffersOfBorrower)}
			borrowers.Store(conn, b)
			return context.WithValue(ctx, borrowerKey{}, b)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state != http.StateClosed {
				return
			}
			if b, ok := borrowers.LoadAndDelete(conn); ok {
				n.dismiss(b.(*borrower))
			}
		},
	}
	ctx, stop := context.WithCancel(ctx)
	var chores sync.WaitGroup
	defer chores.Wait()
	defer stop()
	chores.Go(func() { n.keepIdentity(ctx) })
	chores.Go(func() {
		for download.Sleep(ctx, offerLinger/3) == nil {
			n.mu.Lock()
			n.trimOffersLocked()
			n.mu.Unlock()
		}
		_ = server.Close() // Its borrowers turn to other nodes.
	})
	if err := server.ServeTLS(listener, "", ""); ctx.Err() == nil {
		return err
	}
	return nil
}

func onlyHTTP2() *http.Protocols {
	var protocols http.Protocols
	protocols.SetHTTP2(true)
	return &protocols
}

func (n *Node) lend(w http.ResponseWriter, request *http.Request, call func(*loan) (ending, error)) {
	grant, err := peercert.GrantOf(request.TLS.PeerCertificates[0])
	if err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
		return
	}
	b := request.Context().Value(borrowerKey{}).(*borrower)
	if !n.admit(b, grant.Key) {
		http.Error(w, "this node has all the uploads that it takes", http.StatusTooManyRequests)
		return
	}
	w.Header()["Content-Type"], w.Header()["Date"] = nil, nil
	l := &loan{node: n, offer: n.use(grant.Key), borrower: b, grant: grant, ctx: request.Context(), query: request.URL.Query(), w: w}
	if l.offer != nil {
		defer l.offer.release()
	}
	l.run(call)
}

func (n *Node) admit(b *borrower, key content.Key) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if b.key == "" && !b.closed && n.allBorrowers < maxBorrowers && n.borrowers[key] < maxBorrowersOfEntry {
		b.key = key
		n.borrowers[key]++
		n.allBorrowers++
	}
	return b.key != ""
}

func (n *Node) dismiss(b *borrower) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if b.closed = true; b.key == "" {
		return
	}
	n.allBorrowers--
	if n.borrowers[b.key]--; n.borrowers[b.key] == 0 {
		delete(n.borrowers, b.key)
	}
}
