// Package prefetch keeps chosen nodes filled with a JobCache's current revision, by asking for it in their CacheEntries.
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
	"github.com/jobcache/jobcache/controllers/census"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	// coalesce lets many nodes' news share one pass.
	coalesce = 500 * time.Millisecond
	workers  = 2
	// A pass makes at most maxWrites, so that a JobCache with very many does not keep the others waiting.
	maxWrites, writers = 512, 8
)

// Reconciler makes and withdraws the requests, and keeps the Prefetched condition.
type Reconciler struct {
	Client    kube.Client
	Revisions *revision.Store

	// driverLost holds, by node, when its driver was first seen to be missing.
	driverLost sync.Map
}

// Setup starts it on the leader.
func (r *Reconciler) Setup(mgr manager.Manager) error {
	relabelled := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		before, after := e.ObjectOld.(*corev1.Node), e.ObjectNew.(*corev1.Node)
		return !maps.Equal(before.Labels, after.Labels) || !equality.Semantic.DeepEqual(before.Spec.Taints, after.Spec.Taints)
	}}
	return builder.ControllerManagedBy(mgr).Named("prefetch").
		WithOptions(controller.Options{MaxConcurrentReconciles: workers}).
		For(&v1alpha1.JobCache{}).
		Watches(&v1alpha1.CacheEntry{}, kube.EnqueueAfter(coalesce, requesters),
			builder.WithPredicates(predicate.Or(census.StateChanged, predicate.GenerationChangedPredicate{}))).
		Watches(&corev1.Node{}, kube.EnqueueAfter(coalesce, r.prefetching), builder.WithPredicates(relabelled)).
		Watches(&storagev1.CSINode{}, kube.EnqueueAfter(coalesce, r.prefetching)).
		Complete(r)
}

func requesters(_ context.Context, object client.Object) (all []reconcile.Request) {
	for _, requester := range object.(*v1alpha1.CacheEntry).Spec.RequestedBy {
		all = append(all, reconcile.Request{NamespacedName: client.ObjectKey(requester)})
	}
	return all
}

func (r *Reconciler) prefetching(ctx context.Context, _ client.Object) (all []reconcile.Request) {
	var list v1alpha1.JobCacheList
	_ = r.Client.List(ctx, &list, client.UnsafeDisableDeepCopy) // fails only while shutting down
	for i := range list.Items {
		if list.Items[i].Spec.Prefetch != nil {
			all = append(all, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&list.Items[i])})
		}
	}
	return all
}

// Reconcile looks at one JobCache, which may be gone.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	jc := &v1alpha1.JobCache{}
	if err := r.Client.Get(ctx, request.NamespacedName, jc); client.IgnoreNotFound(err) != nil {
		return reconcile.Result{}, err
	}
	asked, err := requestsOf(ctx, r.Client, request.NamespacedName)
	if err != nil {
		return reconcile.Result{}, err
	}
	var next plan
	var changed bool
	switch {
	case jc.Spec.Prefetch == nil:
		next, changed = makePlan(nil, nil, asked), meta.RemoveStatusCondition(&jc.Status.Conditions, v1alpha1.ConditionPrefetched)
	case jc.Status.ObservedGeneration != jc.Generation:
		return reconcile.Result{}, nil // its check will bring it back
	default:
		var condition metav1.Condition
		if next, condition, err = r.plan(ctx, jc, asked); err != nil {
			return reconcile.Result{}, client.IgnoreNotFound(err) // so will that of a lost revision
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

func (r *Reconciler) plan(ctx context.Context, jc *v1alpha1.JobCache, asked requests) (plan, metav1.Condition, error) {
	// A resolved JobCache's TooLarge may be true of one node alone.
	ready := meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
	if ready != nil && ready.Status != metav1.ConditionTrue && (ready.Reason != string(fault.TooLarge) || !revision.Resolved(jc)) {
		return halt(asked), notPrefetched(ready.Reason, ready.Message), nil
	}
	owner, spec := client.ObjectKeyFromObject(jc), jc.Spec.Prefetch
	record, err := r.Revisions.Load(ctx, owner, jc.Status.Revision)
	if err != nil {
		return plan{}, metav1.Condition{}, err
	}
	nodes, err := r.eligible(ctx, spec, asked)
	if fault.ReasonOf(err) == fault.InvalidSpec {
		return halt(asked), notPrefetched(string(fault.InvalidSpec), err.Error()), nil
	} else if err != nil {
		return plan{}, metav1.Condition{}, err
	}
	items, least := record.Prefetchable(), 1
	if spec.NodeCount != nil {
		least = int(*spec.NodeCount)
		warmth, err := census.Take(ctx, r.Client, items)
		if err != nil {
			return plan{}, metav1.Condition{}, err
		}
		nodes = choose(nodes, least, owner, asked, func(node string) int64 { return readyBytes(items, warmth.Nodes[node]) })
	}
	next := makePlan(nodes, items, asked)
	condition := next.condition(record.ID, least)
	if i := slices.IndexFunc(record.Items, func(item revision.Item) bool { return item.Unversioned() }); i >= 0 && condition.Status == metav1.ConditionTrue {
		condition = notPrefetched(v1alpha1.ReasonUnversioned, fmt.Sprintf(
			"item %q has no version, so each job fetches it anew; give it a sha256 to have it prefetched", record.Items[i].Name))
	}
	return next, condition, nil
}

func readyBytes(items []content.Item, states []census.State) (bytes int64) {
	for i, state := range states {
		if state == census.Ready {
			bytes += max(items[i].Size, 1)
		}
	}
	return bytes
}

func (r *Reconciler) apply(ctx context.Context, owner client.ObjectKey, p plan) (reconcile.Result, error) {
	if len(p.request)+len(p.withdraw) == 0 {
		if p.chosen > 0 { // no event marks the end of a node's grace
			return reconcile.Result{RequeueAfter: agentGrace}, nil
		}
		return reconcile.Result{}, nil
	}
	unlessRaced := func(err error) error {
		if apierrors.IsAlreadyExists(err) {
			return nil
		}
		return kube.IgnoreStale(err)
	}
	var group errgroup.Group
	group.SetLimit(writers)
	for _, w := range p.request[:min(len(p.request), maxWrites)] {
		group.Go(func() error { return unlessRaced(request(ctx, r.Client, owner, w.node, w.entry)) })
	}
	for _, object := range p.withdraw[:min(len(p.withdraw), maxWrites)] {
		group.Go(func() error { return unlessRaced(withdraw(ctx, r.Client, owner, object)) })
	}
	if err := group.Wait(); err != nil {
		return reconcile.Result{}, err
	}
	// Another pass makes the writes that were raced, or left over.
	return reconcile.Result{RequeueAfter: coalesce}, nil
}
