package origin

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jobcache/jobcache/agent/blob"
)

const (
	checkInterval = 100 * time.Millisecond
	// minWatch is how long a response is watched before it is judged. It outlasts the retransmission of a lost packet.
	minWatch = 4 * checkInterval
	// minUnanswered is how long a request may go unanswered. It outlasts the retransmission of a lost SYN.
	minUnanswered = 1500 * time.Millisecond
	// A response is slow if a new connection would bring its remaining bytes in under one slowFactor of the time.
	slowFactor = 3
	// maxReplacements is how often one range moves to a new connection. After that, it is the range that is slow.
	maxReplacements = 3
	// The typical rate is the median of the open responses and of the last maxFinished, if those are at least minRates.
	minRates, maxFinished = 4, 32
)

// These end a request that is repeated at once, on another connection.
var (
	errSlow       = errors.New("the connection is far slower than the others")
	errUnanswered = errors.New("the request is unanswered, though later ones are answered")
)

// flow is one open request.
type flow struct {
	began time.Time
	// replace ends the request. It is nil if that must not be done.
	replace context.CancelCauseFunc
	// length is what the response will bring.
	length    int64
	address   atomic.Pointer[netip.Addr]
	responded atomic.Bool
	received  atomic.Int64
	// reading is set while the source is waited for, and not the disk or the node's bandwidth.
	reading atomic.Bool

	// unanswered is how long the response has taken to begin. watched is how long each check has found it reading.
	// They add up intervals and read no clock, so that a pause of this process is not held against a connection.
	unanswered, watched time.Duration
	// before is what had been received when watched began.
	before int64
}

// rate returns the bytes a second since the request, unless there are too few to tell.
func (f *flow) rate() (rate float64, known bool) {
	const minBytes = 4 << 10
	age, received := time.Since(f.began), f.received.Load()
	return float64(received) / age.Seconds(), age > 0 && received >= minBytes
}

// flows compares a source's open requests with each other, and replaces those on a slow connection.
type flows struct {
	limiter *limiter
	// pieceRate is the bytes a second of the last response that brought a piece or more.
	pieceRate atomic.Int64

	mu       sync.Mutex
	open     map[*flow]bool
	finished []float64
	// answered counts the finished requests that had a response, and slowestAnswer is the longest that one has taken.
	answered      int
	slowestAnswer time.Duration
	// latestAnswered is when the newest request that has had a response was made.
	latestAnswered time.Time
	checking       bool
}

func (s *flows) add(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[f] = true
	if !s.checking {
		s.checking = true
		time.AfterFunc(checkInterval, s.check)
	}
}

func (s *flows) remove(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, f)
	if f.responded.Load() {
		s.answered++
		s.noteAnswer(f)
	}
	if rate, known := f.rate(); known {
		s.finished = append(s.finished[max(len(s.finished)-maxFinished+1, 0):], rate)
		if f.received.Load() >= blob.PieceSize {
			s.pieceRate.Store(int64(rate))
		}
	}
}

func (s *flows) noteAnswer(f *flow) {
	s.slowestAnswer = max(s.slowestAnswer, f.unanswered)
	if f.began.After(s.latestAnswered) {
		s.latestAnswered = f.began
	}
}

// typicalRate returns the bytes a second of one connection, or 0 if too few are known. The caller holds s.mu.
func (s *flows) typicalRate() float64 {
	rates := slices.Clone(s.finished)
	for f := range s.open {
		// A response's first bytes may come in a burst.
		if rate, known := f.rate(); known && time.Since(f.began) >= checkInterval {
			rates = append(rates, rate)
		}
	}
	if len(rates) < minRates {
		return 0
	}
	slices.Sort(rates)
	return rates[len(rates)/2]
}

// check runs at each checkInterval while any request is open.
func (s *flows) check() {
	s.mu.Lock()
	defer s.mu.Unlock()
	typical, latency := s.typicalRate(), s.limiter.Latency()
	for f := range s.open {
		var verdict error
		if f.responded.Load() {
			s.noteAnswer(f)
			verdict = f.judge(typical, latency)
		} else if f.unanswered += checkInterval; s.answered >= minRates && f.unanswered > minUnanswered+2*s.slowestAnswer {
			// If no later request has been answered either, the server may be fetching these files itself.
			if verdict = errSlow; s.latestAnswered.After(f.began) {
				verdict = errUnanswered
			}
		}
		if verdict != nil && f.replace != nil {
			f.replace(verdict)
		}
	}
	if s.checking = len(s.open) > 0; s.checking {
		time.AfterFunc(checkInterval, s.check)
	}
}

// judge returns errSlow if the rest of the response would come much sooner on a new connection.
func (f *flow) judge(typical float64, latency time.Duration) (verdict error) {
	received := f.received.Load()
	if f.reading.Load() {
		if f.watched += checkInterval; f.watched <= minWatch+4*latency {
			return nil
		}
		left, rate := float64(f.length-received), float64(received-f.before)/f.watched.Seconds()
		if typical > 0 && left > rate*slowFactor*(left/typical+(2*latency+checkInterval).Seconds()) {
			verdict = errSlow
		}
	}
	f.watched, f.before = 0, received
	return verdict
}
