package hdfs

import (
	"context"
	"slices"
	"sync"
)

// maxSessions bounds one source's connections to NameNodes. It leaves room to ask the largest
// name service's members all at once.
const maxSessions = 16

// pool lends sessions, since each makes one call at a time.
type pool struct {
	places chan struct{}

	mu     sync.Mutex
	idle   []*session
	closed bool
}

func newPool() *pool { return &pool{places: make(chan struct{}, maxSessions)} }

// take waits for a place, and returns an idle session to nameNode if there is one. give must follow.
func (p *pool) take(ctx context.Context, nameNode string) (*session, error) {
	select {
	case p.places <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, s := range slices.Backward(p.idle) {
		if s.nameNode == nameNode {
			p.idle = slices.Delete(p.idle, i, i+1)
			return s, nil
		}
	}
	return nil, nil
}

// give frees a place, and keeps s for later unless it is nil.
func (p *pool) give(s *session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case s != nil && p.closed:
		s.close()
	case s != nil:
		p.idle = append(p.idle, s)
	}
	<-p.places
}

func (p *pool) dropIdle(nameNode string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = slices.DeleteFunc(p.idle, func(s *session) bool {
		if s.nameNode == nameNode {
			s.close()
		}
		return s.nameNode == nameNode
	})
}

func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.idle {
		s.close()
	}
	p.idle, p.closed = nil, true
}
