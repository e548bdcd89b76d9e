package pin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// peerWaitLimit is how long a service waits to get its pinned items from other nodes before it moves. The wait must
// end, because the other node's copy may be damaged or unreachable.
const peerWaitLimit = 2 * time.Minute

// MoveAfterFailure is called when a pod's node has failed to get the pinned items. It moves the job to the current
// revision in two cases: the pin is not committed yet, so no pod has seen any bytes; or the job is a service whose
// pinned bytes are gone and which is allowed to move.
func (p *Pinner) MoveAfterFailure(
	ctx context.Context, u Use, pinned Pinned, failure brokerapi.Failure,
) (Pinned, error) {
	switch {
	case pinned.Serial != failure.Serial:
		return pinned, nil
	case !pinned.Committed:
		return p.moveUncommitted(ctx, u, pinned, failure.Reason)
	case p.Launchers.IsService(u.Job) && failure.Reason.Is(fault.MovesJob):
		return p.moveService(ctx, u, pinned)
	}
	return pinned, nil
}

func (p *Pinner) moveUncommitted(ctx context.Context, u Use, pinned Pinned, reason fault.Reason) (Pinned, error) {
	return kube.SingleFlight(ctx, &p.flights, pinned.Serial, func(ctx context.Context) (Pinned, error) {
		current := p.Checker.Recent(ctx, u.owner(), u.Waited)
		switch {
		case current.Err != nil && reason.Is(fault.NodeOnly):
			return pinned, nil // There is no newer revision to move to, and a retry may still get the pinned bytes.
		case current.Err != nil:
			return Pinned{}, current.Err
		case !pinned.differsFrom(current.Record, reason):
			return pinned, nil
		}
		mayMove := func(latest *Pin) (bool, error) { return !latest.Committed, nil }
		return p.move(ctx, u, pinned.Serial, current, mayMove)
	})
}

// differsFrom reports whether pinning to current would give different bytes. An unversioned item can change while the
// revision's id stays the same.
func (p *Pin) differsFrom(current *revision.Record, reason fault.Reason) bool {
	return current.ID != p.Revision || len(p.Digests) > 0 && reason == fault.SourceChanged
}

// moveService moves a service that has no running pod, unless it was rolled back or a peer still has its items.
func (p *Pinner) moveService(ctx context.Context, u Use, pinned Pinned) (Pinned, error) {
	relatedPods, err := p.relatedPods(ctx, u)
	if err != nil || slices.ContainsFunc(relatedPods, func(pod corev1.Pod) bool {
		// The copy counts, not the phase: a pod whose node has lost its cache is still Running, but has no volume.
		return pod.UID != u.Pod.UID && !job.Finished(&pod) && job.PinCopyOf(&pod, u.JobCache) != nil
	}) {
		return pinned, err // The informer cache shows a pod that blocks the move, so the source need not be checked.
	}
	return kube.SingleFlight(ctx, &p.flights, pinned.Serial+" service", func(ctx context.Context) (Pinned, error) {
		current := p.Checker.Recent(ctx, u.owner(), u.Waited)
		if current.Record == nil || !pinned.differsFrom(current.Record, fault.SourceChanged) {
			return pinned, nil
		}
		if u.Waited < peerWaitLimit && p.availableFromPeers(ctx, pinned, current.Record) {
			return pinned, nil
		}
		mayMove := func(latest *Pin) (bool, error) { return p.serviceMayMove(ctx, u, latest) }
		return p.move(ctx, u, pinned.Serial, current, mayMove)
	})
}

// availableFromPeers reports whether some pinned items are gone from the source, and peers have all of those.
func (p *Pinner) availableFromPeers(ctx context.Context, pinned Pinned, current *revision.Record) bool {
	if pinned.Record == nil || pinned.Unreadable != "" {
		return false
	}
	held := false
	for _, item := range pinned.Record.Items {
		if item.OnDemand || item.Unversioned() || hasKey(current, item.Key) {
			continue
		}
		if !p.PeerHas(ctx, item.Key) {
			return false
		}
		held = true
	}
	return held
}

func hasKey(record *revision.Record, key content.Key) bool {
	return slices.ContainsFunc(record.Items, func(item revision.Item) bool { return item.Key == key })
}

// serviceMayMove reports whether a service was not rolled back and has no pod on the pinned revision. It reads from the
// API server, because a pod that the informer cache has not seen yet may be starting on that revision.
func (p *Pinner) serviceMayMove(ctx context.Context, u Use, pin *Pin) (bool, error) {
	for _, owner := range pin.AllOwners() {
		if rollback, err := owner.IsRollback(ctx, p.Client.Live, u.Job.Namespace); rollback || err != nil {
			return false, err
		}
	}
	var pods corev1.PodList
	err := p.Client.Live.List(ctx, &pods, client.InNamespace(u.Job.Namespace),
		client.MatchingLabels{v1alpha1.LabelJobID: u.Job.ID})
	return err == nil && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool {
		running := slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses),
			func(container corev1.ContainerStatus) bool { return container.State.Running != nil })
		given := running && job.Mounts(&pod, u.JobCache) || job.PinCopyOf(&pod, u.JobCache) != nil
		return given && !job.Finished(&pod)
	}), err
}

// move changes the pin to the revision that a check found, if the pin still has this serial and mayMove agrees.
func (p *Pinner) move(
	ctx context.Context, u Use, serial string, current revision.Outcome, mayMove func(*Pin) (bool, error),
) (Pinned, error) {
	return retryOnWriteRace(func() (Pinned, error) {
		pin, err := p.readPin(ctx, p.Client.Live, u.Job, u.JobCache)
		if err != nil {
			return Pinned{}, err
		}
		allowed := pin.Serial == serial
		if allowed {
			allowed, err = mayMove(pin)
		}
		if err != nil {
			return Pinned{}, err
		} else if !allowed {
			return p.withRecord(ctx, pin)
		}
		before, committed := pin.Revision, pin.Committed
		pinned, err := p.setRevision(ctx, pin, current)
		if err == nil && committed {
			p.Events.Eventf(u.Pod, nil, corev1.EventTypeWarning, string(fault.SourceChanged), "Pin",
				"SourceChanged: revision %s of JobCache %q is no longer available and no pod is running on it, "+
					"so %s %s moves on to %s",
				before, u.JobCache, u.Job.Kind, u.Job.Name, pinned.Revision)
		}
		return pinned, err
	})
}

// MarkUnreadable records that the source no longer has one of a service's OnDemand or Streaming items. The service's next pod then
// waits or moves the service, instead of starting and failing on its first read.
func (p *Pinner) MarkUnreadable(ctx context.Context, u Use, serial string, key content.Key) error {
	_, err := retryOnWriteRace(func() (Pinned, error) {
		pin, err := p.readPin(ctx, p.Client.Live, u.Job, u.JobCache)
		if err != nil || pin.Serial != serial || pin.Unreadable == key {
			return Pinned{}, err
		}
		pin.Unreadable = key
		return Pinned{}, pin.write(ctx, p.Client)
	})
	return err
}

// RecheckUnreadable is called for a new pod of a service whose pin has an unreadable item. It returns an error until
// the source has the item again, some node has all of it, or the service has moved.
func (p *Pinner) RecheckUnreadable(ctx context.Context, u Use, pinned Pinned) (Pinned, error) {
	current := p.Checker.Recent(ctx, u.owner(), u.Waited)
	if current.Record == nil {
		return pinned, nil // The check failed, and the node may have the pages cached.
	}
	streamed := pinned.Record != nil && slices.ContainsFunc(pinned.Record.Items, func(item revision.Item) bool {
		return item.Streaming && item.Key == pinned.Unreadable
	})
	if hasKey(current.Record, pinned.Unreadable) || streamed && p.PeerHas(ctx, pinned.Unreadable) {
		return pinned, p.MarkUnreadable(ctx, u, pinned.Serial, "")
	}
	latest, err := p.moveService(ctx, u, pinned)
	if err == nil && latest.Unreadable != "" {
		i := slices.IndexFunc(latest.Record.Items, func(item revision.Item) bool { return item.Key == latest.Unreadable })
		err = p.unrecoverable(u, "item %q: the source no longer has the version of revision %s",
			latest.Record.Items[i].Name, latest.Revision)
	}
	return latest, err
}

// Remedy returns advice on how to move a service whose pinned bytes are gone. It returns "" for other jobs.
func (p *Pinner) Remedy(u Use) string {
	if !p.Launchers.IsService(u.Job) {
		return ""
	}
	how := "by changing its pod template"
	deployment, hashed := strings.CutSuffix(u.Job.Name, "-"+u.Pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey])
	switch {
	case u.Job.Kind == "ReplicaSet" && hashed:
		how = fmt.Sprintf("with `kubectl rollout restart deployment/%s`", deployment)
	case u.Job.Kind == "DaemonSet":
		how = fmt.Sprintf("with `kubectl rollout restart daemonset/%s`", u.Job.Name)
	case u.Job.Kind == "StatefulSet": // A StatefulSet's rollout does not replace a pod that has never been ready.
		how = fmt.Sprintf("with `kubectl rollout restart statefulset/%s`, and then delete this pod", u.Job.Name)
	}
	return fmt.Sprintf("%s %s keeps its revision while any of its pods is running, and after a rollback; "+
		"to use the current revision, start a new rollout %s", u.Job.Kind, u.Job.Name, how)
}
