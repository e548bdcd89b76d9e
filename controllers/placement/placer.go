// Package placement steers pods towards the nodes that have their data, or room for it. While a pod has our scheduling gate, it adds a
// preferred node affinity and then removes the gate. The scheduler still makes the decision.
package placement

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/quota"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	// maxWait is the longest that a pod waits for its JobCache's first check, or for the leader to place it.
	maxWait = 3 * time.Second
	// unknownGateWait is how long another controller has to remove its gate, before we remove ours first.
	unknownGateWait = 3 * time.Second
	// workers is large because they mostly wait for the API server, and must keep up with a burst of new pods.
	workers    = 64
	minRetry   = 10 * time.Millisecond
	maxRetry   = time.Second
	apiTimeout = 30 * time.Second
)

// Placer removes the placement gate from each pod, and adds preferred nodes if there are any.
type Placer struct {
	Client    kube.Client
	Pinner    *pin.Pinner
	Revisions *revision.Store
	Access    *revision.Access
	Quotas    quota.Quotas
	Events    events.EventRecorder

	elected         <-chan struct{}
	nodeCache       *nodeCache
	cachedBytesMemo cachedBytesMemo
	directoryCache  directoryCache
}

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Setup adds the controller to mgr. It runs on every replica, but normally only the leader places pods, so that one
// replica counts all pods of a burst. The others take over when the leader stops removing gates, because a dead
// leader's lease lasts longer than maxWait.
func (p *Placer) Setup(mgr manager.Manager) error {
	p.elected = mgr.Elected()
	p.nodeCache = newNodeCache()
	p.cachedBytesMemo.recent = cache.NewLRUExpireCache(cachedBytesMemoSize)
	p.directoryCache.access = p.Access
	p.directoryCache.known = cache.NewLRUExpireCache(maxCachedDirectories)
	return builder.ControllerManagedBy(mgr).Named("placement").
		WithOptions(controller.Options{
			NeedLeaderElection: new(false), MaxConcurrentReconciles: workers, ReconciliationTimeout: apiTimeout,
			RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](minRetry, maxRetry),
		}).
		Watches(&corev1.Node{}, cacheHandler(p.nodeCache.updateNode, nil)).
		Watches(&storagev1.CSINode{}, cacheHandler(p.nodeCache.updateCSINode, nil)).
		Watches(&v1alpha1.NodeCache{}, cacheHandler(p.nodeCache.updateRoom, nil)).
		Watches(&corev1.Pod{}, cacheHandler(p.nodeCache.updatePod, readyToPlace)).
		Watches(&corev1.Pod{}, handler.Funcs{UpdateFunc: func(_ context.Context, e event.UpdateEvent, _ queue) {
			if p.isLeader() {
				countBinding(e.ObjectOld.(*corev1.Pod), e.ObjectNew.(*corev1.Pod))
			}
		}}).
		Complete(p)
}

// cacheHandler passes each change to update, and then queues the object if shouldQueue is set and returns true.
func cacheHandler[T client.Object](update func(object T, exists bool), shouldQueue func(T) bool) handler.EventHandler {
	changed := func(object client.Object, q queue) {
		update(object.(T), true)
		if shouldQueue != nil && shouldQueue(object.(T)) {
			q.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(object)})
		}
	}
	return handler.Funcs{
		CreateFunc: func(_ context.Context, e event.CreateEvent, q queue) { changed(e.Object, q) },
		UpdateFunc: func(_ context.Context, e event.UpdateEvent, q queue) {
			if e.ObjectOld.GetUID() != e.ObjectNew.GetUID() {
				// The object was deleted and created again while the watch was broken.
				update(e.ObjectOld.(T), false)
			}
			changed(e.ObjectNew, q)
		},
		DeleteFunc: func(_ context.Context, e event.DeleteEvent, _ queue) { update(e.Object.(T), false) },
	}
}

func (p *Placer) isLeader() bool {
	select {
	case <-p.elected:
		return true
	default:
		return false
	}
}

// Reconcile places one pod. It requeues instead of waiting, so that one JobCache cannot delay another's pods.
func (p *Placer) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	pod := &corev1.Pod{}
	if err := p.Client.Get(ctx, request.NamespacedName, pod, client.UnsafeDisableDeepCopy); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	started := time.Now()
	waited, waiting := p.nodeCache.waited(pod.UID)
	if !waiting || !readyToPlace(pod) {
		return reconcile.Result{}, nil
	}
	if hasUnknownGate(pod) {
		waited -= unknownGateWait
		if waited < 0 {
			return reconcile.Result{RequeueAfter: -waited}, nil
		}
	}
	if leaderIdle := min(waited, p.nodeCache.sinceOtherUngated()); !p.isLeader() && leaderIdle < maxWait {
		return reconcile.Result{RequeueAfter: min(maxRetry, maxWait-leaderIdle)}, nil
	}
	data, dataErr := p.dataOf(ctx, pod)
	if errors.Is(dataErr, errNotCheckedYet) && waited < maxWait {
		return reconcile.Result{RequeueAfter: min(max(minRetry, waited/2), maxWait-waited)}, nil
	}
	chosen := p.nodeCache.assume(pod, func(nodes map[string]*node) choice {
		if dataErr != nil {
			return noPreference(dataErr.Error())
		}
		return choose(pod, data, nodes)
	})
	// Skip the nomination, which is a second write, when pods are backing up. Skip it too for a pod that stays gated,
	// since a nomination reserves room on the node.
	if waited >= maxWait || len(pod.Spec.SchedulingGates) > 1 {
		chosen.nominee = ""
	}
	chosen, err := p.applyChoice(ctx, pod, chosen)
	if err != nil {
		p.nodeCache.forget(pod.UID)
		return reconcile.Result{}, kube.IgnoreStale(err)
	}
	gateSeconds.Observe((waited + time.Since(started)).Seconds())
	decisions.WithLabelValues(chosen.basis).Inc()
	p.emitEvent(pod, chosen)
	return reconcile.Result{}, nil
}

// applyChoice removes the gate and adds the preferred nodes. If an admission policy refuses those, it removes only the
// gate. It returns the choice that took effect.
func (p *Placer) applyChoice(ctx context.Context, pod *corev1.Pod, chosen choice) (choice, error) {
	version := pod.ResourceVersion
	if chosen.nominee != "" {
		switch nominated, err := nominate(ctx, p.Client, pod, version, chosen.nominee); {
		case err == nil:
			version = nominated
		case kube.IgnoreStale(err) == nil:
			return chosen, err
		default:
			log.FromContext(ctx).Error(err, "Could not nominate a node for the pod",
				"jobCache", pod.Labels[v1alpha1.LabelUse], "node", chosen.nominee)
		}
	}
	err := ungate(ctx, p.Client, pod, version, chosen)
	if chosen.steers() && (apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)) {
		if withdrawn, err := nominate(ctx, p.Client, pod, version, ""); err == nil {
			version = withdrawn
		}
		refused := noPreference(fmt.Sprintf("the API server refused the preference: %v", err))
		return refused, ungate(ctx, p.Client, pod, version, refused)
	}
	return chosen, err
}

// maxNodesInEvent keeps an event to one line.
const maxNodesInEvent = 4

func (p *Placer) emitEvent(pod *corev1.Pod, chosen choice) {
	if chosen.noRoom != "" {
		p.Events.Eventf(pod, nil, corev1.EventTypeWarning, v1alpha1.ReasonNoRoom, "Place", "%s", text.Clip(chosen.noRoom, text.MaxEventNote))
	}
	reason, nodes := v1alpha1.ReasonNoPreferredNodes, "no node"
	if len(chosen.roomTerms) > 0 {
		reason, nodes = v1alpha1.ReasonPreferredNodes, "the nodes with room"
	}
	if names := namesOf(chosen.nodes); len(names) > 0 {
		reason, nodes = v1alpha1.ReasonPreferredNodes, strings.Join(names[:min(len(names), maxNodesInEvent)], ", ")
		if more := len(names) - maxNodesInEvent; more > 0 {
			nodes += fmt.Sprintf(" and %d more", more)
		}
	}
	note := text.Clip("Preferred "+nodes+": "+chosen.explanation, text.MaxEventNote)
	p.Events.Eventf(pod, nil, corev1.EventTypeNormal, reason, "Place", "%s", note)
}
