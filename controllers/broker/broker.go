// Package broker answers the agents' calls. It keeps no state, so every replica can serve. It tells an agent only about
// what the pods and prefetches on that agent's own node need.
package broker

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/peers"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/quota"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/peercert"
)

// Broker serves the calls of package brokerapi.
type Broker struct {
	Client   kube.Client
	Pinner   *pin.Pinner
	Access   *revision.Access
	Events   events.EventRecorder
	Tracker  *peers.Tracker
	Quotas   quota.Quotas
	Runtimes inject.Runtimes
	// Authority returns the certificate authority for peers.
	Authority func() (*peercert.Authority, error)
}

type nothing struct{}

func (b *Broker) wanted(ctx context.Context, node string, claim brokerapi.Claim) (nothing, error) {
	if _, _, err := b.waitingPod(ctx, node, claim); err != nil {
		return nothing{}, err
	}
	return nothing{}, b.checkShareSoon(ctx, claim)
}

// assign returns the revision that a pod gets, and pins the pod's job if it has no pin yet.
func (b *Broker) assign(
	ctx context.Context, node string, request brokerapi.AssignmentRequest,
) (brokerapi.Assignment, error) {
	claim := request.Claim
	pod, podJob, err := b.waitingPod(ctx, node, claim)
	if err != nil {
		return brokerapi.Assignment{}, err
	}
	if err := b.checkShare(ctx, claim); err != nil {
		return brokerapi.Assignment{}, err
	}
	use := pin.Use{Pod: pod, Job: podJob, JobCache: claim.JobCache, Waited: request.Waited}
	pinned, err := b.pinFor(ctx, use, request.Failure)
	if err != nil {
		return brokerapi.Assignment{}, err
	}
	inHubCache := func(item revision.Item) bool { return item.Hub.Repository != "" }
	if !request.HubCache && slices.ContainsFunc(pinned.Record.Items, inHubCache) {
		return brokerapi.Assignment{}, errNoHubCache
	}
	assignment := brokerapi.Assignment{
		Serial: pinned.Serial, Job: pinned.Job, Revision: pinned.Record.Revision(pinned.Serial),
		Committed: pinned.Committed, Remedy: b.Pinner.Remedy(use), UserNamespace: !ptr.Deref(pod.Spec.HostUsers, true),
		// A service's pin can move until the moment that one of its pods is mounted, and a share can end until then.
		MustCommit: !pinned.Committed || len(pinned.Digests) > 0 || b.Pinner.Launchers.IsService(podJob) ||
			job.IsShared(claim.JobCache),
	}
	if assignment.Quota, err = b.Quotas.Of(ctx, claim.Namespace); err != nil {
		return brokerapi.Assignment{}, err
	}
	if assignment.Quota.Limits() {
		assignment.Alongside = b.alongside(ctx, pod, podJob, claim.JobCache)
	}
	assignment.Delay, err = b.alignEnvironment(ctx, node, claim, pinned.Record)
	if err == nil && !assignment.MustCommit {
		err = b.recordOnPod(ctx, use, pinned)
	}
	return assignment, err
}

// alignEnvironment makes a pod's environment agree with a record, and returns how long the mount must then wait.
// It reads the pod from the API server. A cached copy may lack an earlier correction, and if it happened to agree with
// the record, the pod would keep the environment of a revision that its job has left.
func (b *Broker) alignEnvironment(
	ctx context.Context, node string, claim brokerapi.Claim, record *revision.Record,
) (delay time.Duration, err error) {
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		pod, err := b.livePod(ctx, node, claim, needs)
		if err != nil {
			return err
		}
		delay, err = inject.Align(ctx, b.Client, pod, record, b.Runtimes)
		return err
	})
	return delay, err
}

// pinFor returns the pin for a pod whose volume is not mounted yet. If failure is set, it says why the pod's node could
// not get an earlier assignment's items, and the pin may move.
func (b *Broker) pinFor(ctx context.Context, use pin.Use, failure *brokerapi.Failure) (pin.Pinned, error) {
	pinned, err := b.Pinner.Pin(ctx, use)
	isService := b.Pinner.Launchers.IsService(use.Job)
	if pinned.Pin != nil && isService && (failure != nil || err != nil || pinned.Unreadable != "") {
		// The pod may have had the volume before, for example until its node lost the cache. Its copy of the pin would
		// make it count as running on this revision, and keep the service from moving.
		if err := b.Pinner.RemoveFromPod(ctx, use); err != nil {
			return pinned, err
		}
	}
	if err == nil && failure != nil {
		pinned, err = b.Pinner.MoveAfterFailure(ctx, use, pinned, *failure)
	}
	if err == nil && pinned.Unreadable != "" {
		pinned, err = b.Pinner.RecheckUnreadable(ctx, use, pinned)
	}
	return pinned, err
}

// commitPin commits the job's pin, just before a pod's volume is mounted. The job's first pod may start only if its
// credentials can read what the node has cached for it.
func (b *Broker) commitPin(ctx context.Context, node string, request brokerapi.CommitPinRequest) (nothing, error) {
	pod, podJob, err := b.waitingPod(ctx, node, request.Claim)
	if err != nil {
		return nothing{}, err
	}
	jobCache := request.Claim.JobCache
	if err := b.checkShare(ctx, request.Claim); err != nil {
		return nothing{}, err
	}
	pinned, err := b.Pinner.Cached(ctx, podJob, jobCache)
	if err != nil || pinned.Serial != request.Serial {
		pinned, err = b.Pinner.Live(ctx, podJob, jobCache)
	}
	if apierrors.IsNotFound(err) {
		return nothing{}, errNotAssigned
	} else if err != nil {
		return nothing{}, err
	}
	if !pinned.Committed {
		if err := b.Access.Authorize(ctx, pinned.Record); err != nil {
			return nothing{}, err
		}
	}
	pinned, err = b.Pinner.Commit(ctx, podJob, jobCache, request.Serial, request.Digests)
	if err != nil {
		return nothing{}, err
	}
	return nothing{}, b.recordOnPod(ctx, pin.Use{Pod: pod, Job: podJob, JobCache: jobCache}, pinned)
}

// recordOnPod writes a copy of the pin on the pod. It is the last step before the pod's volume is mounted.
func (b *Broker) recordOnPod(ctx context.Context, use pin.Use, pinned pin.Pinned) error {
	first, err := b.Pinner.RecordOnPod(ctx, use, pinned.Pin)
	if err == nil && first && pinned.Stale != "" {
		b.Events.Eventf(use.Pod, nil, corev1.EventTypeWarning, string(fault.SourceUnavailable), "Pin",
			"SourceUnavailable: by the staleIfError of JobCache %q, this job has a version that could not be checked: %s",
			use.JobCache, pinned.Stale)
	}
	return err
}

// access returns the URI, credentials and listing with which an agent fetches an entry.
func (b *Broker) access(ctx context.Context, node string, request brokerapi.AccessRequest) (brokerapi.Access, error) {
	if request.Reading {
		return b.readingAccess(ctx, node, request)
	}
	record, item, err := b.requestedItem(ctx, node, request)
	if err != nil {
		return brokerapi.Access{}, err
	}
	access, err := b.Access.ForFetch(ctx, record, item)
	// An agent of an earlier release ignores ListingDigest, and would take the missing listing for the real one.
	if err == nil && access.ListingDigest != "" && !request.Streams {
		return brokerapi.Access{}, errAgentTooOld
	}
	return access, err
}

// requestedItem returns the item that a request names, if a pod or a prefetch on node needs it.
func (b *Broker) requestedItem(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (*revision.Record, *revision.Item, error) {
	if request.Claim.Pod == "" {
		return b.prefetchItem(ctx, node, request)
	}
	record, item, err := b.awaitedItem(ctx, node, request)
	if brokerapi.Withdrawn(err) || fault.ReasonOf(err) == fault.SourceChanged {
		// A running pod reads on while it terminates, and after its pin was deleted.
		if record, item := b.streamedItem(ctx, node, request); item != nil {
			return record, item, nil
		}
	}
	return record, item, err
}

// awaitedItem returns the item that a request names, if it is of the revision of a pod that is not being deleted.
func (b *Broker) awaitedItem(
	ctx context.Context, node string, request brokerapi.AccessRequest,
) (*revision.Record, *revision.Item, error) {
	pod, podJob, err := b.waitingPod(ctx, node, request.Claim)
	if err != nil {
		return nil, nil, err
	}
	mounted := job.PinCopyOf(pod, request.Claim.JobCache) != nil
	if !mounted && fault.ReasonOf(b.checkShareSoon(ctx, request.Claim)) == fault.NotShared {
		return nil, nil, errNotAssigned
	}
	pinned, err := b.Pinner.Live(ctx, podJob, request.Claim.JobCache)
	if apierrors.IsNotFound(err) {
		return nil, nil, errNotAssigned
	} else if err != nil {
		return nil, nil, err
	}
	items := pinned.Record.Revision(pinned.Serial).Items
	i := slices.IndexFunc(items, func(item content.Item) bool { return item.Key == request.Key })
	if i < 0 {
		return nil, nil, errNotAssigned
	}
	return pinned.Record, &pinned.Record.Items[i], nil
}

var (
	errClaimEnded  = fault.New(brokerapi.ClaimEnded, "no pod on this node waits for that volume")
	errNotAssigned = fault.New(brokerapi.Superseded, "the job's revision has no such entry")
	errAgentTooOld = fault.New(fault.SourceUnavailable,
		"this node's agent is too old for so large a directory: wait for its upgrade")
	errNoHubCache = fault.New(fault.SourceUnavailable, "this node's agent is too old for hubCache: wait for its upgrade")
)

// waitingPod returns the pod that a claim names, and its job, if the pod is on node and still needs the JobCache.
func (b *Broker) waitingPod(
	ctx context.Context, node string, claim brokerapi.Claim,
) (*corev1.Pod, content.Job, error) {
	pod := &corev1.Pod{}
	err := b.Client.Get(ctx, client.ObjectKey{Namespace: claim.Namespace, Name: claim.Pod}, pod)
	if err != nil || !needs(pod, node, claim) {
		pod, err = b.livePod(ctx, node, claim, needs) // The informer cache may be behind the agent.
		if err != nil {
			return nil, content.Job{}, err
		}
	}
	recorded, ok := job.FromPod(pod)
	if _, labelled := pod.Labels[v1alpha1.LabelUse]; ok && labelled {
		return pod, recorded, nil
	}
	// The pod declares the CSI volume itself, so it never went through the webhook. If it has job labels, they may have
	// been copied from another pod.
	podJob, err := b.Pinner.Launchers.Identify(ctx, b.Client, pod, job.Caches(pod))
	if err != nil || podJob.ID == recorded.ID {
		return pod, podJob, err
	}
	before := pod.DeepCopy()
	job.SetOnPod(pod, podJob)
	if err := b.Client.Patch(ctx, pod, client.MergeFrom(before)); err != nil {
		return nil, podJob, fmt.Errorf("labelling the pod with its job: %w", err)
	}
	return pod, podJob, nil
}

// livePod reads a claim's pod from the API server. It fails with ClaimEnded unless the pod matches.
func (b *Broker) livePod(
	ctx context.Context, node string, claim brokerapi.Claim, matches func(*corev1.Pod, string, brokerapi.Claim) bool,
) (*corev1.Pod, error) {
	pod := &corev1.Pod{}
	err := b.Client.Live.Get(ctx, client.ObjectKey{Namespace: claim.Namespace, Name: claim.Pod}, pod)
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	if !matches(pod, node, claim) {
		return nil, errClaimEnded
	}
	return pod, nil
}

// needs reports whether a pod uses the claim's JobCache on node, and is not being deleted.
func needs(pod *corev1.Pod, node string, claim brokerapi.Claim) bool {
	return uses(pod, node, claim) && pod.DeletionTimestamp == nil
}

// uses reports whether a pod is the claim's, is on node, has not finished, and has a volume of the claim's JobCache.
func uses(pod *corev1.Pod, node string, claim brokerapi.Claim) bool {
	return string(pod.UID) == claim.PodUID && pod.Spec.NodeName == node && !job.Finished(pod) &&
		slices.Contains(job.Caches(pod), claim.JobCache)
}
