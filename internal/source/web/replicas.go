package web

import (
	"context"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
)

// Servers behind one address may each give the same bytes their own ETag and Last-Modified. Nothing tells that from
// a change, so only responses with the pinned validators are used, and after any other we ask again.

const (
	// triesPerVersion, for each other version that is seen, makes it very unlikely that the pinned one is overlooked.
	triesPerVersion = 16
	maxTries        = 256
	// maxProbes bounds what a check spends on looking for the previous version.
	maxProbes = 64
)

// search counts the responses of other versions since the last of the pinned one. All ranges of a download share it,
// so that a real change costs few requests.
type search struct {
	mu     sync.Mutex
	misses int
	others map[validators]bool
	// replicated is set once the pinned version has come after another.
	replicated bool
}

func (s *search) hit() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replicated = s.replicated || s.misses > 0
	s.misses, s.others = 0, nil
}

// miss reports whether to ask again, and whether the address is known to have replicas that differ.
func (s *search) miss(other validators) (again, replicated bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.misses++; s.misses >= maxTries {
		return false, s.replicated
	}
	if s.others == nil {
		s.others = map[validators]bool{}
	}
	s.others[other] = true
	return s.replicated || s.misses < triesPerVersion*len(s.others), s.replicated
}

// connection notes where the last response of a request's redirects came from.
type connection struct{ conn net.Conn }

func (c *connection) watch(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { c.conn = got.Conn }})
}

// drop keeps later requests off the connection, as many balancers choose a replica once for each.
func (c *connection) drop() {
	if c.conn != nil {
		_ = c.conn.Close()
	}
}

// nextTarget is where to ask for another replica. The redirect may be what chooses one. But if each try took the same
// number of requests, a round-robin balancer could give it the same replica every time.
func (f *file) nextTarget(last target) target {
	if rand.N(2) == 0 {
		return last
	}
	return f.origin
}

func targetOf(resp *http.Response) target {
	return target{url: resp.Request.URL, authorization: resp.Request.Header.Get("Authorization")}
}

// preferPrevious returns the version of the last check if a replica still serves it, and else found. Otherwise each
// check would pin whichever replica answered, and nodes would download the same bytes again.
// If no two responses have the same validators, they are no version at all.
func (f *file) preferPrevious(ctx context.Context, found probe, previous content.Blob) probe {
	isPrevious := func(p probe) bool { return previous.Version != "" && p.size == previous.Size && p.match(previous) }
	if found.size != previous.Size || found.version(found.size) == "" || isPrevious(found) {
		return found
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	seen := map[validators]bool{found.validators: true}
	for probes, last := 1, found; probes < min(triesPerVersion*len(seen), maxProbes); probes++ {
		f.client.CloseIdleConnections()
		var err error
		if last, err = f.probe(ctx, f.nextTarget(last.reached)); err != nil {
			return found
		}
		if isPrevious(last) {
			return last
		}
		if previous.Version == "" && seen[last.validators] {
			return found
		}
		seen[last.validators] = true
	}
	if len(seen) == maxProbes {
		found.validators = validators{}
	}
	return found
}
