// Package peers puts the nodes that fetch an entry in one line, which every replica sees alike.
//
// A node joins by a write to its CacheEntry, and that write's resourceVersion is its ticket. A watch brings
// writes in order, so a replica that has seen a ticket has seen all earlier ones, however far it lags.
package peers

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/census"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
)

// annotationJoined gets a new random value each time that a CacheEntry's node joins the line.
const annotationJoined = "jobcache.dev/joined"

// Lines is what this replica's watch has shown of who holds each entry, and who is fetching it.
type Lines struct {
	client client.Client
	synced <-chan struct{}

	mu sync.Mutex
	// places is by key and node.
	places map[string]map[string]place
	// seen is the newest resourceVersion so far. advanced, if set, is closed when it grows.
	seen     uint64
	advanced chan struct{}
}

// place is a node's in a line. The ticket is 0 for one that was whole before this replica started.
type place struct {
	ticket uint64
	joined time.Time
	whole  bool
}

// Watch returns Lines that follow the cache.
func Watch(ctx context.Context, informers cache.Informers, c client.Client) (*Lines, error) {
	l := &Lines{client: c, places: map[string]map[string]place{}}
	_, slicesErr := informers.GetInformer(ctx, &discoveryv1.EndpointSlice{})
	entries, err := informers.GetInformer(ctx, &v1alpha1.CacheEntry{})
	if err := errors.Join(err, slicesErr); err != nil {
		return nil, err
	}
	registration, err := entries.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc:    func(now any) { l.observe(&v1alpha1.CacheEntry{}, now.(*v1alpha1.CacheEntry)) },
		UpdateFunc: func(before, now any) { l.observe(before.(*v1alpha1.CacheEntry), now.(*v1alpha1.CacheEntry)) },
		DeleteFunc: func(gone any) {
			if unknown, ok := gone.(toolscache.DeletedFinalStateUnknown); ok {
				gone = unknown.Obj
			}
			l.mu.Lock()
			defer l.mu.Unlock()
			l.leave(gone.(*v1alpha1.CacheEntry))
		},
	})
	if err != nil {
		return nil, err
	}
	l.synced = registration.HasSyncedChecker().Done()
	return l, nil
}

// standing is the part of an entry's status that decides its place.
type standing struct {
	state     census.State
	readyTime int64
	lends     bool
}

func standingOf(entry *v1alpha1.CacheEntry) standing {
	s := standing{state: census.StateOf(entry), lends: entry.Spec.Type != string(content.Archive) || entry.Status.PackedBytes > 0}
	if entry.Status.ReadyTime != nil {
		s.readyTime = entry.Status.ReadyTime.Unix()
	}
	return s
}

func (l *Lines) observe(before, now *v1alpha1.CacheEntry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	version, _ := strconv.ParseUint(now.ResourceVersion, 10, 64) // Join reports one that is no number.
	// The status at the time of a join is that of an earlier try, so it counts only once it changes.
	switch is, held := standingOf(now), l.places[now.Spec.Key][now.Spec.NodeName]; {
	case is == standingOf(before) || is.state == census.Absent || is.state == census.Fetching:
		if now.Annotations[annotationJoined] != before.Annotations[annotationJoined] {
			l.enter(now, place{ticket: version, joined: time.Now()})
		} else if is.state == census.Fetching && held.whole {
			l.leave(now)
		}
	case is.state == census.Ready && is.lends:
		l.enter(now, place{ticket: held.ticket, whole: true})
	default:
		l.leave(now)
	}
	l.seen = max(l.seen, version)
	if l.advanced != nil {
		close(l.advanced)
		l.advanced = nil
	}
}

func (l *Lines) enter(entry *v1alpha1.CacheEntry, at place) {
	if l.places[entry.Spec.Key] == nil {
		l.places[entry.Spec.Key] = map[string]place{}
	}
	l.places[entry.Spec.Key][entry.Spec.NodeName] = at
}

func (l *Lines) leave(entry *v1alpha1.CacheEntry) {
	delete(l.places[entry.Spec.Key], entry.Spec.NodeName)
	if len(l.places[entry.Spec.Key]) == 0 {
		delete(l.places, entry.Spec.Key)
	}
}

// Join puts a node at the end of an entry's line, and returns its ticket.
func (l *Lines) Join(ctx context.Context, nodeName string, entry content.Entry) (uint64, error) {
	var node corev1.Node
	if err := l.client.Get(ctx, client.ObjectKey{Name: nodeName}, &node); err != nil {
		return 0, err
	}
	object, nonce := entryobject.New(&node, entry), rand.Text()
	object.Annotations = map[string]string{annotationJoined: nonce}
	mark := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, annotationJoined, nonce))
	err := l.client.Patch(ctx, object, mark)
	if apierrors.IsNotFound(err) { // The agent is making it at this very moment.
		if err = l.client.Create(ctx, object); apierrors.IsAlreadyExists(err) {
			err = l.client.Patch(ctx, object, mark)
		}
	}
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(object.ResourceVersion, 10, 64)
}

// CatchUp waits until all tickets up to this one have been seen, and reports whether that came before the end of ctx.
func (l *Lines) CatchUp(ctx context.Context, ticket uint64) bool {
	for next := l.synced; ; {
		select {
		case <-next:
		case <-ctx.Done():
			return false
		}
		l.mu.Lock()
		if l.advanced == nil {
			l.advanced = make(chan struct{})
		}
		seen := l.seen
		next = l.advanced
		l.mu.Unlock()
		if seen >= ticket {
			return true
		}
	}
}
