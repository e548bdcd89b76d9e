package store

import (
	"errors"
	"time"

	"github.com/jobcache/jobcache/internal/fault"
)

const (
	firstBackOff, lastBackOff               = 2 * time.Second, 30 * time.Second
	firstContentBackOff, lastContentBackOff = 15 * time.Second, 10 * time.Minute
	// failureLinger is how long a failure shows after its last holder went, so that it gets reported.
	failureLinger = time.Minute
	// everyone is the scope of a failure that any tenant would meet.
	everyone = ""
)

// failure is a fill's error, which repeats get back until its time has passed.
type failure struct {
	err     error
	backOff time.Duration
	until   time.Time
}

// scope is who shares this hold's credentials, and so its failures.
func (h *hold) scope() string {
	if h.prefetch {
		return "prefetch for " + h.prefetchedFor
	}
	return "namespace " + h.Job.Namespace
}

func (s *Store) rememberLocked(sl *slot, scope string, err error) {
	reason := fault.ReasonOf(err)
	backOff, last := firstBackOff, lastBackOff
	if reason.Is(fault.BadContent) { // any other failure may come of one tenant's Secret
		scope, backOff, last = everyone, firstContentBackOff, lastContentBackOff
	}
	if before := sl.failures[scope]; before != nil {
		backOff = min(max(backOff, 2*before.backOff), last)
	}
	wait := backOff
	if known, ok := errors.AsType[*fault.Error](err); ok {
		wait = max(wait, min(known.RetryAfter, lastContentBackOff))
	}
	if sl.failures == nil {
		sl.failures = map[string]*failure{}
	}
	sl.failures[scope] = &failure{err: err, backOff: backOff, until: s.config.Now().Add(wait)}
	sl.err, sl.errExpiry = err, s.config.Now().Add(failureLinger)
	s.announceLocked(sl)
}

// failureLocked returns why a hold may not fill a missing entry now, if anything stands in the way.
func (s *Store) failureLocked(h *hold, w *want) error {
	sl := w.slot
	if h.prefetch && sl.fill != nil {
		return nil
	}
	for _, scope := range []string{h.scope(), everyone} {
		if f := sl.failures[scope]; f != nil && s.config.Now().Before(f.until) {
			if sl.err == nil && sl.fill == nil {
				sl.err = f.err
				s.reportLocked(sl)
			}
			return f.err
		}
	}
	if sl.fill != nil {
		return nil
	}
	err := s.tooLargeLocked(s.leastLocked(w.item.Entry).bytes)
	if err != nil {
		s.rememberLocked(sl, everyone, err)
	}
	return err
}

// forgetFailuresLocked drops what no retry has asked about for longer than any back-off.
func (s *Store) forgetFailuresLocked(sl *slot, now time.Time) {
	for scope, f := range sl.failures {
		if now.Sub(f.until) > lastContentBackOff {
			delete(sl.failures, scope)
			s.reportLocked(sl)
		}
	}
}
