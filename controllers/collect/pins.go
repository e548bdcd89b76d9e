package collect

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/job"
)

const (
	// unknownOwnerGrace is how long a pin is kept after its last pod, if the controller cannot read the pod's owner.
	unknownOwnerGrace = 7 * 24 * time.Hour
	// Owners are polled, because a watch would keep every Job and ReplicaSet of the cluster in memory.
	minPoll    = time.Second
	maxPoll    = 10 * time.Minute
	pinWorkers = 4
)

// Pins deletes a pin once its job can get no more pods.
type Pins struct {
	Client    kube.Client
	Revisions *revision.Store
	// MaxRetention, if set, caps a revision's retention.
	MaxRetention time.Duration
}

// Setup adds the collector to mgr. It runs on the leader.
func (p *Pins) Setup(mgr manager.Manager) error {
	jobChanged := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		before, now := e.ObjectOld.(*corev1.Pod), e.ObjectNew.(*corev1.Pod)
		return before.Labels[v1alpha1.LabelJobID] != now.Labels[v1alpha1.LabelJobID] ||
			job.Finished(before) != job.Finished(now)
	}}
	return builder.ControllerManagedBy(mgr).Named("pins").
		WithOptions(controller.Options{MaxConcurrentReconciles: pinWorkers}).
		For(&corev1.ConfigMap{}).
		Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(p.pinsOf), builder.WithPredicates(jobChanged)).
		Complete(p)
}

func (p *Pins) pinsOf(ctx context.Context, pod client.Object) []reconcile.Request {
	// Reading the informer cache fails only during shutdown.
	pins, _ := pin.List(ctx, p.Client, pin.ByJob, pod.GetLabels()[v1alpha1.LabelJobID])
	requests := make([]reconcile.Request, len(pins))
	for i := range pins {
		requests[i].NamespacedName = client.ObjectKeyFromObject(&pins[i])
	}
	return requests
}

// Reconcile deletes one pin, or decides when to look at it again.
func (p *Pins) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	object := &corev1.ConfigMap{}
	if err := p.Client.Get(ctx, request.NamespacedName, object); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	pinned, err := pin.Decode(object)
	if err != nil {
		return reconcile.Result{}, reconcile.TerminalError(err)
	}
	var pods corev1.PodList
	err = p.Client.List(ctx, &pods, client.InNamespace(pinned.Job.Namespace),
		client.MatchingFields{job.ByJob: pinned.Job.ID}, client.UnsafeDisableDeepCopy)
	if err != nil {
		return reconcile.Result{}, err
	}
	if slices.ContainsFunc(pods.Items, unfinished) {
		return reconcile.Result{}, kube.IgnoreStale(p.Client.MarkUsed(ctx, object))
	}
	owners := pinned.AllOwners()
	state, err := job.StateOf(ctx, p.Client.Live, pinned.Job.Namespace, owners...)
	if err != nil {
		return reconcile.Result{}, err
	}
	// If no owner can tell whether the job has ended, even a finished pod keeps the pin: more pods may follow it.
	podsKeepIt := state == job.Unknown || pinned.Ownerless || len(owners) == 0
	ownerIsTheJob := slices.ContainsFunc(owners, func(owner job.Owner) bool {
		return owner.Kind == pinned.Job.Kind && owner.UID != ""
	})
	switch {
	case state == job.Active:
		if _, marked := unusedSince(object); !marked {
			return reconcile.Result{}, markUnused(ctx, p.Client, object) // This write causes another reconcile.
		}
		return pollLater(object), nil
	case podsKeepIt && len(pods.Items) > 0:
		return reconcile.Result{}, kube.IgnoreStale(p.Client.MarkUsed(ctx, object))
	case podsKeepIt || !ownerIsTheJob:
		// The job is not a single object that is known to have ended, so another owner may still create a pod.
		if over, result, err := p.expired(ctx, object, pinned, state); !over {
			return result, err
		}
	}
	if len(pods.Items) == 0 {
		// The job may have a pod that the informer cache has not seen yet.
		live := metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}}
		err := p.Client.Live.List(ctx, &live, client.InNamespace(pinned.Job.Namespace),
			client.MatchingLabels{v1alpha1.LabelJobID: pinned.Job.ID})
		if err != nil {
			return reconcile.Result{}, err
		}
		if len(live.Items) > 0 {
			return reconcile.Result{RequeueAfter: time.Minute}, nil
		}
	}
	return reconcile.Result{}, deleteIfUnchanged(ctx, p.Client, object)
}

func unfinished(pod corev1.Pod) bool { return !job.Finished(&pod) }

// expired reports whether a pin has been unused for long enough, and no node still holds its items for the job.
func (p *Pins) expired(
	ctx context.Context, object *corev1.ConfigMap, pinned *pin.Pin, state job.State,
) (bool, reconcile.Result, error) {
	var grace time.Duration
	if record, err := p.Revisions.Load(ctx, pinned.Owner(), pinned.Revision); err == nil {
		grace = min(record.Retention, cmp.Or(p.MaxRetention, record.Retention))
	} else if client.IgnoreNotFound(err) != nil {
		return false, reconcile.Result{}, err
	}
	if state == job.Unknown {
		grace = max(grace, unknownOwnerGrace)
	}
	if over, result, err := gracePeriodOver(ctx, p.Client, object, grace); !over {
		return false, result, err
	}
	held, err := pin.HeldRevision(ctx, p.Client, pinned.Job, pinned.JobCache, "")
	if held != "" {
		return false, pollLater(object), nil
	}
	return err == nil, reconcile.Result{}, err
}

// pollLater requeues a pin that waits for something that is not watched. The longer the pin has been unused, the longer
// the delay.
func pollLater(object client.Object) reconcile.Result {
	since, _ := unusedSince(object)
	return reconcile.Result{RequeueAfter: min(max(time.Since(since)/4, minPoll), maxPoll)}
}
