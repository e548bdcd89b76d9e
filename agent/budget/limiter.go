package budget

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	tick = 50 * time.Millisecond
	// A measurement is short until the first trials are over, so that a download soon has its full speed.
	firstMeasurement, laterMeasurement = 3 * tick, 10 * tick
	// maxLatency keeps a server that prepares a file for minutes from making measurements as long.
	maxLatency = 2 * time.Second
	// ResponseWorth is how many bytes a response counts for on top of its own, since small files cost time too.
	ResponseWorth = 64 << 10
)

// Limiter admits one download's requests in order. It admits more at once while that brings more bytes a second,
// and fewer when it does not. It is safe for concurrent use.
type Limiter struct {
	share    *Share
	received atomic.Int64
	// local counts the requests that are busy on this node, and not waiting for their server.
	local       atomic.Int64
	start, most int

	mu      sync.Mutex
	tuner   tuner
	ceiling int
	// latency is a moving average of the time until a response begins.
	latency time.Duration
	ticking bool
	// settled is set once the first trials are over.
	settled bool
	current measurement
}

// measurement is of the bytes a second that one limit brings.
type measurement struct {
	// waited is the time for new connections to bring their first bytes. The measurement then begins.
	waited time.Duration
	began  time.Time
	// before is what had been received by then.
	before int64
	// ticks counts those since then. open and local add up the requests that were so at each.
	ticks, open, local int
}

// NewLimiter returns a Limiter that begins with start connections, and does not narrow below least.
func (b *Budget) NewLimiter(user *User, start, least int) *Limiter {
	// A larger node runs more downloads, so one of them gets a smaller part. That also spares the server.
	most := min(b.Connections.Most(), 128+64*b.Scale)
	l := &Limiter{
		share: b.Connections.Share(user), start: start, most: most, ceiling: most,
		tuner: tuner{least: least, most: most, limit: start, kept: start},
	}
	l.share.SetLimit(start)
	return l
}

// Acquire waits for a connection, as Share.Take does. If it returns nil, the caller must call Release.
func (l *Limiter) Acquire(ctx context.Context, urgent func() bool) error {
	if err := l.share.Take(ctx, urgent); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.ticking {
		l.ticking = true
		time.AfterFunc(tick, l.measure)
	}
	return nil
}

// Release ends a request.
func (l *Limiter) Release() { l.share.Release(1) }

// Responded notes that a response has begun, that long after its request.
func (l *Limiter) Responded(after time.Duration) {
	l.received.Add(ResponseWorth)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.latency == 0 {
		l.latency = min(after, maxLatency)
	}
	l.latency += (min(after, maxLatency) - l.latency) / 8
}

// Received notes bytes as they arrive.
func (l *Limiter) Received(bytes int) { l.received.Add(int64(bytes)) }

// Local runs a function in which a request is busy on this node, as when it waits for the disk.
func (l *Limiter) Local(work func() error) error {
	l.local.Add(1)
	defer l.local.Add(-1)
	return work()
}

// Latency returns how long a response has lately taken to begin.
func (l *Limiter) Latency() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.latency
}

// Open returns how many requests have a connection.
func (l *Limiter) Open() int { return l.share.Held() }

// Limit returns how many requests may have one.
func (l *Limiter) Limit() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return min(l.tuner.limit, l.ceiling)
}

// SetCeiling limits the connections to what the server accepts, however much more of them would bring.
func (l *Limiter) SetCeiling(connections int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ceiling = connections
	l.share.SetLimit(min(l.tuner.limit, l.ceiling))
}

// measure runs at each tick while any request is open.
func (l *Limiter) measure() {
	l.mu.Lock()
	defer l.mu.Unlock()
	open, limit := l.share.Held(), l.tuner.limit
	length := firstMeasurement
	if l.settled = l.settled || l.tuner.resting > 0; l.settled {
		length = laterMeasurement
	}
	m := &l.current
	m.waited, m.ticks, m.open, m.local = m.waited+tick, m.ticks+1, m.open+open, m.local+int(l.local.Load())
	switch received := l.received.Load(); {
	case open == 0 || open > limit || l.ceiling < limit: // The rate would not be that of this limit.
		*m = measurement{}
	case m.began.IsZero() && m.waited >= l.latency && open >= limit/2:
		*m = measurement{began: time.Now(), before: received}
	case !m.began.IsZero() && time.Since(m.began) >= max(length, 2*l.latency):
		if received > m.before && m.open >= m.ticks*limit/2 {
			// If the node is the limit, more connections would gain only what they take from its other downloads.
			if l.tuner.most = l.most; m.local > m.open/2 {
				l.tuner.most = l.start
			}
			l.tuner.observe(float64(received-m.before) / time.Since(m.began).Seconds())
		}
		*m = measurement{}
	}
	l.share.SetLimit(min(l.tuner.limit, l.ceiling))
	if l.ticking = open > 0; l.ticking {
		time.AfterFunc(tick, l.measure)
	}
}
