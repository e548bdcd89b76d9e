package identity

import (
	"context"
	"time"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
)

const (
	// lifetime is what the clouds are asked to give a credential. Every AWS role allows it.
	lifetime = time.Hour
	// maxReuse is how long a credential is handed out again, and so how late a change in the cloud's trust is noticed.
	maxReuse = 5 * time.Minute
)

// lease is a credential that expires.
type lease[T any] struct {
	value   T
	expires time.Time
}

type cachedLease struct {
	lease any
	until time.Time
}

// cached returns the account's credential that key names, and calls get unless it has a recent one.
// It is never more than half way through its life, so that a download can use it for a while.
func cached[T any](
	ctx context.Context, r *request, key []string, get func(context.Context) (lease[T], error),
) (lease[T], error) {
	name := string(content.KeyOf(append([]string{string(r.account.Key), r.cloud.name()}, key...)...))
	return kube.SingleFlight(ctx, &r.flights, name, func(ctx context.Context) (lease[T], error) {
		if found, ok := r.leases.Get(name); ok && time.Now().Before(found.(cachedLease).until) {
			return found.(cachedLease).lease.(lease[T]), nil
		}
		fresh, err := get(ctx)
		if err == nil {
			r.leases.Add(name, cachedLease{fresh, time.Now().Add(min(maxReuse, time.Until(fresh.expires)/2))})
		}
		return fresh, err
	})
}
