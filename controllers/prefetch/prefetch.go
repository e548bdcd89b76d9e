// Package prefetch keeps a JobCache's current revision on the nodes that its spec.prefetch selects. It asks a node for
// an item by adding the JobCache to spec.requestedBy of that node's CacheEntry.
package prefetch

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/inventory"
)

const (
	// batchDelay lets changes on many nodes share one reconcile.
	batchDelay = 500 * time.Millisecond
	workers    = 2
	// maxWrites bounds one reconcile's writes, so that a JobCache with many nodes and items does not delay the others.
	maxWrites        = 512
	concurrentWrites = 8
)

// Reconciler adds and withdraws prefetch requests, and maintains the Prefetched condition.
type Reconciler struct {
	Client    kube.Client
	Revisions *revision.Store

	// driverLost maps a node's name to the time when its CSI driver was first seen to be missing.
	driverLost sync.Map
}

// Setup adds the controller to mgr. It runs on the leader.
func (r *Reconciler) Setup(mgr manager.Manager) error {
	relabelled := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		before, after := e.ObjectOld.(*corev1.Node), e.ObjectNew.(*corev1.Node)
		return !maps.Equal(before.Labels, after.Labels) ||
			!equality.Semantic.DeepEqual(before.Spec.Taints, after.Spec.Taints)
	}}
	return builder.ControllerManagedBy(mgr).Named("prefetch").
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		For(&v1alpha1.JobCache{}).
		Watches(&v1alpha1.CacheEntry{}, kube.EnqueueAfter(batchDelay, requestersOf),
			builder.WithPredicates(predicate.Or(inventory.StateChanged, predicate.GenerationChangedPredicate{}))).
		Watches(&corev1.Node{}, kube.EnqueueAfter(batchDelay, r.jobCachesWithPrefetch), builder.WithPredicates(relabelled)).
		Watches(&storagev1.CSINode{}, kube.EnqueueAfter(batchDelay, r.jobCachesWithPrefetch)).
		Complete(r)
}

func requestersOf(_ context.Context, object client.Object) (all []reconcile.Request) {
	for _, requester := range object.(*v1alpha1.CacheEntry).Spec.RequestedBy {
		all = append(all, reconcile.Request{NamespacedName: client.ObjectKey(requester)})
	}
	return all
}

func (r *Reconciler) jobCachesWithPrefetch(ctx context.Context, _ client.Object) (all []reconcile.Request) {
	var list v1alpha1.JobCacheList
	// Reading the informer cache fails only during shutdown.
	_ = r.Client.List(ctx, &list, client.UnsafeDisableDeepCopy)
	for i := range list.Items {
		if list.Items[i].Spec.Prefetch != nil {
			all = append(all, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&list.Items[i])})
		}
	}
	return all
}

// Reconcile updates the requests of one JobCache. If the JobCache was deleted, it withdraws them all.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	jc := &v1alpha1.JobCache{}
	if err := r.Client.Get(ctx, request.NamespacedName, jc); client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	existing, err := requestsOf(ctx, r.Client, request.NamespacedName)
	if err != nil {
		return reconcile.Result{}, err
	}
	var next plan
	var changed bool
	switch {
	case jc.Spec.Prefetch == nil:
		next = makePlan(nil, nil, existing)
		changed = meta.RemoveStatusCondition(&jc.Status.Conditions, v1alpha1.ConditionPrefetched)
	case jc.Status.ObservedGeneration != jc.Generation:
		// The check of the new spec will write the status, which causes another reconcile.
		return reconcile.Result{}, nil
	default:
		var condition metav1.Condition
		if next, condition, err = r.plan(ctx, jc, existing); err != nil {
			// If the revision was deleted, the check that recreates it causes another reconcile.
			return reconcile.Result{}, client.IgnoreNotFound(err)
		}
		condition.ObservedGeneration = jc.Generation
		changed = meta.SetStatusCondition(&jc.Status.Conditions, condition)
	}
	if changed {
		if err := kube.IgnoreStale(r.Client.Status().Update(ctx, jc)); err != nil {
			return reconcile.Result{}, err
		}
	}
	return r.apply(ctx, request.NamespacedName, next)
}

func (r *Reconciler) plan(
	ctx context.Context, jc *v1alpha1.JobCache, existing requests,
) (plan, metav1.Condition, error) {
	// TooLarge does not stop the prefetch of a resolved JobCache, because the item may be too large for only one node.
	ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
	if ready != nil && ready.Status != metav1.ConditionTrue &&
		(ready.Reason != string(fault.TooLarge) || !revision.Resolved(jc)) {
		return planOnError(existing), notPrefetched(ready.Reason, ready.Message), nil
	}
	owner, spec := client.ObjectKeyFromObject(jc), jc.Spec.Prefetch
	record, err := r.Revisions.Load(ctx, owner, jc.Status.Revision)
	if err != nil {
		return plan{}, metav1.Condition{}, err
	}
	nodes, err := r.eligible(ctx, spec, existing)
	if fault.ReasonOf(err) == fault.InvalidSpec {
		return planOnError(existing), notPrefetched(string(fault.InvalidSpec), err.Error()), nil
	} else if err != nil {
		return plan{}, metav1.Condition{}, err
	}
	items, minNodes := record.Prefetchable(), 1
	if spec.NodeCount != nil {
		minNodes = int(*spec.NodeCount)
		cached, err := inventory.Collect(ctx, r.Client, items)
		if err != nil {
			return plan{}, metav1.Condition{}, err
		}
		nodes = choose(nodes, minNodes, owner, existing, func(node string) int64 {
			return readyBytes(items, cached.Nodes[node])
		})
	}
	next := makePlan(nodes, items, existing)
	condition := next.condition(record.ID, minNodes)
	i := slices.IndexFunc(record.Items, func(item revision.Item) bool { return item.Unversioned() })
	if i >= 0 && condition.Status == metav1.ConditionTrue {
		condition = notPrefetched(v1alpha1.ReasonUnversioned, fmt.Sprintf(
			"item %q has no version, so each job fetches it again; give it a sha256 to have it prefetched",
			record.Items[i].Name))
	}
	return next, condition, nil
}

func readyBytes(items []content.Item, states []inventory.State) (bytes int64) {
	for i, state := range states {
		if state == inventory.Ready {
			bytes += max(items[i].Size, 1)
		}
	}
	return bytes
}

func (r *Reconciler) apply(ctx context.Context, owner client.ObjectKey, p plan) (reconcile.Result, error) {
	if len(p.request)+len(p.withdraw) == 0 {
		if p.chosen > 0 {
			// No event fires when a node's agentGrace ends.
			return reconcile.Result{RequeueAfter: agentGrace}, nil
		}
		return reconcile.Result{}, nil
	}
	ignoreRace := func(err error) error {
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return kube.IgnoreStale(err)
	}
	var group errgroup.Group
	group.SetLimit(concurrentWrites)
	for _, w := range p.request[:min(len(p.request), maxWrites)] {
		group.Go(func() error { return ignoreRace(request(ctx, r.Client, owner, w.node, w.entry)) })
	}
	for _, object := range p.withdraw[:min(len(p.withdraw), maxWrites)] {
		group.Go(func() error { return ignoreRace(withdraw(ctx, r.Client, owner, object)) })
	}
	if err := group.Wait(); err != nil {
		return reconcile.Result{}, err
	}
	// Another reconcile makes the writes that lost a race or were over maxWrites.
	return reconcile.Result{RequeueAfter: batchDelay}, nil
}
