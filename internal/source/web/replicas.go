package web

import (
	"context"
	"io"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// Servers behind one address may each give the same bytes their own ETag and Last-Modified. That looks just like a
// changed file. So only responses with the pinned validators are used, and after any other the request is repeated.

const (
	// triesPerVersion, for each other version that is seen, makes it very unlikely that the pinned one is overlooked.
	triesPerVersion = 16
	maxTries        = 256
	// maxProbes and searchTimeout bound what a check spends on looking for the previous version.
	maxProbes     = 64
	searchTimeout = 12 * time.Second
	// maxRepeatProbes replaces maxProbes once a server is known to label each response anew. Every check pays it.
	maxRepeatProbes = 4
)

// replicaSearch counts the responses of other versions since the last of the pinned one.
// All ranges of a download share it,
// so that a real change costs few requests.
type replicaSearch struct {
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
	"new requests reach a server that has another version than the pinned one: "+
		"if the bytes are the same, set the item's sha256")

// hit notes a response of the pinned version, and returns the body to use.
func (s *replicaSearch) hit(body io.ReadCloser) io.ReadCloser {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.others) > 0 {
		s.replicated.Store(true)
	}
	s.misses, s.others = 0, nil
	s.reading++
	return &notifyingBody{ReadCloser: body, closed: func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.misses = 0
		s.reading--
	}}
}

// miss notes a response of another version. It returns nil if the caller should ask again, and the error changed
// once so many have missed that the pinned version must be gone.
func (s *replicaSearch) miss(other validators, changed error) error {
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
	once   sync.Once
}

func (b *notifyingBody) Close() error {
	defer b.once.Do(b.closed)
	return b.ReadCloser.Close()
}

// nextReplica is where to ask for another replica. The redirect may be what chooses one. But if each try took the same
// number of requests, a round-robin balancer could give it the same replica every time.
func (f *httpSource) nextReplica(last target) target {
	if rand.N(2) == 0 && f.links.mayReuse(last) {
		return last
	}
	return f.origin
}

// preferPrevious returns the version of the last check if a replica still serves it, and else found. Otherwise each
// check would pin whichever replica answered, and nodes would download the same bytes again.
// If no two responses have the same validators, the file is treated as having no version.
func (f *httpSource) preferPrevious(ctx context.Context, found probe, previous content.Blob) probe {
	isPrevious := func(p probe) bool {
		return p.page == nil && previous.Version != "" && p.size == previous.Size && p.match(previous)
	}
	if found.size != previous.Size || found.version(found.size) == "" || isPrevious(found) {
		return found
	}
	if found.slow {
		again, err := f.probe(ctx, f.origin)
		if err == nil && isPrevious(again) {
			return again
		}
		if err == nil && again.tag != found.tag {
			found.validators = validators{}
		}
		return found
	}
	ctx, cancel := context.WithTimeout(ctx, searchTimeout)
	defer cancel()
	limit := maxProbes
	if previous.Version == "" {
		limit = maxRepeatProbes
	}
	seen := map[validators]bool{found.validators: true}
	for probes, last := 1, found; probes < min(triesPerVersion*len(seen), limit); probes++ {
		f.transport.CloseIdleConnections()
		var err error
		if last, err = f.probe(ctx, f.nextReplica(last.reached)); err != nil {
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
	if len(seen) == limit {
		found.validators = validators{}
	}
	return found
}
