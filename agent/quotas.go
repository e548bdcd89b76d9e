package agent

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/brokerclient"
	"github.com/jobcache/jobcache/agent/store"
)

const quotaInterval = 30 * time.Second

// refreshQuotas keeps the quotas of the node's tenants current until ctx ends. A new pod or prefetch brings its own, so
// this is for the pages and prefetches that are already there.
func refreshQuotas(ctx context.Context, cache *store.Store, broker *brokerclient.Client) {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		namespaces := cache.Namespaces()
		if len(namespaces) == 0 {
			return
		}
		quotas, err := broker.Quotas(ctx, namespaces)
		if err != nil {
			log.FromContext(ctx).V(2).Info("Could not refresh the quotas", "error", err)
		}
		for namespace, quota := range quotas {
			cache.SetQuota(namespace, quota)
		}
	}, quotaInterval, 0.1, true)
}
