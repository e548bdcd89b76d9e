// Package quota says how much of each node's cache a namespace may hold. The agents enforce it.
package quota

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/amount"
)

// Quotas reads the namespaces' quotas.
type Quotas struct {
	// Cache is the informer cache. A namespace is made well before its first pod reaches a node.
	Cache client.Reader
	// Default is the chart's cache.namespaceQuota.
	Default amount.Quota
}

// Of returns a namespace's quota. The chart refuses an annotation that is no amount; one from before that is ignored.
func (q Quotas) Of(ctx context.Context, namespace string) (amount.Quota, error) {
	var object corev1.Namespace
	if err := q.Cache.Get(ctx, client.ObjectKey{Name: namespace}, &object, client.UnsafeDisableDeepCopy); err != nil {
		return q.Default, client.IgnoreNotFound(err)
	}
	if own := amount.Quota(object.Annotations[v1alpha1.AnnotationQuota]); own != "" && own.Check() == nil {
		return own, nil
	}
	return q.Default, nil
}
