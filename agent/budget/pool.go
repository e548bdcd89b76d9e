package budget

import (
	"context"
	"slices"
	"sync"
)

// shareOfFree is how many times the free part of a pool one tenant may hold.
// A tenant that is alone gets three quarters of the pool, and busy tenants end up with equal parts.
const shareOfFree = 3

// backgroundUnits is what all work in the background may hold together while there is work that a pod waits for.
const backgroundUnits = 4

// Pool is a number of units. No user can take them all, so a stalled source does not stop the others.
type Pool struct {
	size int

	mu   sync.Mutex
	free int
	// holders have at least one unit, and blocked are those of them that wait for more.
	holders, blocked map[*Share]bool
}

// NewPool returns a pool of that many units.
func NewPool(units int) *Pool {
	return &Pool{size: units, free: units, holders: map[*Share]bool{}, blocked: map[*Share]bool{}}
}

// Most returns how many units a user gets who is alone.
func (p *Pool) Most() int { return p.size * shareOfFree / (shareOfFree + 1) }

// Share is the units of a pool that one user holds. It is safe for concurrent use.
type Share struct {
	pool *Pool
	user *User

	// The pool's mutex guards these.
	held, limit int
	waiting     []*waiter
	admissions  int
}

// waiter is a call of Take.
type waiter struct {
	admitted chan struct{}
	urgent   func() bool
}

// One in inOrderTurn units goes to the oldest waiter even if others are urgent, so that none waits for ever.
const inOrderTurn = 8

// Share returns an empty share. It needs no closing.
func (p *Pool) Share(user *User) *Share { return &Share{pool: p, user: user, limit: p.Most()} }

// TryTake reports whether the user got the units.
func (s *Share) TryTake(units int) bool {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	return s.take(units)
}

func (s *Share) take(units int) bool {
	// A user who holds nothing always gets the units, so that everyone makes progress.
	if s.held > 0 && (s.held+units > s.limit || !s.isFair(units)) {
		return false
	}
	s.held += units
	s.pool.free -= units
	s.pool.holders[s] = true
	return true
}

func (s *Share) isFair(units int) bool {
	tenantHolds, tenantUsers, inBackground, podsWait := units, 0, units, false
	for other := range s.pool.holders {
		if other.user.Background.Load() {
			inBackground += other.held
		} else {
			podsWait = true
		}
		if other.user.Tenant == s.user.Tenant {
			tenantHolds += other.held
			tenantUsers++
		}
	}
	if podsWait && s.user.Background.Load() && inBackground > backgroundUnits {
		return false
	}
	// The second case lets a tenant's new download grow at the cost of its older ones.
	allowed := shareOfFree * (s.pool.free - units)
	return tenantHolds <= allowed || (s.held+units)*tenantUsers <= allowed
}

// Take waits for one unit. Callers get theirs in order, but first those for whom urgent is true. It may be nil.
func (s *Share) Take(ctx context.Context, urgent func() bool) error {
	own := &waiter{make(chan struct{}), urgent}
	s.change(func() { s.waiting = append(s.waiting, own) })
	select {
	case <-own.admitted:
	case <-ctx.Done():
	}
	if ctx.Err() == nil {
		return nil
	}
	s.change(func() {
		if at := slices.Index(s.waiting, own); at >= 0 {
			s.waiting = slices.Delete(s.waiting, at, at+1)
		} else {
			s.giveBack(1)
		}
	})
	return context.Cause(ctx)
}

// Release gives back units that the user took.
func (s *Share) Release(units int) { s.change(func() { s.giveBack(units) }) }

func (s *Share) giveBack(units int) {
	s.held -= units
	s.pool.free += units
	if s.held == 0 {
		delete(s.pool.holders, s)
	}
	for other := range s.pool.blocked {
		other.admit()
	}
}

// SetLimit keeps the user from taking more than that many units. Those that it holds stay.
func (s *Share) SetLimit(units int) { s.change(func() { s.limit = units }) }

// Held returns how many units the user has.
func (s *Share) Held() int {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	return s.held
}

// change runs a function under the pool's mutex, and then admits the callers that it has made room for.
func (s *Share) change(do func()) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	do()
	s.admit()
}

func (s *Share) admit() {
	for len(s.waiting) > 0 && s.take(1) {
		at := 0
		if s.admissions++; s.admissions%inOrderTurn != 0 {
			at = max(slices.IndexFunc(s.waiting, func(w *waiter) bool { return w.urgent != nil && w.urgent() }), 0)
		}
		close(s.waiting[at].admitted)
		s.waiting = slices.Delete(s.waiting, at, at+1)
	}
	if len(s.waiting) > 0 {
		s.pool.blocked[s] = true
	} else {
		delete(s.pool.blocked, s)
	}
}
