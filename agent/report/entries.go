// Package report writes what the store holds to CacheEntries and the NodeCache, and reads requests to purge or
// prefetch. Nothing that a pod waits for depends on it.
package report

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/entryobject"
)

const (
	// writeInterval is the least time between two writes of one entry's status.
	writeInterval = 2 * time.Second
	// minorDelay delays a change that leaves the conditions as they are.
	// A pod with a hundred items would otherwise compete with a hundred writes while it starts.
	minorDelay         = time.Second
	minRetry, maxRetry = 50 * time.Millisecond, 10 * time.Second
	workers            = 4
)

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Entries keeps one CacheEntry for each of the store's entries.
type Entries struct {
	NodeName string
	Store    *store.Store
	// Requested is told who prefetches an entry, each time that it or its CacheEntry changes.
	Requested func(content.Key, []v1alpha1.JobCacheReference)

	client client.Client
	queue  atomic.Pointer[queue]
	// lastWritten has the time of each status's last write, and delayedSince the start of its minorDelay, by name.
	lastWritten, delayedSince sync.Map
	// deletedByUs has the UIDs of the objects that this agent has deleted, to tell those deletions from a user's.
	deletedByUs sync.Map
	// deletedByUser has the names of the unused entries whose objects somebody else has deleted.
	deletedByUser sync.Map
}

// Changed is the store's Config.Changed. What changes before the controller starts is covered by its first pass.
func (e *Entries) Changed(key content.Key) {
	if q := e.queue.Load(); q != nil {
		(*q).Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: v1alpha1.CacheEntryName(e.NodeName, string(key))}})
	}
}

// Setup adds the reconciler to a manager. The manager's cache must hold only this node and its CacheEntries.
func (e *Entries) Setup(mgr manager.Manager) error {
	e.client = mgr.GetClient()
	all := func() {
		for _, key := range e.Store.Keys() {
			e.Changed(key)
		}
	}
	return builder.ControllerManagedBy(mgr).Named("cacheentries").
		WithOptions(controller.Options{
			MaxConcurrentReconciles: workers,
			RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](minRetry, maxRetry),
		}).
		For(&v1alpha1.CacheEntry{}, builder.WithPredicates(predicate.Funcs{DeleteFunc: e.deleted})).
		Watches(&corev1.Node{}, handler.Funcs{
			CreateFunc: func(context.Context, event.CreateEvent, queue) { all() },
			UpdateFunc: func(_ context.Context, update event.UpdateEvent, _ queue) {
				if update.ObjectOld.GetUID() != update.ObjectNew.GetUID() {
					all()
				}
			},
		}).
		WatchesRawSource(source.Func(func(_ context.Context, q queue) error {
			e.queue.Store(&q)
			all()
			return nil
		})).
		Complete(e)
}

// deleted notes an unused entry whose CacheEntry a user deleted, so that Reconcile evicts it and does not make it again.
func (e *Entries) deleted(deletion event.DeleteEvent) bool {
	object := deletion.Object.(*v1alpha1.CacheEntry)
	if _, ours := e.deletedByUs.LoadAndDelete(object.UID); ours {
		return true
	}
	// The garbage collector deletes the objects of a deleted Node. That is no request to empty the node's disks.
	var node corev1.Node
	if e.client.Get(context.Background(), client.ObjectKey{Name: e.NodeName}, &node) != nil ||
		len(object.OwnerReferences) > 0 && object.OwnerReferences[0].UID != node.UID {
		return true
	}
	if snapshot, ok := e.Store.Snapshot(content.Key(object.Spec.Key)); ok && !snapshot.Held {
		e.deletedByUser.Store(object.Name, nil)
	}
	return true
}

// Reconcile brings one CacheEntry into line with the store.
func (e *Entries) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	key := content.Key(v1alpha1.CacheEntryKey(request.Name))
	object := &v1alpha1.CacheEntry{}
	err := e.client.Get(ctx, request.NamespacedName, object)
	if client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	exists := err == nil
	e.Requested(key, object.Spec.RequestedBy)
	if object.Spec.EvictionPolicy == v1alpha1.WhenUnused {
		e.Store.Purge(key)
	} else {
		e.Store.CancelPurge(key)
	}

	snapshot, cached := e.Store.Snapshot(key)
	_, deletedByUser := e.deletedByUser.LoadAndDelete(request.Name)
	switch {
	case !cached && len(object.Spec.RequestedBy) > 0:
		return e.writeStatus(ctx, object, v1alpha1.CacheEntryStatus{}) // The prefetch has not begun.
	case !cached:
		e.lastWritten.Delete(request.Name)
		e.delayedSince.Delete(request.Name)
		if !exists {
			return reconcile.Result{}, nil
		}
		return reconcile.Result{}, e.deleteObject(ctx, object)
	case !exists:
		var node corev1.Node
		if err := e.client.Get(ctx, client.ObjectKey{Name: e.NodeName}, &node); err != nil {
			return reconcile.Result{}, client.IgnoreNotFound(err) // All is reported again when the Node is back.
		}
		object = entryobject.New(&node, snapshot.Entry)
		// An uninstall deletes the objects too, with their definition, and then none can be made.
		if deletedByUser && !snapshot.Held && e.client.Create(ctx, object.DeepCopy(), client.DryRunAll) == nil {
			e.Store.Purge(key)
			return reconcile.Result{}, nil
		}
		if err := e.client.Create(ctx, object); err != nil {
			return reconcile.Result{}, client.IgnoreAlreadyExists(err)
		}
		e.lastWritten.Delete(request.Name)
	}
	return e.writeStatus(ctx, object, statusOf(snapshot, revisionsOf(e.Store.Holders(key)), object.Status.Conditions))
}

func (e *Entries) deleteObject(ctx context.Context, object *v1alpha1.CacheEntry) error {
	e.deletedByUs.Store(object.UID, nil)
	err := e.client.Delete(ctx, object, client.Preconditions{UID: &object.UID, ResourceVersion: &object.ResourceVersion})
	if apierrors.IsConflict(err) {
		e.deletedByUs.Delete(object.UID)
		return nil
	}
	return client.IgnoreNotFound(err)
}

func (e *Entries) writeStatus(
	ctx context.Context, object *v1alpha1.CacheEntry, status v1alpha1.CacheEntryStatus,
) (reconcile.Result, error) {
	if equality.Semantic.DeepEqual(status, object.Status) {
		e.delayedSince.Delete(object.Name)
		return reconcile.Result{}, nil
	}
	var wait time.Duration
	if last, ok := e.lastWritten.Load(object.Name); ok {
		wait = writeInterval - time.Since(last.(time.Time))
	}
	if equality.Semantic.DeepEqual(status.Conditions, object.Status.Conditions) {
		since, _ := e.delayedSince.LoadOrStore(object.Name, time.Now())
		wait = max(wait, minorDelay-time.Since(since.(time.Time)))
	}
	if wait > 0 {
		return reconcile.Result{RequeueAfter: wait}, nil
	}
	object.Status = status
	if err := e.client.Status().Update(ctx, object); apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return reconcile.Result{}, nil // The watch will bring the current object.
	} else if err != nil {
		return reconcile.Result{}, err
	}
	e.lastWritten.Store(object.Name, time.Now())
	e.delayedSince.Delete(object.Name)
	return reconcile.Result{}, nil
}
