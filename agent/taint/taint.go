// Package taint lifts the start-up taint from the agent's node.
package taint

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// Setup removes the taint whenever the node has it, once registered is closed. The manager's cache must hold only this node.
func Setup(mgr manager.Manager, registered <-chan struct{}) error {
	c := mgr.GetClient()
	return builder.ControllerManagedBy(mgr).Named("taint").For(&corev1.Node{}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			select {
			case <-registered:
				return reconcile.Result{}, remove(ctx, c, request.NamespacedName)
			case <-ctx.Done():
				return reconcile.Result{}, nil
			}
		}))
}

func remove(ctx context.Context, c client.Client, key client.ObjectKey) error {
	node := &corev1.Node{}
	if err := c.Get(ctx, key, node); err != nil {
		return client.IgnoreNotFound(err)
	}
	before := node.DeepCopy()
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Key == v1alpha1.TaintAgentNotReady || taint.Key == v1alpha1.TaintAgentNotReadyForAutoscaler
	})
	if len(node.Spec.Taints) == len(before.Spec.Taints) {
		return nil
	}
	// A patch replaces the whole list, so it must not be based on an old one.
	return c.Patch(ctx, node, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
}
