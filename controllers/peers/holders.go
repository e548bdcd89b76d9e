package peers

import (
	"context"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/content"
)

// Has reports whether a node that is serving its peers has all of an entry.
func (l *Lines) Has(ctx context.Context, key content.Key) bool {
	var list discoveryv1.EndpointSliceList
	_ = l.client.List(ctx, &list, client.UnsafeDisableDeepCopy) // Reading the cache fails only while shutting down.
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, slice := range list.Items {
		for _, endpoint := range slice.Endpoints {
			if l.places[string(key)][ptr.Deref(endpoint.NodeName, "")].whole && ptr.Deref(endpoint.Conditions.Serving, true) {
				return true
			}
		}
	}
	return false
}
