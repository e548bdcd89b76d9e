package store

import (
	"maps"
	"time"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	firstBackOff, lastBackOff               = 2 * time.Second, 30 * time.Second
	firstContentBackOff, lastContentBackOff = 15 * time.Second, 10 * time.Minute
	// failureLinger is how long a failure shows after the last hold has gone, so that it gets reported.
	failureLinger = time.Minute
	// everyone is the scope of a failure that any tenant would meet.
	everyone = ""
	// demandMemory is how long the size of an unfinished entry is remembered.
	demandMemory = time.Hour
)

// failures is what has gone wrong with an entry.
type failures struct {
	// shown is the error in the entry's Snapshot. Once the entry is unused, it shows until shownUntil at the latest.
	shown      error
	shownUntil time.Time
	// byScope has the last failure of each hold.scope, because one tenant's wrong Secret must not stop another.
	byScope map[string]failure
	demand  demand
}

// failure is the error of a fill. Holds in its scope get it again, with no new fill, until retryAt.
type failure struct {
	err     error
	backOff time.Duration
	retryAt time.Time
}

// demand is what a fill that ran out of room has found out, so that the next is not started only to fail.
type demand struct {
	size     room.Space
	fullDisk *disk
	forgetAt time.Time
}

// failLocked records a failure, and doubles the back-off of its scope.
func (e *entry) failLocked(scope string, err error) {
	backOff, longest := firstBackOff, lastBackOff
	if fault.Is(err, fault.BadContent) {
		scope, backOff, longest = everyone, firstContentBackOff, lastContentBackOff
	}
	backOff = min(max(backOff, 2*e.byScope[scope].backOff), longest)
	now, wait := e.store.config.now(), max(backOff, min(fault.RetryAfterOf(err), lastContentBackOff))
	if e.byScope == nil {
		e.byScope = map[string]failure{}
	}
	e.byScope[scope] = failure{err: err, backOff: backOff, retryAt: now.Add(wait)}
	e.shown, e.shownUntil = err, now.Add(failureLinger)
	e.changedLocked()
}

// showLossLocked keeps a held entry in the snapshots, as Failed, until it is fetched again.
func (e *entry) showLossLocked(cause error) {
	if len(e.holds) > 0 && !e.visible() {
		e.shown = cause
		e.changedLocked()
	}
}

// lastFailures returns those that apply to a scope: its own, and everyone's. One that never happened has no err.
func (f *failures) lastFailures(scope string) (own, shared failure) {
	return f.byScope[scope], f.byScope[everyone]
}

// recentFailure returns the failure whose back-off still applies to a scope, or nil.
func (f *failures) recentFailure(scope string, now time.Time) error {
	own, shared := f.lastFailures(scope)
	for _, last := range []failure{own, shared} {
		if now.Before(last.retryAt) {
			return last.err
		}
	}
	return nil
}

// expireFailuresLocked forgets what has had its time. A back-off does so if nobody retries for longer than any lasts.
func (e *entry) expireFailuresLocked(now time.Time) {
	if e.shown == nil && len(e.byScope) == 0 && e.demand.fullDisk == nil {
		return
	}
	maps.DeleteFunc(e.byScope, func(_ string, last failure) bool { return now.Sub(last.retryAt) > lastContentBackOff })
	if now.After(e.demand.forgetAt) {
		e.demand = demand{}
		e.rechargeLocked()
	}
	if len(e.holds) == 0 && e.shown != nil && !now.Before(e.shownUntil) {
		e.shown = nil
		e.changedLocked()
	}
	e.forgetIfEmptyLocked()
}
