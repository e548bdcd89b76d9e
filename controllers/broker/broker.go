// Package broker answers agents. It keeps no state, so every replica serves, and it tells
// an agent only about what the pods and prefetches on that agent's own node need.
package broker

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/peers"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/internal/peercert"
)

// Broker serves the calls of package brokerapi.
type Broker struct {
	Client kube.Client
	Pinner *pin.Pinner
	Access *revision.Access
	Events events.EventRecorder
	Lines  *peers.Lines
	// Authority returns what signs the certificates of peers.
	Authority func() (*peercert.Authority, error)
}

type nothing struct{}

func (b *Broker) wanted(ctx context.Context, node string, claim brokerapi.Claim) (nothing, error) {
	_, _, err := b.claimant(ctx, node, claim)
	return nothing{}, err
}

func (b *Broker) assign(ctx context.Context, node string, request brokerapi.AssignmentRequest) (brokerapi.Assignment, error) {
	claim := request.Claim
	pod, podsJob, err := b.claimant(ctx, node, claim)
	if err != nil {
		return brokerapi.Assignment{}, err
	}
	use := pin.Use{Pod: pod.DeepCopy(), Job: podsJob, JobCache: claim.JobCache, Waited: request.Waited}
	pinned, err := b.pinFor(ctx, use, request.Failure)
	if err != nil {
		return brokerapi.Assignment{}, err
	}
	assignment := brokerapi.Assignment{
		Serial: pinned.Serial, Job: pinned.Job, Revision: pinned.Record.Revision(pinned.Serial),
		Committed: pinned.Committed, Remedy: b.Pinner.Remedy(use),
		// A service can move until the moment that a pod of it is mounted.
		MustCommit: !pinned.Committed || len(pinned.Digests) > 0 || b.Pinner.Launchers.IsService(podsJob),
	}
	err = retry.RetryOnConflict(retry.DefaultRetry, func() (err error) {
		if assignment.Delay, err = inject.Align(ctx, b.Client, pod, pinned.Record); apierrors.IsConflict(err) {
			newer, err := b.livePod(ctx, node, claim, needs)
			if err != nil {
				return err
			}
			pod = newer
		}
		return err
	})
	if err == nil && !assignment.MustCommit {
		err = b.give(ctx, use, pinned)
	}
	return assignment, err
}

// pinFor returns the pin for a pod whose volume is not mounted. failure is why its node could not serve an earlier assignment.
func (b *Broker) pinFor(ctx context.Context, use pin.Use, failure *brokerapi.Failure) (pin.Pinned, error) {
	pinned, err := b.Pinner.Pin(ctx, use)
	if pinned.Pin != nil && b.Pinner.Launchers.IsService(use.Job) && (failure != nil || err != nil || pinned.Unreadable != "") {
		// If it once had the volume, as before its node lost the cache, it must not count as running on it.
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

func (b *Broker) commitPin(ctx context.Context, node string, request brokerapi.CommitPinRequest) (nothing, error) {
	pod, podsJob, err := b.claimant(ctx, node, request.Claim)
	if err != nil {
		return nothing{}, err
	}
	pinned, err := b.Pinner.Commit(ctx, podsJob, request.Claim.JobCache, request.Serial, request.Digests)
	if err != nil {
		return nothing{}, err
	}
	return nothing{}, b.give(ctx, pin.Use{Pod: pod, Job: podsJob, JobCache: request.Claim.JobCache}, pinned)
}

// give is the last step before a pod is mounted.
func (b *Broker) give(ctx context.Context, use pin.Use, pinned pin.Pinned) error {
	first, err := b.Pinner.RecordOnPod(ctx, use, pinned.Pin)
	if err == nil && first && pinned.Stale != "" {
		b.Events.Eventf(use.Pod, nil, corev1.EventTypeWarning, string(fault.SourceUnavailable), "Pin",
			"SourceUnavailable: by the staleIfError of JobCache %q, this job has a version that could not be checked: %s", use.JobCache, pinned.Stale)
	}
	return err
}

func (b *Broker) access(ctx context.Context, node string, request brokerapi.AccessRequest) (brokerapi.Access, error) {
	if request.Reading {
		return b.readingAccess(ctx, node, request)
	}
	record, item, err := b.claimed(ctx, node, request)
	if err != nil {
		return brokerapi.Access{}, err
	}
	return b.Access.ForFetch(ctx, record, item)
}

// claimed returns the item that a request names, if a pod or a prefetch on node needs it.
func (b *Broker) claimed(ctx context.Context, node string, request brokerapi.AccessRequest) (*revision.Record, *revision.Item, error) {
	if request.Claim.Pod == "" {
		return b.prefetched(ctx, node, request)
	}
	_, podsJob, err := b.claimant(ctx, node, request.Claim)
	if err != nil {
		return nil, nil, err
	}
	pinned, err := b.Pinner.Live(ctx, podsJob, request.Claim.JobCache)
	if apierrors.IsNotFound(err) {
		return nil, nil, errNotAssigned
	} else if err != nil {
		return nil, nil, err
	}
	i := slices.IndexFunc(pinned.Record.Revision(pinned.Serial).Items, func(item content.Item) bool { return item.Key == request.Key })
	if i < 0 {
		return nil, nil, errNotAssigned
	}
	return pinned.Record, &pinned.Record.Items[i], nil
}

var (
	errEnded       = fault.New(brokerapi.ClaimEnded, "no pod on this node waits for that volume")
	errNotAssigned = fault.New(brokerapi.Superseded, "the job's revision has no such entry")
)

// claimant returns the pod that a claim names, and its job, if the pod is on node and still needs the JobCache.
func (b *Broker) claimant(ctx context.Context, node string, claim brokerapi.Claim) (*corev1.Pod, content.Job, error) {
	pod := &corev1.Pod{}
	err := b.Client.Get(ctx, client.ObjectKey{Namespace: claim.Namespace, Name: claim.Pod}, pod)
	if err != nil || !needs(pod, node, claim) {
		if pod, err = b.livePod(ctx, node, claim, needs); err != nil {
			return nil, content.Job{}, err
		}
	}
	stamped, ok := job.FromPod(pod)
	if _, labelled := pod.Labels[v1alpha1.LabelUse]; ok && labelled {
		return pod, stamped, nil
	}
	// The pod names the volume itself. It never met the webhook, and may carry the stamp of a pod that it was copied from.
	podsJob, err := b.Pinner.Launchers.Identify(ctx, b.Client, pod, job.Caches(pod))
	if err != nil || podsJob.ID == stamped.ID {
		return pod, podsJob, err
	}
	before := pod.DeepCopy()
	job.SetOnPod(pod, podsJob)
	if err := b.Client.Patch(ctx, pod, client.MergeFrom(before)); err != nil {
		return nil, podsJob, fmt.Errorf("labelling the pod with its job: %w", err)
	}
	return pod, podsJob, nil
}

// livePod reads a claim's pod from the API server. matches is needs or uses.
func (b *Broker) livePod(
	ctx context.Context, node string, claim brokerapi.Claim, matches func(*corev1.Pod, string, brokerapi.Claim) bool,
) (*corev1.Pod, error) {
	pod := &corev1.Pod{}
	if err := b.Client.Live.Get(ctx, client.ObjectKey{Namespace: claim.Namespace, Name: claim.Pod}, pod); client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	if !matches(pod, node, claim) {
		return nil, errEnded
	}
	return pod, nil
}

func needs(pod *corev1.Pod, node string, claim brokerapi.Claim) bool {
	return uses(pod, node, claim) && pod.DeletionTimestamp == nil
}

func uses(pod *corev1.Pod, node string, claim brokerapi.Claim) bool {
	return string(pod.UID) == claim.PodUID && pod.Spec.NodeName == node && !job.Finished(pod) && slices.Contains(job.Caches(pod), claim.JobCache)
}
