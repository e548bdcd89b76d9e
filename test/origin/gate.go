package origin

import (
	"context"
	"fmt"
	"net/http"
	"sync"
)

// Gate stalls the responses for a path, so that a test can act in the middle of a download.
type Gate struct {
	mu        sync.Mutex
	allowance int64
	// from is the offset before which a range may begin and pass.
	from int64

	reached, released chan struct{}
	reach, release    func()
}

// Hold lets a path's responses send this many more bytes between them, then stalls them until Release.
// A response of one byte, such as a probe for the size, always passes. An earlier gate on the path is released.
func (s *Server) Hold(name string, afterBytes int64) *Gate {
	return s.hold(name, &Gate{allowance: afterBytes})
}

// HoldFrom is Hold for only the ranges that begin at an offset or later, of which it lets no byte pass.
func (s *Server) HoldFrom(name string, offset int64) *Gate { return s.hold(name, &Gate{from: offset}) }

func (s *Server) hold(name string, g *Gate) *Gate {
	g.reached, g.released = make(chan struct{}), make(chan struct{})
	g.reach = sync.OnceFunc(func() { close(g.reached) })
	g.release = sync.OnceFunc(func() { close(g.released) })
	s.locked(func() {
		if earlier := s.gates[clean(name)]; earlier != nil {
			earlier.Release()
		}
		s.gates[clean(name)] = g
	})
	return g
}

// Reached is closed once a response has stalled.
func (g *Gate) Reached() <-chan struct{} { return g.reached }

// Release lets the stalled responses, and all later ones, go on.
func (g *Gate) Release() { g.release() }

// stalls reports whether the gate applies to a response.
func (g *Gate) stalls(response http.Header) bool {
	var first int64
	_, _ = fmt.Sscanf(response.Get("Content-Range"), "bytes %d-", &first) // A whole file begins at 0.
	return response.Get("Content-Length") != "1" && first >= g.from
}

// admit returns how many of the wanted bytes may be sent now, and waits while that is none.
func (g *Gate) admit(ctx context.Context, want int64, flush func()) (int64, error) {
	select {
	case <-g.released:
		return want, nil
	default:
	}
	g.mu.Lock()
	allowed := min(want, g.allowance)
	g.allowance -= allowed
	g.mu.Unlock()
	if allowed > 0 {
		return allowed, nil
	}
	flush()
	g.reach()
	select {
	case <-g.released:
		return want, nil
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}
