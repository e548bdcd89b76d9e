package kube

import (
	"context"

	"golang.org/x/sync/singleflight"
)

// SingleFlight runs work once for all concurrent callers with the same key. The work continues when a caller's context
// ends, so a caller with a short deadline can call again and get the result.
func SingleFlight[T any](
	ctx context.Context, group *singleflight.Group, key string, work func(context.Context) (T, error),
) (T, error) {
	detached := context.WithoutCancel(ctx)
	select {
	case result := <-group.DoChan(key, func() (any, error) { return work(detached) }):
		return result.Val.(T), result.Err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}
