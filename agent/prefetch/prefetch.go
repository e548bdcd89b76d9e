// Package prefetch fills the entries that JobCaches ask this node to prefetch.
package prefetch

import (
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// slotsPerNamespace leaves most of the store's download slots to pods.
	// It also keeps one tenant's stalled source from delaying the prefetches of another.
	slotsPerNamespace      = 2
	minBackoff, maxBackoff = time.Second, time.Minute
)

// Broker describes the entry that a key stands for.
type Broker interface {
	Prefetch(context.Context, brokerapi.AccessRequest) (brokerapi.Prefetch, error)
}

// Prefetcher works on each requested entry until it is whole.
type Prefetcher struct {
	// Lifetime ends all work.
	Lifetime context.Context
	Store    *store.Store
	Broker   Broker
	Fill     func(brokerapi.Claim) store.FillFunc

	// tasks holds a *task for each requested key, and slots a channel for each namespace.
	tasks, slots sync.Map
}

type task struct {
	requesters []v1alpha1.JobCacheReference
	cancel     context.CancelFunc
	done       chan struct{}
}

// Request says who asks for an entry now, which may be nobody. It is called again whenever the
// entry changes in the store, and never twice at once for one key. It does not wait for a fill.
func (p *Prefetcher) Request(key content.Key, requesters []v1alpha1.JobCacheReference) {
	if value, known := p.tasks.Load(key); known {
		earlier := value.(*task)
		if slices.Equal(earlier.requesters, requesters) && (!earlier.ended() || p.whole(key)) {
			return
		}
		earlier.cancel()
		<-earlier.done
		p.tasks.Delete(key)
	}
	if len(requesters) == 0 {
		p.Store.CancelPrefetch(key)
		return
	}
	ctx, cancel := context.WithCancel(p.Lifetime)
	next := &task{requesters: requesters, cancel: cancel, done: make(chan struct{})}
	p.tasks.Store(key, next)
	go func() {
		defer close(next.done)
		p.retry(ctx, key, requesters)
	}()
}

func (t *task) ended() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func (p *Prefetcher) whole(key content.Key) bool {
	snapshot, cached := p.Store.Snapshot(key)
	return cached && snapshot.Prefetched && !snapshot.OverQuota && snapshot.State == store.Ready
}

// retry goes on until the entry is whole. It tries each requester's credentials, since some may have been revoked.
// Each try also gives the entry that requester's retention.
func (p *Prefetcher) retry(ctx context.Context, key content.Key, requesters []v1alpha1.JobCacheReference) {
	for pause := minBackoff; ; pause = min(2*pause, maxBackoff) {
		var namespaces []string
		answered := true
		for _, requester := range requesters {
			err := p.try(ctx, key, requester)
			if err != nil && ctx.Err() == nil {
				log.FromContext(ctx).V(2).Info("Prefetch failed",
					"namespace", requester.Namespace, "jobCache", requester.Name, "key", key, "error", err)
			}
			namespaces = append(namespaces, requester.Namespace)
			answered = answered && fault.ReasonOf(err) != fault.ControllerUnavailable
		}
		// After a restart the store may count the entry for the wrong namespace, which is better than for none.
		if answered && ctx.Err() == nil {
			p.Store.KeepPrefetchFor(key, namespaces)
		}
		if p.whole(key) || clock.Sleep(ctx, wait.Jitter(pause, 0.5)) != nil {
			return
		}
	}
}

func (p *Prefetcher) try(ctx context.Context, key content.Key, requester v1alpha1.JobCacheReference) error {
	value, _ := p.slots.LoadOrStore(requester.Namespace, make(chan struct{}, slotsPerNamespace))
	slots := value.(chan struct{})
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	claim := brokerapi.Claim{Namespace: requester.Namespace, JobCache: requester.Name}
	wanted, err := p.Broker.Prefetch(ctx, brokerapi.AccessRequest{Claim: claim, Key: key})
	if err != nil {
		return err
	}
	p.Store.SetQuota(requester.Namespace, wanted.Quota)
	return p.Store.Prefetch(ctx, wanted.Entry, requester.Namespace, wanted.Retention, p.Fill(claim))
}
