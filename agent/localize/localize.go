// Package localize takes a pod's volume from kubelet's request to a mount, and back.
package localize

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"sync"
	"time"

	"github.com/jobcache/jobcache/agent/metrics"
	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/agent/ondemand"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

// ErrBusy is the answer to a call for a volume that another call is still working on.
var ErrBusy = errors.New("another call for this volume is under way")

const (
	// longestRest is a little more than kubelet rests between two calls for a volume that it still wants.
	longestRest = 150 * time.Second
	forgetAfter = 4 * longestRest
)

// Broker is the controller.
type Broker interface {
	Wanted(context.Context, brokerapi.Claim) error
	Assign(context.Context, brokerapi.AssignmentRequest) (brokerapi.Assignment, error)
	CommitPin(context.Context, brokerapi.CommitPinRequest) error
}

// Volume is one pod's use of one JobCache.
type Volume struct {
	ID string
	// Target is where kubelet wants it mounted.
	Target string
	Claim  brokerapi.Claim
}

// Localizer publishes volumes. The order is hold, view, mount, and the reverse to unpublish.
type Localizer struct {
	Store    *store.Store
	Broker   Broker
	Fill     func(brokerapi.Claim) store.FillFunc
	OnDemand *ondemand.Service
	Metrics  *metrics.Metrics
	// IDMappableFUSE says that pods with a user namespace can have FUSE mounts.
	IDMappableFUSE bool

	mu sync.Mutex
	// waits has the volumes that a call is working on, and those whose last publish failed.
	waits map[string]*wait
}

// Publish mounts a volume once each of its items is whole or can be read as it comes.
// A failure that kubelet has not heard of yet
// is returned at once, to become an event. After that Publish keeps trying until ctx ends,
// because kubelet doubles its pause after each error, and the pod should start as soon as it can.
func (l *Localizer) Publish(ctx context.Context, volume Volume) (err error) {
	w, err := l.begin(volume.ID)
	if err != nil {
		return err
	}
	defer func() { l.end(volume.ID, err == nil) }()
	if attached, err := mount.Attached(volume.Target); attached || err != nil {
		return err
	}
	w.Localizer, w.Volume = l, volume
	return w.run(ctx)
}

// Unpublish undoes as much of Publish as was done. It needs no network.
func (l *Localizer) Unpublish(id, target string) error {
	if _, err := l.begin(id); err != nil {
		return err
	}
	defer l.end(id, true)
	if err := mount.Detach(target); err != nil {
		return err
	}
	defer l.OnDemand.Prune()
	return l.Store.Release(id)
}

// Waiting is a volume that is not mounted yet.
type Waiting struct {
	Namespace string
	// Reason is why its last try did not mount it.
	Reason fault.Reason
	Since  time.Time
}

// Waiting returns the volumes that kubelet still asks for.
func (l *Localizer) Waiting() (all []Waiting) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, w := range l.waits {
		if reason := w.shown.Reason; reason != "" && reason != brokerapi.ClaimEnded && (w.busy || time.Since(w.lastCall) < longestRest) {
			all = append(all, w.shown)
		}
	}
	return all
}

// LongestWait returns how many seconds the volume that has waited longest has done so.
func (l *Localizer) LongestWait() (seconds float64) {
	for _, waiting := range l.Waiting() {
		seconds = max(seconds, time.Since(waiting.Since).Seconds())
	}
	return seconds
}

func (l *Localizer) begin(id string) (*wait, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waits == nil {
		l.waits = map[string]*wait{}
	}
	maps.DeleteFunc(l.waits, func(_ string, w *wait) bool { return !w.busy && time.Since(w.lastCall) > forgetAfter })
	w := l.waits[id]
	if w == nil {
		w = &wait{began: time.Now(), failingSince: map[fault.Reason]time.Time{}}
		l.waits[id] = w
	}
	if w.busy {
		return nil, ErrBusy
	}
	w.busy = true
	return w, nil
}

func (l *Localizer) end(id string, done bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if done {
		delete(l.waits, id)
		return
	}
	l.waits[id].busy, l.waits[id].lastCall = false, time.Now()
}

// anchor is kubelet's directory for the volume, which goes with the pod even if no unpublish ever comes.
func (v Volume) anchor() string { return filepath.Dir(v.Target) }
