package broker

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// checkShare fails with NotShared unless the claim's namespace may use its JobCache at this moment.
func (b *Broker) checkShare(ctx context.Context, claim brokerapi.Claim) error {
	err := share.Check(ctx, b.Client.Live, claim.Namespace, claim.JobCache)
	if fault.ReasonOf(err) == fault.NotFound {
		return fault.New(fault.NotShared, "%w", err)
	}
	return err
}

// checkShareSoon is checkShare for the calls that repeat while a pod waits. It may notice the end of a share late.
func (b *Broker) checkShareSoon(ctx context.Context, claim brokerapi.Claim) error {
	if share.Check(ctx, b.Client, claim.Namespace, claim.JobCache) == nil {
		return nil
	}
	return b.checkShare(ctx, claim)
}

// quotas lets an agent learn of changes, and of the quotas of pods that it has mounted before a restart.
func (b *Broker) quotas(ctx context.Context, _ string, namespaces []string) (found map[string]amount.Quota, err error) {
	found = map[string]amount.Quota{}
	for _, namespace := range namespaces {
		if found[namespace], err = b.Quotas.Of(ctx, namespace); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// alongside returns the size of each entry of a pod's other volumes, as far as the informer cache knows them.
func (b *Broker) alongside(ctx context.Context, pod *corev1.Pod, podJob content.Job, except string) map[content.Key]int64 {
	sizes := map[content.Key]int64{}
	for _, reference := range job.Caches(pod) {
		if reference == except || !job.Mounts(pod, reference) || share.Check(ctx, b.Client, pod.Namespace, reference) != nil {
			continue
		}
		pinned, err := b.Pinner.Cached(ctx, podJob, reference)
		record := pinned.Record
		if err != nil {
			var jc v1alpha1.JobCache
			owner := job.Resolve(pod.Namespace, reference)
			if b.Client.Get(ctx, owner, &jc) != nil || jc.Status.Revision == "" {
				continue
			}
			if record, err = b.Pinner.Revisions.Load(ctx, owner, jc.Status.Revision); err != nil {
				continue
			}
		}
		for _, item := range record.Prefetchable() { // The others have no size, or take none before the pod starts.
			sizes[item.Key] = item.Size
		}
	}
	return sizes
}
