package hdfs

import (
	"context"
	"slices"
	"sync"
)

// maxSessions bounds one source's connections to NameNodes. It leaves room to ask the largest
// name service's members all at once.
const maxSessions = 16

// pool keeps idle sessions for reuse, and limits how many are in use. A session makes one call at a time.
type pool struct {
	slots chan struct{}

	mu     sync.Mutex
	idle   []*session
	closed bool
}

func newPool() *pool { return &pool{slots: make(chan struct{}, maxSessions)} }

// acquire waits for a slot, and returns an idle session to nameNode if there is one. The caller must call release.
func (p *pool) acquire(ctx context.Context, nameNode string) (*session, error) {
	select {
	case p.slots <- struct{}{}:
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

// release frees a slot, and keeps s for later unless it is nil.
func (p *pool) release(s *session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case s != nil && p.closed:
		s.close()
	case s != nil:
		p.idle = append(p.idle, s)
	}
	<-p.slots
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
