package collect

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
)

// Pins deletes a pin once its job has had no pod object for the retention.
type Pins struct {
	Client    kube.Client
	Revisions *revision.Store
}

// Setup starts it on the leader.
func (p *Pins) Setup(mgr manager.Manager) error {
	jobChanged := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		return e.ObjectOld.GetLabels()[v1alpha1.LabelJobID] != e.ObjectNew.GetLabels()[v1alpha1.LabelJobID]
	}}
	return builder.ControllerManagedBy(mgr).Named("pins").
		For(&corev1.ConfigMap{}).
		Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(p.pinsOf), builder.WithPredicates(jobChanged)).
		Complete(p)
}

func (p *Pins) pinsOf(ctx context.Context, pod client.Object) []reconcile.Request {
	pins, _ := pin.List(ctx, p.Client, pin.ByJob, pod.GetLabels()[v1alpha1.LabelJobID]) // fails only while shutting down
	requests := make([]reconcile.Request, len(pins))
	for i := range pins {
		requests[i].NamespacedName = client.ObjectKeyFromObject(&pins[i])
	}
	return requests
}

// Reconcile looks at one pin.
func (p *Pins) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	object := &corev1.ConfigMap{}
	if err := p.Client.Get(ctx, request.NamespacedName, object); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	pinned, err := pin.Decode(object)
	if err != nil {
		return reconcile.Result{}, reconcile.TerminalError(err)
	}
	inNamespace := client.InNamespace(pinned.Job.Namespace)
	var cached corev1.PodList
	if err := p.Client.List(ctx, &cached, inNamespace, client.MatchingFields{job.ByJob: pinned.Job.ID}, client.Limit(1)); err != nil {
		return reconcile.Result{}, err
	}
	if len(cached.Items) > 0 {
		return reconcile.Result{}, kube.IgnoreStale(p.Client.Keep(ctx, object))
	}

	var retention time.Duration
	if record, err := p.Revisions.Load(ctx, pinned.Owner(), pinned.Revision); err == nil {
		retention = record.Retention
	} else if client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	if due, result, err := overdue(ctx, p.Client, object, retention); !due {
		return result, err
	}
	// With a short retention, the cache may simply not have seen the job's pod yet.
	live := metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}}
	if err := p.Client.Live.List(ctx, &live, inNamespace, client.MatchingLabels{v1alpha1.LabelJobID: pinned.Job.ID}); err != nil {
		return reconcile.Result{}, err
	}
	if len(live.Items) > 0 {
		return reconcile.Result{RequeueAfter: time.Minute}, nil
	}
	return reconcile.Result{}, remove(ctx, p.Client, object)
}
