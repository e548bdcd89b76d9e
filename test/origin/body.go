package origin

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"time"
)

const (
	maxChunk = 1 << 20
	// maxCatchUp limits the burst that a rate-limited response sends after it has been delayed.
	maxCatchUp = 50 * time.Millisecond
)

// body counts the bytes of one response, limits their rate and applies a Gate. HTTP/1.1 sends one response at a time on
// a connection, so this limits the connection's rate too.
type body struct {
	http.ResponseWriter
	ctx    context.Context
	server *Server
	route  route
	rate   int64
	due    time.Time // when the rate limit allows the next bytes
	failed bool      // the status is an error, so the body is not a file
}

func (b *body) WriteHeader(status int) {
	b.failed = status >= http.StatusBadRequest
	b.ResponseWriter.WriteHeader(status)
}

func (b *body) Write(p []byte) (int, error) {
	if b.failed {
		return b.ResponseWriter.Write(p)
	}
	n, err := b.send(bytes.NewReader(p), int64(len(p)))
	return int(n), err
}

// ReadFrom keeps a file on disk going out by sendfile, so that the origin takes little CPU from a benchmark.
func (b *body) ReadFrom(r io.Reader) (int64, error) {
	if limited, ok := r.(*io.LimitedReader); ok {
		return b.send(limited.R, limited.N)
	}
	return io.Copy(struct{ io.Writer }{b}, r)
}

func (b *body) send(r io.Reader, size int64) (sent int64, err error) {
	for sent < size {
		chunk, err := b.await(min(size-sent, maxChunk))
		if err != nil {
			return sent, err
		}
		// Count before writing, so that the count already includes every byte that a client has read.
		b.server.count(b.route, Count{Bytes: chunk})
		n, err := io.CopyN(b.ResponseWriter, r, chunk)
		sent += n
		if err != nil {
			b.server.count(b.route, Count{Bytes: n - chunk})
			return sent, err
		}
		if b.rate > 0 {
			b.flush()
		}
	}
	return sent, nil
}

// await waits until up to want bytes may be sent, and says how many.
func (b *body) await(want int64) (int64, error) {
	if b.rate > 0 {
		want = min(want, max(b.rate/100, 1))
	}
	var gate *Gate
	b.server.locked(func() { gate = b.server.gates[b.route.path] })
	if gate != nil && gate.stalls(b.Header()) {
		var err error
		if want, err = gate.admit(b.ctx, want, b.flush); err != nil {
			return 0, err
		}
	}
	if b.rate <= 0 {
		return want, nil
	}
	if now := time.Now(); b.due.IsZero() {
		b.due = now
	} else if now.Sub(b.due) > maxCatchUp {
		b.due = now.Add(-maxCatchUp)
	}
	b.due = b.due.Add(time.Duration(want * int64(time.Second) / b.rate))
	select {
	case <-time.After(time.Until(b.due)):
		return want, nil
	case <-b.ctx.Done():
		return 0, b.ctx.Err()
	}
}

func (b *body) flush() { _ = http.NewResponseController(b.ResponseWriter).Flush() } // the next write reports a failure
