// Package budget divides what a node may spend on downloads among those that are running.
package budget

import "sync"

// Budget is shared by all of a node's downloads, whatever their fetch policy.
type Budget struct {
	// Connections counts requests to origins. Each has a buffer of 256 KiB.
	Connections *Pool
	// ReadAhead counts the on-demand pages that are in memory before a reader has asked for them.
	ReadAhead *Pool
}

// New returns a node's budget. One user alone gets three quarters of a pool.
func New() *Budget { return &Budget{Connections: NewPool(256), ReadAhead: NewPool(80)} }

// shareOfFree is how many times the free part of a pool one user may hold.
const shareOfFree = 3

// Pool is a number of units. No user can take them all, so a stalled source does not stop the others.
type Pool struct {
	mu   sync.Mutex
	free int
	held map[any]int
}

// NewPool returns a pool of that many units.
func NewPool(units int) *Pool { return &Pool{free: units, held: map[any]int{}} }

// TryTake reports whether the user got the units. A user who holds none always does, so that everyone makes progress.
func (p *Pool) TryTake(user any, units int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if held := p.held[user]; held > 0 && held+units > shareOfFree*(p.free-units) {
		return false
	}
	p.held[user] += units
	p.free -= units
	return true
}

// Release gives back units that the user took.
func (p *Pool) Release(user any, units int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free += units
	p.held[user] -= units
	if p.held[user] == 0 {
		delete(p.held, user)
	}
}
