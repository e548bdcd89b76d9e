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
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/inventory"
	"github.com/jobcache/jobcache/internal/job"
)

const (
	// A JobCache that is not ready is checked again at intervals that double, within these bounds.
	minRetry = 2 * time.Second
	maxRetry = time.Hour
	// maxLocalRetry replaces maxRetry when the cause is inside the cluster, such as a missing Secret.
	maxLocalRetry = time.Minute
	// minCheckPeriod is the shortest interval between the periodic checks for prefetch and staleIfError.
	minCheckPeriod = 5 * time.Minute
	// batchDelay lets changes from many nodes and jobs share one status write.
	batchDelay = 500 * time.Millisecond
	workers    = 4
)

// Reconciler keeps statuses up to date. It never waits for a source, so a slow source delays no other JobCache.
type Reconciler struct {
	Writer  *Writer
	Checker *revision.Checker

	// lastAttempts has the last attempt for each JobCache. The status is not enough, since some checks do not change
	// it.
	lastAttempts sync.Map
}

// attempt is a check that the reconciler has started.
type attempt struct {
	at         time.Time
	uid        string
	generation int64
	// edited is when this process first saw this generation. It is zero if another process checked it first.
	edited time.Time
}

// Setup adds the controller to mgr. It runs on the leader.
func (r *Reconciler) Setup(mgr manager.Manager) error {
	return builder.ControllerManagedBy(mgr).Named("status").
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		For(&v1alpha1.JobCache{}).
		Watches(&corev1.ConfigMap{}, kube.EnqueueAfter(batchDelay, ownerOfPin)).
		Watches(&corev1.Pod{}, kube.EnqueueAfter(batchDelay, jobCachesOfPod), builder.WithPredicates(finishedPodGone)).
		Watches(&appsv1.ControllerRevision{}, kube.EnqueueAfter(batchDelay, r.ownerOfRevision)).
		Watches(&v1alpha1.CacheEntry{}, kube.EnqueueAfter(batchDelay, r.jobCachesOfEntry),
			builder.WithPredicates(inventory.StateChanged)).
		Complete(r)
}

// finishedPodGone passes only the deletion of a finished pod. Every other change to a job also changes its pin, but the
// pin can be deleted before the finished pods are.
var finishedPodGone = predicate.Funcs{
	CreateFunc: func(event.CreateEvent) bool { return false },
	UpdateFunc: func(event.UpdateEvent) bool { return false },
	DeleteFunc: func(e event.DeleteEvent) bool { return job.Finished(e.Object.(*corev1.Pod)) },
}

func jobCachesOfPod(_ context.Context, pod client.Object) (requests []reconcile.Request) {
	for _, name := range job.Caches(pod.(*corev1.Pod)) {
		key := job.Resolve(pod.GetNamespace(), name)
		requests = append(requests, reconcile.Request{NamespacedName: key})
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

// jobCachesOfEntry returns the JobCaches that a CacheEntry may serve. It ignores errors, because reading the informer
// cache fails only during shutdown.
func (r *Reconciler) jobCachesOfEntry(ctx context.Context, object client.Object) (requests []reconcile.Request) {
	c := r.Writer.Client
	for _, key := range inventory.Keys(object.(*v1alpha1.CacheEntry)) {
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
		r.lastAttempts.Delete(request.NamespacedName)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var record *revision.Record
	if jc.Status.Revision != "" {
		var err error
		record, err = r.Writer.Revisions.Load(ctx, request.NamespacedName, jc.Status.Revision)
		if apierrors.IsNotFound(err) {
			// The revision was deleted, as by a reinstall. A check creates it again.
			return r.checkIfDue(jc, minRetry), nil
		}
		if err != nil {
			return reconcile.Result{}, err
		}
	}
	if jc.Status.ObservedGeneration != jc.Generation {
		// The spec has not been checked yet. Back off, because that lasts while a check's result cannot be stored.
		return r.checkIfDue(jc, min(max(time.Since(r.edited(jc))/2, minRetry), maxLocalRetry)), nil
	}
	if err := r.Writer.write(ctx, jc, jc.Status.DeepCopy(), record); err != nil {
		return reconcile.Result{}, kube.IgnoreStale(err)
	}
	if interval := r.interval(jc); interval > 0 {
		return r.checkIfDue(jc, interval), nil
	}
	return reconcile.Result{}, nil
}

// interval returns the time from a JobCache's last check to its next. It returns 0 if the JobCache needs no periodic
// check, and is checked only for a new job or after an edit.
func (r *Reconciler) interval(jc *v1alpha1.JobCache) time.Duration {
	var intervals []time.Duration
	if jc.Spec.Prefetch != nil {
		intervals = append(intervals, max(ptr.Deref(jc.Spec.MaxAge, metav1.Duration{}).Duration, minCheckPeriod))
	}
	ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
	if ready != nil && ready.Status != metav1.ConditionTrue {
		intervals = append(intervals, r.retryInterval(jc, ready))
	} else if stale := r.Checker.Resolver.StaleLimit(jc); stale > 0 {
		// Check regularly, so that most of staleIfError is still left when an outage begins, even if jobs are rare.
		intervals = append(intervals, max(stale/4, minCheckPeriod))
	}
	if len(intervals) == 0 {
		return 0
	}
	return slices.Min(intervals)
}

// retryInterval returns how long the JobCache had been failing when it was last checked, so that the interval doubles
// with each retry. An edit resets it.
func (r *Reconciler) retryInterval(jc *v1alpha1.JobCache, ready *metav1.Condition) time.Duration {
	since := ready.LastTransitionTime.Time
	if edited := r.edited(jc); edited.After(since) {
		since = edited
	}
	limit := maxRetry
	if fault.Reason(ready.Reason).Is(fault.MissingObject) {
		limit = maxLocalRetry
	}
	return min(max(ptr.Deref(jc.Status.LastCheckTime, metav1.Time{}).Sub(since), minRetry), limit)
}

// edited returns when this process first saw the JobCache's unchecked spec, or zero if it never saw one.
func (r *Reconciler) edited(jc *v1alpha1.JobCache) time.Time {
	value, _ := r.lastAttempts.Load(client.ObjectKeyFromObject(jc))
	last, _ := value.(attempt)
	return last.edited
}

// checkIfDue starts a check, unless a check of this spec is running or was started within interval.
func (r *Reconciler) checkIfDue(jc *v1alpha1.JobCache, interval time.Duration) reconcile.Result {
	key := client.ObjectKeyFromObject(jc)
	var last time.Time
	if jc.Status.ObservedGeneration == jc.Generation && jc.Status.LastCheckTime != nil {
		last = jc.Status.LastCheckTime.Time
	}
	now := attempt{at: time.Now(), uid: string(jc.UID), generation: jc.Generation}
	if jc.Status.ObservedGeneration != jc.Generation {
		now.edited = now.at
	}
	if value, ok := r.lastAttempts.Load(key); ok {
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
	r.lastAttempts.Store(key, now)
	r.Checker.Start(key)
	return reconcile.Result{RequeueAfter: interval}
}
