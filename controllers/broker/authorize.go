package broker

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/jobcache/jobcache/internal/brokerapi"
)

// commitIfAuthorized lets a job's first pod start only if its credentials may read what the node has for it.
func (b *Broker) commitIfAuthorized(ctx context.Context, node string, request brokerapi.CommitPinRequest) (nothing, error) {
	_, podsJob, err := b.claimant(ctx, node, request.Claim)
	if err != nil {
		return nothing{}, err
	}
	pinned, err := b.Pinner.Cached(ctx, podsJob, request.Claim.JobCache)
	if err != nil || pinned.Serial != request.Serial {
		pinned, err = b.Pinner.Live(ctx, podsJob, request.Claim.JobCache)
	}
	if apierrors.IsNotFound(err) {
		err = errNotAssigned
	}
	if err == nil && !pinned.Committed {
		err = b.Access.Authorize(ctx, pinned.Record)
	}
	if err != nil {
		return nothing{}, err
	}
	return b.commitPin(ctx, node, request)
}
