package web

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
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
	// reading counts the open responses of the pinned version.
	reading int
	// replicated is set once the pinned version has come after another.
	replicated atomic.Bool
}

// errOtherReplica makes the caller wait, and use fewer connections: in the end only one.
var errOtherReplica = fault.New(fault.SourceUnavailable,
	"new requests reach a server that has another version than the pinned one: if the bytes are the same, set the item's sha256")

// hit notes a response of the pinned version, and returns the body to use.
func (s *search) hit(body io.ReadCloser) io.ReadCloser {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.others) > 0 {
		s.replicated.Store(true)
	}
	s.misses, s.others = 0, nil
	s.reading++
	return &notifyingBody{ReadCloser: body, closed: sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.misses = 0
		s.reading--
	})}
}

// miss notes a response of another version. It returns nil to ask again, and changed once the pinned one must be gone.
func (s *search) miss(other validators, changed error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.others == nil {
		s.others = map[validators]bool{}
	}
	if len(s.others) < maxTries {
		s.others[other] = true
	}
	s.misses++
	switch {
	case s.reading > 0 && s.misses >= triesPerVersion:
		// A balancer may be avoiding the pinned replica just because we keep it busy.
		return errOtherReplica
	case s.misses >= maxTries, !s.replicated.Load() && s.misses >= triesPerVersion*len(s.others):
		return changed
	}
	return nil
}

type notifyingBody struct {
	io.ReadCloser
	closed func()
}

func (b *notifyingBody) Close() error {
	defer b.closed()
	return b.ReadCloser.Close()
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
