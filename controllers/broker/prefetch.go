package broker

import (
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

var errNotRequested = fault.New(brokerapi.ClaimEnded, "the JobCache does not ask this node to prefetch that entry")

func (b *Broker) prefetch(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (brokerapi.Prefetch, error) {
	record, item, err := b.prefetchItem(ctx, node, request)
	if err != nil {
		return brokerapi.Prefetch{}, err
	}
	quota, err := b.Quotas.Of(ctx, record.Namespace)
	return brokerapi.Prefetch{Entry: item.Entry, Retention: record.Retention, Quota: quota}, err
}

// prefetchItem returns the requested item of a JobCache's current revision, if the JobCache asks node to prefetch it.
func (b *Broker) prefetchItem(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (*revision.Record, *revision.Item, error) {
	record, item, err := b.readPrefetchItem(ctx, b.Client, node, request)
	if err != nil { // The informer cache may be behind the agent.
		record, item, err = b.readPrefetchItem(ctx, b.Client.Live, node, request)
	}
	if apierrors.IsNotFound(err) {
		err = errNotRequested
	}
	return record, item, err
}

func (b *Broker) readPrefetchItem(
	ctx context.Context, from client.Reader, node string, request brokerapi.AccessRequest,
) (*revision.Record, *revision.Item, error) {
	owner := client.ObjectKey{Namespace: request.Claim.Namespace, Name: request.Claim.JobCache}
	var entry v1alpha1.CacheEntry
	name := v1alpha1.CacheEntryName(node, string(request.Key))
	if err := from.Get(ctx, client.ObjectKey{Name: name}, &entry); err != nil {
		return nil, nil, err
	}
	if !slices.Contains(entry.Spec.RequestedBy, v1alpha1.JobCacheReference(owner)) {
		return nil, nil, errNotRequested
	}
	var jc v1alpha1.JobCache
	if err := from.Get(ctx, owner, &jc); err != nil {
		return nil, nil, err
	}
	if jc.Status.Revision == "" {
		return nil, nil, errNotRequested
	}
	record, err := b.Pinner.Revisions.Load(ctx, owner, jc.Status.Revision)
	if err != nil {
		return nil, nil, err
	}
	i := slices.IndexFunc(record.Items, func(item revision.Item) bool { return item.Key == request.Key })
	if i < 0 {
		return nil, nil, errNotRequested
	}
	return record, &record.Items[i], nil
}
