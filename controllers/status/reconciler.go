package status

import (
	"context"
	"slices"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/census"
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// A JobCache that is not ready is checked again at intervals that double, within these bounds.
	minRetry = 2 * time.Second
	maxRetry = time.Hour
	// maxLocalRetry is the bound while the fault is in the cluster, as with a missing Secret.
	maxLocalRetry = time.Minute
	// minPeriod is the least time between the regular checks that prefetch and staleIfError ask for.
	minPeriod = 5 * time.Minute
	// coalesce lets many nodes' and jobs' news share one write.
	coalesce = 500 * time.Millisecond
	workers  = 4
)

// Reconciler keeps statuses up to date. It never waits for a source, so a slow one holds up no other JobCache.
type Reconciler struct {
	Writer  *Writer
	Checker *revision.Checker

	// asked holds the last attempt for each JobCache, since not every check leaves a trace in the status.
	asked sync.Map
}

type attempt struct {
	at         time.Time
	uid        string
	generation int64
	// edited is when this generation was first seen, or zero if its first check was another process's.
	edited time.Time
}

// Setup starts it on the leader.
func (r *Reconciler) Setup(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).Named("status").
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		For(&v1alpha1.JobCache{}).
		Watches(&corev1.ConfigMap{}, kube.EnqueueAfter(coalesce, ownerOfPin)).
		Watches(&corev1.Pod{}, kube.EnqueueAfter(coalesce, cachesOf), builder.WithPredicates(finishedPodGone)).
		Watches(&appsv1.ControllerRevision{}, kube.EnqueueAfter(coalesce, r.ownerOfRevision)).
		Watches(&v1alpha1.CacheEntry{}, kube.EnqueueAfter(coalesce, r.usersOf), builder.WithPredicates(census.StateChanged)).
		Complete(r)
}

// finishedPodGone passes the one change to a job's pods that may not show on its pin, which can end before they do.
var finishedPodGone = predicate.Funcs{
	CreateFunc: func(event.CreateEvent) bool { return false },
	UpdateFunc: func(event.UpdateEvent) bool { return false },
	DeleteFunc: func(e event.DeleteEvent) bool { return job.Finished(e.Object.(*corev1.Pod)) },
}

func cachesOf(_ context.Context, pod client.Object) (requests []reconcile.Request) {
	for _, name := range job.Caches(pod.(*corev1.Pod)) {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKey{Namespace: pod.GetNamespace(), Name: name}})
	}
	return requests
}

func ownerOfPin(_ context.Context, object client.Object) []reconcile.Request {
	pinned, err := pin.Decode(object.(*corev1.ConfigMap))
	if err != nil {
		return nil
	}
	return []reconcile.Request{{NamespacedName: pinned.Owner()}}
}

func (r *Reconciler) ownerOfRevision(_ context.Context, object client.Object) []reconcile.Request {
	record, err := r.Writer.Revisions.Read(object.(*appsv1.ControllerRevision))
	if err != nil {
		return nil
	}
	return []reconcile.Request{{NamespacedName: record.Owner()}}
}

// usersOf returns the JobCaches that a CacheEntry may serve. Reading the cache fails only while shutting down.
func (r *Reconciler) usersOf(ctx context.Context, object client.Object) (requests []reconcile.Request) {
	c := r.Writer.Client
	for _, key := range census.Keys(object.(*v1alpha1.CacheEntry)) {
		var revisions appsv1.ControllerRevisionList
		_ = c.List(ctx, &revisions, client.MatchingFields{revision.ByKey: key}, client.UnsafeDisableDeepCopy)
		for i := range revisions.Items {
			requests = append(requests, r.ownerOfRevision(ctx, &revisions.Items[i])...)
		}
		pins, _ := pin.List(ctx, c, pin.ByKey, key)
		for i := range pins {
			requests = append(requests, ownerOfPin(ctx, &pins[i])...)
		}
	}
	return requests
}

// Reconcile refreshes one status, and starts a check if one is due.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	jc := &v1alpha1.JobCache{}
	if err := r.Writer.Client.Get(ctx, request.NamespacedName, jc); err != nil {
		r.asked.Delete(request.NamespacedName)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var record *revision.Record
	if jc.Status.Revision != "" {
		var err error
		if record, err = r.Writer.Revisions.Load(ctx, request.NamespacedName, jc.Status.Revision); apierrors.IsNotFound(err) {
			return r.checkEvery(jc, minRetry), nil // as after a reinstall
		} else if err != nil {
			return reconcile.Result{}, err
		}
	}
	if jc.Status.ObservedGeneration != jc.Generation { // It stays so while the checks' results cannot be stored.
		return r.checkEvery(jc, min(max(time.Since(r.edited(jc))/2, minRetry), maxLocalRetry)), nil
	}
	if err := r.Writer.write(ctx, jc, jc.Status.DeepCopy(), record); err != nil {
		return reconcile.Result{}, kube.IgnoreStale(err)
	}
	if interval := r.interval(jc); interval > 0 {
		return r.checkEvery(jc, interval), nil
	}
	return reconcile.Result{}, nil
}

// interval returns how long after a JobCache's last check the next is due, or 0 if only a job or an edit asks for one.
func (r *Reconciler) interval(jc *v1alpha1.JobCache) time.Duration {
	var due []time.Duration
	if jc.Spec.Prefetch != nil {
		due = append(due, max(ptr.Deref(jc.Spec.MaxAge, metav1.Duration{}).Duration, minPeriod))
	}
	ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
	if ready != nil && ready.Status != metav1.ConditionTrue {
		due = append(due, r.backOff(jc, ready))
	} else if stale := r.Checker.Resolver.StaleLimit(jc); stale > 0 {
		// An outage then finds most of the time still to run, however rare jobs are.
		due = append(due, max(stale/4, minPeriod))
	}
	if len(due) == 0 {
		return 0
	}
	return slices.Min(due)
}

// backOff is as long as the JobCache had been failing at its last check, counted from its last edit.
func (r *Reconciler) backOff(jc *v1alpha1.JobCache, ready *metav1.Condition) time.Duration {
	since := ready.LastTransitionTime.Time
	if edited := r.edited(jc); edited.After(since) {
		since = edited
	}
	limit := maxRetry
	if ready.Reason == string(fault.SecretNotFound) {
		limit = maxLocalRetry
	}
	return min(max(ptr.Deref(jc.Status.LastCheckTime, metav1.Time{}).Sub(since), minRetry), limit)
}

// edited returns when this process first saw a spec that had not been checked, or zero if it never did.
func (r *Reconciler) edited(jc *v1alpha1.JobCache) time.Time {
	value, _ := r.asked.Load(client.ObjectKeyFromObject(jc))
	last, _ := value.(attempt)
	return last.edited
}

// checkEvery starts a check, unless one of this spec began within interval or is still going.
func (r *Reconciler) checkEvery(jc *v1alpha1.JobCache, interval time.Duration) reconcile.Result {
	key := client.ObjectKeyFromObject(jc)
	var last time.Time
	if jc.Status.ObservedGeneration == jc.Generation && jc.Status.LastCheckTime != nil {
		last = jc.Status.LastCheckTime.Time
	}
	now := attempt{at: time.Now(), uid: string(jc.UID), generation: jc.Generation}
	if jc.Status.ObservedGeneration != jc.Generation {
		now.edited = now.at
	}
	if value, ok := r.asked.Load(key); ok {
		if earlier := value.(attempt); earlier.uid == now.uid && earlier.generation == now.generation {
			now.edited = earlier.edited
			if r.Checker.Busy(key) {
				return reconcile.Result{RequeueAfter: minRetry}
			}
			if earlier.at.After(last) {
				last = earlier.at
			}
		}
	}
	if wait := interval - now.at.Sub(last); wait > 0 {
		return reconcile.Result{RequeueAfter: wait}
	}
	r.asked.Store(key, now)
	r.Checker.Start(key)
	return reconcile.Result{RequeueAfter: interval}
}
