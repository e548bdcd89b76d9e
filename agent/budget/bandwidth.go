package budget

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

// maxBurst is how much unused time may be made up for. Timers fire late, so with none the cap would not be reached.
const maxBurst = 50 * time.Millisecond

// Of each backgroundTurn blocks, one goes to work that no pod waits for, so that it never stops.
const backgroundTurn = 16

// Bandwidth caps the bytes a second of all its users together. Work that pods wait for goes first.
// Tenants get equal parts, and each tenant's users take turns. A nil Bandwidth is unlimited.
type Bandwidth struct {
	perSecond int64

	mu      sync.Mutex
	waiting []*turn
	// spentUntil is when the bytes that have been let through are paid for.
	spentUntil time.Time
	timer      *time.Timer
	// served counts each tenant's bytes. A tenant that was idle starts at level, so it cannot save up.
	served map[string]int64
	level  int64
	turns  int64
}

type turn struct {
	user  *User
	bytes int64
	done  chan struct{}
}

// NewBandwidth returns nil if perSecond is 0.
func NewBandwidth(perSecond int64) *Bandwidth {
	if perSecond == 0 {
		return nil
	}
	return &Bandwidth{perSecond: perSecond, served: map[string]int64{}}
}

// Wait blocks until the user may have that many bytes.
func (b *Bandwidth) Wait(ctx context.Context, user *User, bytes int64) error {
	if b == nil {
		return nil
	}
	own := &turn{user: user, bytes: bytes, done: make(chan struct{})}
	b.serve(func() { b.waiting = append(b.waiting, own) })
	select {
	case <-own.done:
		return nil
	case <-ctx.Done():
		b.serve(func() { b.remove(own) })
		return context.Cause(ctx)
	}
}

func (b *Bandwidth) remove(t *turn) {
	b.waiting = slices.DeleteFunc(b.waiting, func(other *turn) bool { return other == t })
}

// serve changes the queue, and then lets through what is due.
func (b *Bandwidth) serve(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
	now := time.Now()
	if earliest := now.Add(-maxBurst); b.spentUntil.Before(earliest) {
		b.spentUntil = earliest
	}
	for len(b.waiting) > 0 && !b.spentUntil.After(now) {
		next := slices.MinFunc(b.waiting, b.compare)
		b.remove(next)
		b.turns++
		next.user.lastTurn = b.turns
		b.level = max(b.level, b.served[next.user.Tenant])
		maps.DeleteFunc(b.served, func(_ string, bytes int64) bool { return bytes <= b.level })
		b.served[next.user.Tenant] = b.level + next.bytes
		b.spentUntil = b.spentUntil.Add(time.Duration(next.bytes * int64(time.Second) / b.perSecond))
		close(next.done)
	}
	if len(b.waiting) > 0 && b.timer == nil {
		b.timer = time.AfterFunc(b.spentUntil.Sub(now), func() { b.serve(func() { b.timer = nil }) })
	}
}

// compare puts the turn that is due first.
func (b *Bandwidth) compare(x, y *turn) int {
	if background := x.user.Background.Load(); background != y.user.Background.Load() {
		if background == (b.turns%backgroundTurn != 0) {
			return 1
		}
		return -1
	}
	return cmp.Or(
		cmp.Compare(b.served[x.user.Tenant], b.served[y.user.Tenant]),
		cmp.Compare(x.user.lastTurn, y.user.lastTurn),
	)
}
