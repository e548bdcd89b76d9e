package collect

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
)

// Revisions deletes a revision that is neither a JobCache's current one nor pinned.
type Revisions struct {
	Client    kube.Client
	Revisions *revision.Store
	// Grace is how long an unused revision is kept. It must be much longer than the informer cache can lag, or a new
	// revision could be deleted before the cache shows its pin.
	Grace time.Duration
}

// Setup adds the collector to mgr. It runs on the leader.
func (r *Revisions) Setup(mgr manager.Manager) error {
	requestFor := func(owner client.ObjectKey, id string) []reconcile.Request {
		return []reconcile.Request{{NamespacedName: r.Client.Own(revision.ObjectName(owner, id))}}
	}
	pinnedRevision := func(_ context.Context, object client.Object) []reconcile.Request {
		pinned, err := pin.Decode(object.(*corev1.ConfigMap))
		if err != nil {
			return nil
		}
		return requestFor(pinned.Owner(), pinned.Revision)
	}
	currentRevision := func(_ context.Context, object client.Object) []reconcile.Request {
		return requestFor(client.ObjectKeyFromObject(object), object.(*v1alpha1.JobCache).Status.Revision)
	}
	return builder.ControllerManagedBy(mgr).Named("revisions").
		For(&appsv1.ControllerRevision{}).
		Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(pinnedRevision)).
		Watches(&v1alpha1.JobCache{}, handler.EnqueueRequestsFromMapFunc(currentRevision)).
		Complete(r)
}

// Reconcile deletes one revision, or decides when to look at it again.
func (r *Revisions) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	object := &appsv1.ControllerRevision{}
	if err := r.Client.Get(ctx, request.NamespacedName, object); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	record, err := r.Revisions.Read(object)
	if err != nil {
		return reconcile.Result{}, reconcile.TerminalError(err)
	}
	var jc v1alpha1.JobCache
	if err := r.Client.Get(ctx, record.Owner(), &jc); client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	pins, err := pin.List(ctx, r.Client, pin.ByRevision, object.Name)
	if err != nil {
		return reconcile.Result{}, err
	}
	if jc.Status.Revision == record.ID || len(pins) > 0 {
		return reconcile.Result{}, kube.IgnoreStale(r.Client.MarkUsed(ctx, object))
	}
	if over, result, err := gracePeriodOver(ctx, r.Client, object, r.Grace); !over {
		return result, err
	}
	return reconcile.Result{}, deleteIfUnchanged(ctx, r.Client, object)
}
