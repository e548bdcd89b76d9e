package inject

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	// byAwaited indexes gated pods by "namespace/name" of the JobCaches that they wait for.
	byAwaited = "awaited"
	// repeatEvent is well within the hour that the API server keeps an event.
	repeatEvent = 20 * time.Minute
	gateWorkers = 8
)

// Gate lets a pod that came before its JobCaches be scheduled once they exist. It corrects the pod's variables first,
// since kubelet takes two minutes to notice a later correction.
type Gate struct {
	Webhook *Webhook
	Events  events.EventRecorder
}

// Setup starts it on the leader.
func (g *Gate) Setup(ctx context.Context, mgr manager.Manager) error {
	gated := func(pod client.Object) bool { return hasGate(pod.(*corev1.Pod)) }
	err := mgr.GetFieldIndexer().IndexField(ctx, &corev1.Pod{}, byAwaited, func(pod client.Object) (keys []string) {
		if !gated(pod) {
			return nil
		}
		for _, reference := range awaited(pod.(*corev1.Pod)) {
			keys = append(keys, job.Resolve(pod.GetNamespace(), reference).String())
		}
		return keys
	})
	return errors.Join(err, builder.ControllerManagedBy(mgr).Named("jobcache-gate").
		WithOptions(controller.Options{MaxConcurrentReconciles: gateWorkers}).
		For(&corev1.Pod{}, builder.WithPredicates(predicate.NewPredicateFuncs(gated))).
		Watches(&v1alpha1.JobCache{}, handler.EnqueueRequestsFromMapFunc(g.waitingFor), builder.WithPredicates(predicate.GenerationChangedPredicate{})).
		Watches(&corev1.Namespace{}, handler.EnqueueRequestsFromMapFunc(g.waitingIn), builder.WithPredicates(predicate.LabelChangedPredicate{})).
		Complete(g))
}

func (g *Gate) waitingFor(ctx context.Context, jc client.Object) (requests []reconcile.Request) {
	var pods corev1.PodList // Reading the cache fails only while shutting down.
	c, key := g.Webhook.Client, client.ObjectKeyFromObject(jc)
	_ = c.List(ctx, &pods, client.MatchingFields{byAwaited: key.String()}, client.UnsafeDisableDeepCopy)
	for i := range pods.Items {
		// An outsider's pod would get an event at each edit, and so learn that the JobCache exists.
		if pod := &pods.Items[i]; share.Check(ctx, c, pod.Namespace, key.String()) == nil {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(pod)})
		}
	}
	return requests
}

// waitingIn returns the gated pods of a namespace, whose new labels may match a JobCache's shareWith.
func (g *Gate) waitingIn(ctx context.Context, namespace client.Object) (requests []reconcile.Request) {
	var pods corev1.PodList
	_ = g.Webhook.Client.List(ctx, &pods, client.InNamespace(namespace.GetName()), client.UnsafeDisableDeepCopy)
	for i := range pods.Items {
		if pod := &pods.Items[i]; hasGate(pod) {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(pod)})
		}
	}
	return requests
}

// Reconcile lifts one pod's gate, fails the pod, or says why it still waits.
func (g *Gate) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	c, pod := g.Webhook.Client, &corev1.Pod{}
	if err := c.Get(ctx, request.NamespacedName, pod); err != nil || !hasGate(pod) || job.Finished(pod) {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	changed, unchanged := pod.DeepCopy(), client.MergeFromWithOptions(pod, client.MergeFromWithOptimisticLock{})
	layouts, jobCache, err := g.checkGuesses(ctx, pod)
	reason := fault.ReasonOf(err)
	switch reason {
	case "":
		rewriteLists(changed, layouts)
		delete(changed.Annotations, v1alpha1.AnnotationAwaited)
		removeGate(changed)
		return reconcile.Result{}, kube.IgnoreStale(c.Patch(ctx, changed, unchanged))
	case fault.Internal:
		return reconcile.Result{}, err
	case LayoutChanged:
		// No kubelet has the pod, so its status is ours to end.
		changed.Status.Phase, changed.Status.Reason = corev1.PodFailed, string(reason)
		changed.Status.Message = fmt.Sprintf("JobCache %q: %v", jobCache, err)
		// While this condition's reason is SchedulingGated, kubectl shows that in place of the pod's.
		changed.Status.Conditions = []corev1.PodCondition{
			{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: string(reason), LastTransitionTime: metav1.Now()},
		}
		if err := c.Status().Patch(ctx, changed, unchanged); err != nil {
			return reconcile.Result{}, kube.IgnoreStale(err)
		}
	}
	// Events that differ only in their text are merged, so each names its JobCache as the related object.
	key := job.Resolve(pod.Namespace, jobCache)
	related := &corev1.ObjectReference{APIVersion: v1alpha1.GroupVersion.String(), Kind: "JobCache", Namespace: key.Namespace, Name: key.Name}
	note := text.Clip(fmt.Sprintf("%s: JobCache %q: %v", reason, jobCache, err), text.MaxEventNote)
	g.Events.Eventf(pod, related, corev1.EventTypeWarning, string(reason), "WaitForJobCache", "%s", note)
	return reconcile.Result{RequeueAfter: repeatEvent}, nil
}

// checkGuesses returns the pod's layouts, with the real ones in place of the guesses. An error is about the named JobCache.
func (g *Gate) checkGuesses(ctx context.Context, pod *corev1.Pod) (layouts []layout, jobCache string, err error) {
	podsJob, _ := job.FromPod(pod)
	layouts, waitUntil := injected(pod), time.Now().Add(checkPatience)
	for i, given := range layouts {
		if !slices.Contains(awaited(pod), given.jobCache) {
			continue
		}
		wanted, err := g.Webhook.layout(ctx, podsJob, given.jobCache, waitUntil)
		if wanted.guessed {
			err = missing(pod.Namespace, given.jobCache)
		}
		misfit := cmp.Or(wanted.checkFit(pod, given.mountPath), g.Webhook.Runtimes.checkItemMounts(pod, wanted))
		if err := cmp.Or(err, wanted.invalid, misfit); err != nil {
			return nil, given.jobCache, err
		}
		layouts[i] = wanted
	}
	return layouts, "", nil
}
