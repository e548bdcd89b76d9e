package collect

import (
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
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
)

const (
	// unknownOwnerGrace is how long a pin outlasts its last pod if its owner cannot be read.
	unknownOwnerGrace = 7 * 24 * time.Hour
	// Owners are read one by one, since a watch would keep every Job and ReplicaSet of the cluster in memory.
	minPoll    = time.Second
	maxPoll    = 10 * time.Minute
	pinWorkers = 4
)

// Pins deletes a pin once its job can get no more pods.
type Pins struct {
	Client    kube.Client
	Revisions *revision.Store
}

// Setup starts it on the leader.
func (p *Pins) Setup(mgr manager.Manager) error {
	jobChanged := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		before, now := e.ObjectOld.(*corev1.Pod), e.ObjectNew.(*corev1.Pod)
		return before.Labels[v1alpha1.LabelJobID] != now.Labels[v1alpha1.LabelJobID] || job.Finished(before) != job.Finished(now)
	}}
	return builder.ControllerManagedBy(mgr).Named("pins").
		WithOptions(controller.Options{MaxConcurrentReconciles: pinWorkers}).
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
	var pods corev1.PodList
	err = p.Client.List(ctx, &pods, client.InNamespace(pinned.Job.Namespace), client.MatchingFields{job.ByJob: pinned.Job.ID}, client.UnsafeDisableDeepCopy)
	if err != nil {
		return reconcile.Result{}, err
	}
	if slices.ContainsFunc(pods.Items, unfinished) {
		return reconcile.Result{}, kube.IgnoreStale(p.Client.Keep(ctx, object))
	}
	owners := pinned.AllOwners()
	state, err := job.StateOf(ctx, p.Client.Live, pinned.Job.Namespace, owners...)
	if err != nil {
		return reconcile.Result{}, err
	}
	// Without word from an owner, a finished pod may be all that is left of a job that goes on.
	podsKeepIt := state == job.Unknown || pinned.Ownerless || len(owners) == 0
	switch {
	case state == job.Active:
		if _, marked := unusedSince(object); !marked {
			return reconcile.Result{}, mark(ctx, p.Client, object) // The watch brings it back.
		}
		return askAgain(object), nil
	case podsKeepIt && len(pods.Items) > 0:
		return reconcile.Result{}, kube.IgnoreStale(p.Client.Keep(ctx, object))
	case podsKeepIt || !slices.ContainsFunc(owners, func(owner job.Owner) bool { return owner.Kind == pinned.Job.Kind && owner.UID != "" }):
		// The job is not known to be one object that has ended, so another owner may yet bring a pod.
		if due, result, err := p.expired(ctx, object, pinned, state); !due {
			return result, err
		}
	}
	if len(pods.Items) == 0 { // The cache may simply not have seen the job's pod yet.
		live := metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}}
		err := p.Client.Live.List(ctx, &live, client.InNamespace(pinned.Job.Namespace), client.MatchingLabels{v1alpha1.LabelJobID: pinned.Job.ID})
		if err != nil {
			return reconcile.Result{}, err
		} else if len(live.Items) > 0 {
			return reconcile.Result{RequeueAfter: time.Minute}, nil
		}
	}
	return reconcile.Result{}, remove(ctx, p.Client, object)
}

func unfinished(pod corev1.Pod) bool { return !job.Finished(&pod) }

// expired reports whether a pin has been unused for long enough, and no node still holds its items for the job.
func (p *Pins) expired(ctx context.Context, object *corev1.ConfigMap, pinned *pin.Pin, state job.State) (bool, reconcile.Result, error) {
	var grace time.Duration
	if record, err := p.Revisions.Load(ctx, pinned.Owner(), pinned.Revision); err == nil {
		grace = record.Retention
	} else if client.IgnoreNotFound(err) != nil {
		return false, reconcile.Result{}, err
	}
	if state == job.Unknown {
		grace = max(grace, unknownOwnerGrace)
	}
	if due, result, err := overdue(ctx, p.Client, object, grace); !due {
		return false, result, err
	}
	held, err := pin.HeldRevision(ctx, p.Client, pinned.Job, pinned.JobCache, "")
	if held != "" {
		return false, askAgain(object), nil
	}
	return err == nil, reconcile.Result{}, err
}

// askAgain says when to look at a pin that waits for something that is not watched: ever less often as it stays unused.
func askAgain(object client.Object) reconcile.Result {
	since, _ := unusedSince(object)
	return reconcile.Result{RequeueAfter: min(max(time.Since(since)/4, minPoll), maxPoll)}
}
