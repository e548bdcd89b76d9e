package broker

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/text"
)

// maxReason and maxNote keep an event within the API server's length limits.
const maxReason, maxNote = 32, 800

// mountedPod returns a pod on node whose volume is mounted, and its job's pin. It accepts a terminating pod, which may
// read until it ends.
func (b *Broker) mountedPod(
	ctx context.Context, node string, claim brokerapi.Claim,
) (*corev1.Pod, pin.Pinned, error) {
	pod, err := b.livePod(ctx, node, claim, uses)
	if err != nil {
		return nil, pin.Pinned{}, err
	}
	if _, hasJob := job.FromPod(pod); !hasJob {
		return nil, pin.Pinned{}, errClaimEnded
	}
	pinned, err := b.pinOfMounted(ctx, pod, claim.JobCache)
	return pod, pinned, err
}

func (b *Broker) pinOfMounted(ctx context.Context, pod *corev1.Pod, jobCache string) (pin.Pinned, error) {
	podJob, _ := job.FromPod(pod)
	pinned, err := b.Pinner.Live(ctx, podJob, jobCache)
	if apierrors.IsNotFound(err) || fault.ReasonOf(err) == fault.SourceChanged { // The pin or its revision was deleted.
		return b.Pinner.Pin(ctx, pin.Use{Pod: pod, Job: podJob, JobCache: jobCache})
	}
	return pinned, err
}

// streamedItem returns the Streaming item that a request names if a pod on node has it mounted, and otherwise nil.
func (b *Broker) streamedItem(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (*revision.Record, *revision.Item) {
	pod, err := b.livePod(ctx, node, request.Claim, uses)
	if err != nil || job.PinCopyOf(pod, request.Claim.JobCache) == nil {
		return nil, nil
	}
	pinned, err := b.pinOfMounted(ctx, pod, request.Claim.JobCache)
	if err != nil {
		return nil, nil
	}
	return pinned.Record, streamingItem(pinned.Record.Items, request.Key)
}

func streamingItem(items []revision.Item, key content.Key) *revision.Item {
	i := slices.IndexFunc(items, func(item revision.Item) bool { return item.Streaming && item.Key == key })
	if i < 0 {
		return nil
	}
	return &items[i]
}

func onDemandItem(items []revision.Item, key content.Key) *revision.Item {
	i := slices.IndexFunc(items, func(item revision.Item) bool { return item.OnDemand && item.Key == key })
	if i < 0 {
		return nil
	}
	return &items[i]
}

// mountedItem returns the on-demand item that a request names, if a pod on node has it mounted.
func (b *Broker) mountedItem(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (*revision.Record, *revision.Item, error) {
	_, pinned, err := b.mountedPod(ctx, node, request.Claim)
	if err != nil {
		return nil, nil, err
	}
	item := cmp.Or(onDemandItem(pinned.Record.Items, request.Key), onDemandItem(pinned.Former, request.Key))
	if item == nil {
		return nil, nil, errNotAssigned
	}
	return pinned.Record, item, nil
}

func (b *Broker) readingAccess(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (brokerapi.Access, error) {
	record, item, err := b.mountedItem(ctx, node, request)
	if err != nil {
		return brokerapi.Access{}, err
	}
	return b.Access.Credentials(ctx, record, item)
}

// readFailed gives a pod an event that says why it got EIO. If a service's bytes are gone from the source, it also
// marks the pin, so that new pods do not start on that revision.
func (b *Broker) readFailed(ctx context.Context, node string, failure brokerapi.ReadFailure) (nothing, error) {
	pod, pinned, err := b.mountedPod(ctx, node, failure.Claim)
	if pod == nil {
		return nothing{}, err
	}
	reason := text.Clip(string(failure.Reason), maxReason)
	b.Events.Eventf(pod, nil, corev1.EventTypeWarning, reason, "Read",
		"%s: a read on this node failed with EIO: JobCache %q: %s",
		reason, failure.Claim.JobCache, text.Clip(failure.Message, maxNote))
	if err != nil {
		return nothing{}, err
	}
	gone := onDemandItem(pinned.Record.Items, failure.Key) != nil && failure.Reason == fault.SourceChanged ||
		streamingItem(pinned.Record.Items, failure.Key) != nil && failure.Reason.Is(fault.MovesJob)
	if gone && b.Pinner.Launchers.IsService(pinned.Job) {
		use := pin.Use{Pod: pod, Job: pinned.Job, JobCache: failure.Claim.JobCache}
		err = b.Pinner.MarkUnreadable(ctx, use, pinned.Serial, failure.Key)
	}
	return nothing{}, err
}

// damaged gives a pod an event that says that the scrub found its files damaged, or has repaired them.
func (b *Broker) damaged(ctx context.Context, node string, damage brokerapi.Damage) (nothing, error) {
	pod, err := b.livePod(ctx, node, damage.Claim, uses)
	if err != nil {
		return nothing{}, err
	}
	kind, reason := corev1.EventTypeWarning, v1alpha1.ReasonCacheDamaged
	if damage.Repaired {
		kind, reason = corev1.EventTypeNormal, v1alpha1.ReasonCacheRepaired
	}
	// The recorder merges events that differ only in their note, so each message gets an action of its own.
	action := "Scrub " + string(content.KeyOf(damage.Claim.JobCache, damage.Message))[:8]
	b.Events.Eventf(pod, nil, kind, reason, action, "%s: JobCache %q on node %s: %s",
		reason, damage.Claim.JobCache, node, text.Clip(damage.Message, maxNote/2))
	return nothing{}, nil
}
