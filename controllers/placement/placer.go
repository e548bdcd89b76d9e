// Package placement steers pods towards the nodes that have their data. It adds a preference
// while a pod is gated, and leaves the decision to the scheduler.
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
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/text"
)

const (
	// patience is the longest that a pod waits for its JobCache's first check, or for the leader.
	patience = 3 * time.Second
	// unknownGateWait is how long another controller has to lift its gate before ours goes first.
	unknownGateWait = 3 * time.Second
	// workers mostly wait for the API server. They must outnumber those who create a burst of pods.
	workers    = 64
	minRetry   = 10 * time.Millisecond
	maxRetry   = time.Second
	apiTimeout = 30 * time.Second
)

// Placer lifts each pod's gate, with a preference if it has one to give.
type Placer struct {
	Client    kube.Client
	Pinner    *pin.Pinner
	Revisions *revision.Store
	Access    *revision.Access
	Events    events.EventRecorder

	elected     <-chan struct{}
	fleet       *fleet
	warmths     warmths
	directories directories
}

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Setup starts it on every replica. The leader places pods, since one count of a burst is better than two.
// The others step in when it has stopped lifting gates, as a dead leader's lease outlasts our patience.
func (p *Placer) Setup(mgr manager.Manager) error {
	p.elected, p.fleet = mgr.Elected(), newFleet()
	p.warmths.recent = cache.NewLRUExpireCache(warmthsKept)
	p.directories.access, p.directories.known = p.Access, cache.NewLRUExpireCache(directoriesKept)
	return builder.ControllerManagedBy(mgr).Named("placement").
		WithOptions(controller.Options{
			NeedLeaderElection: new(false), MaxConcurrentReconciles: workers, ReconciliationTimeout: apiTimeout,
			RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](minRetry, maxRetry),
		}).
		Watches(&corev1.Node{}, follow(p.fleet.seeNode, nil)).
		Watches(&storagev1.CSINode{}, follow(p.fleet.seeDrivers, nil)).
		Watches(&corev1.Pod{}, follow(p.fleet.seePod, due)).
		Watches(&corev1.Pod{}, handler.Funcs{UpdateFunc: func(_ context.Context, e event.UpdateEvent, _ queue) {
			if p.leading() {
				countLanding(e.ObjectOld.(*corev1.Pod), e.ObjectNew.(*corev1.Pod))
			}
		}}).
		Complete(p)
}

// follow tells see of each change, and then queues the object if wanted says so.
func follow[T client.Object](see func(object T, exists bool), wanted func(T) bool) handler.EventHandler {
	changed := func(object client.Object, q queue) {
		see(object.(T), true)
		if wanted != nil && wanted(object.(T)) {
			q.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(object)})
		}
	}
	return handler.Funcs{
		CreateFunc: func(_ context.Context, e event.CreateEvent, q queue) { changed(e.Object, q) },
		UpdateFunc: func(_ context.Context, e event.UpdateEvent, q queue) {
			if e.ObjectOld.GetUID() != e.ObjectNew.GetUID() { // replaced while the watch was broken
				see(e.ObjectOld.(T), false)
			}
			changed(e.ObjectNew, q)
		},
		DeleteFunc: func(_ context.Context, e event.DeleteEvent, _ queue) { see(e.Object.(T), false) },
	}
}

func (p *Placer) leading() bool {
	select {
	case <-p.elected:
		return true
	default:
		return false
	}
}

// Reconcile places one pod. It waits by coming back later, so that no JobCache holds up another's pods.
func (p *Placer) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	pod := &corev1.Pod{}
	if err := p.Client.Get(ctx, request.NamespacedName, pod, client.UnsafeDisableDeepCopy); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	started := time.Now()
	waited, waiting := p.fleet.waited(pod.UID)
	if !waiting || !due(pod) {
		return reconcile.Result{}, nil
	}
	if hasUnknownGate(pod) {
		waited -= unknownGateWait
		if waited < 0 {
			return reconcile.Result{RequeueAfter: -waited}, nil
		}
	}
	if neglected := min(waited, p.fleet.quiet()); !p.leading() && neglected < patience {
		return reconcile.Result{RequeueAfter: min(maxRetry, patience-neglected)}, nil
	}
	wanted, unknown := p.demandOf(ctx, pod)
	if errors.Is(unknown, errNotYet) && waited < patience {
		return reconcile.Result{RequeueAfter: min(max(minRetry, waited/2), patience-waited)}, nil
	}
	chosen := p.fleet.reserve(pod, func(nodes map[string]*node) choice {
		if unknown != nil {
			return noPreference(unknown.Error())
		}
		return choose(pod, wanted, nodes)
	})
	// A backlog clears sooner with one write for each pod. A pod that stays gated must not hold room on a node.
	chosen.nominate = chosen.nominate && waited < patience && len(pod.Spec.SchedulingGates) == 1
	chosen, err := p.steer(ctx, pod, chosen)
	if err != nil {
		p.fleet.release(pod.UID)
		return reconcile.Result{}, kube.IgnoreStale(err)
	}
	gateSeconds.Observe((waited + time.Since(started)).Seconds())
	decisions.WithLabelValues(chosen.basis).Inc()
	p.announce(pod, chosen)
	return reconcile.Result{}, nil
}

// steer lifts the gate with as much of a choice as the cluster's policies let through, and returns that much.
func (p *Placer) steer(ctx context.Context, pod *corev1.Pod, chosen choice) (choice, error) {
	version := pod.ResourceVersion
	if chosen.nominate {
		switch nominated, err := nominate(ctx, p.Client, pod, version, chosen.nodes[0].name); {
		case err == nil:
			version = nominated
		case kube.IgnoreStale(err) == nil:
			return chosen, err
		default:
			log.FromContext(ctx).Error(err, "Could not nominate a node")
		}
	}
	err := lift(ctx, p.Client, pod, version, chosen.nodes)
	if len(chosen.nodes) > 0 && (apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)) {
		if withdrawn, err := nominate(ctx, p.Client, pod, version, ""); err == nil {
			version = withdrawn
		}
		return noPreference(fmt.Sprintf("the API server refused the preference: %v", err)), lift(ctx, p.Client, pod, version, nil)
	}
	return chosen, err
}

// namedInEvent keeps an event to one line.
const namedInEvent = 4

func (p *Placer) announce(pod *corev1.Pod, chosen choice) {
	reason, nodes := v1alpha1.ReasonNoPreferredNodes, "no node"
	if names := namesOf(chosen.nodes); len(names) > 0 {
		reason, nodes = v1alpha1.ReasonPreferredNodes, strings.Join(names[:min(len(names), namedInEvent)], ", ")
		if more := len(names) - namedInEvent; more > 0 {
			nodes += fmt.Sprintf(" and %d more", more)
		}
	}
	p.Events.Eventf(pod, nil, corev1.EventTypeNormal, reason, "Place", "%s", text.Clip("Preferred "+nodes+": "+chosen.why, text.MaxEventNote))
}
