//go:build bench

package bench

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"
)

// relay stands before a server, and makes it a scale model of a fast one: each connection is slow, and only many
// fill the link.
type relay struct {
	server string
	// perConnection returns the bytes a second of a new connection, given its number and the address that it came to.
	perConnection func(number int64, address string) float64
	// link, if set, is the bytes a second of all connections together.
	link float64
	// latency is added to each request.
	latency time.Duration

	connections atomic.Int64
}

const relayStep = 64 << 10

// listen serves on all of the sandbox's addresses until the benchmark ends, and returns the port.
func (r *relay) listen(b *testing.B) int {
	listener, err := net.Listen("tcp4", ":0")
	require.NoError(b, err)
	link := rate.NewLimiter(rate.Inf, 0)
	if r.link > 0 {
		link = rate.NewLimiter(rate.Limit(r.link), int(r.link/20))
	}
	var running sync.WaitGroup
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { r.serve(b.Context(), client, link) })
		}
	})
	b.Cleanup(func() { _ = listener.Close(); running.Wait() })
	return listener.Addr().(*net.TCPAddr).Port
}

func (r *relay) serve(ctx context.Context, client net.Conn, link *rate.Limiter) {
	defer client.Close()
	server, err := net.Dial("tcp", r.server)
	if err != nil {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() {
		defer cancel()
		for request := make([]byte, 16<<10); ; {
			n, err := client.Read(request)
			time.Sleep(r.latency)
			if _, writeErr := server.Write(request[:n]); err != nil || writeErr != nil {
				return
			}
		}
	}()
	perSecond := r.perConnection(r.connections.Add(1), client.LocalAddr().(*net.TCPAddr).IP.String())
	response := make([]byte, min(relayStep, int(perSecond/20)))
	own := rate.NewLimiter(rate.Limit(perSecond), 2*len(response))
	for err == nil {
		var n int
		if n, err = server.Read(response); own.WaitN(ctx, n) != nil || link.WaitN(ctx, n) != nil {
			err = io.ErrClosedPipe
		} else if _, writeErr := client.Write(response[:n]); writeErr != nil {
			err = writeErr
		}
	}
}
