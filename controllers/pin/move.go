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
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// peerPatience is how long a service waits for bytes that another node reports, and its own cannot get.
// That copy may be damaged, or the network may keep the nodes apart.
const peerPatience = 2 * time.Minute

// Reconsider is for a pod whose node has failed to get the pinned items. The job moves to the current revision
// if no pod of it has seen any bytes yet, or if it is a service whose bytes are gone and which may move.
func (p *Pinner) Reconsider(ctx context.Context, u Use, pinned Pinned, failure brokerapi.Failure) (Pinned, error) {
	switch {
	case pinned.Serial != failure.Serial:
		return pinned, nil
	case !pinned.Settled:
		return p.moveUnsettled(ctx, u, pinned, failure.Reason)
	case p.Launchers.IsService(u.Job) && failure.Reason.Is(fault.MovesJob):
		return p.moveService(ctx, u, pinned)
	}
	return pinned, nil
}

func (p *Pinner) moveUnsettled(ctx context.Context, u Use, pinned Pinned, reason fault.Reason) (Pinned, error) {
	return kube.Await(ctx, &p.flights, pinned.Serial, func(ctx context.Context) (Pinned, error) {
		current := p.Checker.Recent(ctx, u.owner(), u.Waited)
		switch {
		case current.Err != nil && reason.Is(fault.NodeOnly):
			return pinned, nil // there is nowhere to move to, and the pinned bytes may yet be had
		case current.Err != nil:
			return Pinned{}, current.Err
		case !pinned.differsFrom(current.Record, reason):
			return pinned, nil
		}
		return p.move(ctx, u, pinned.Serial, current, func(now *Pin) (bool, error) { return !now.Settled, nil })
	})
}

// differsFrom reports whether pinning to current would give other bytes. An unversioned source changes within a revision.
func (p *Pin) differsFrom(current *revision.Record, reason fault.Reason) bool {
	return current.ID != p.Revision || len(p.Digests) > 0 && reason == fault.SourceChanged
}

// moveService moves a service that has no running pod, unless it was rolled back or a node still serves its bytes.
func (p *Pinner) moveService(ctx context.Context, u Use, pinned Pinned) (Pinned, error) {
	relatives, err := p.relatives(ctx, u)
	if err != nil || slices.ContainsFunc(relatives, func(pod corev1.Pod) bool {
		// A pod that lost its volume with its node's cache is still in the phase Running, so the phase alone says nothing.
		return pod.UID != u.Pod.UID && !job.Finished(&pod) && job.PinCopyOf(&pod, u.JobCache) != nil
	}) {
		return pinned, err // The cache has spared the source a check.
	}
	return kube.Await(ctx, &p.flights, pinned.Serial+" service", func(ctx context.Context) (Pinned, error) {
		current := p.Checker.Recent(ctx, u.owner(), u.Waited)
		if current.Record == nil || !pinned.differsFrom(current.Record, fault.SourceChanged) {
			return pinned, nil
		}
		if u.Waited < peerPatience && p.onNodes(ctx, pinned, current.Record) {
			return pinned, nil
		}
		return p.move(ctx, u, pinned.Serial, current, func(now *Pin) (bool, error) { return p.serviceMayMove(ctx, u, now) })
	})
}

// onNodes reports whether peers can still give every pinned item that the source no longer has, and there is such an item.
func (p *Pinner) onNodes(ctx context.Context, pinned Pinned, current *revision.Record) bool {
	if pinned.Record == nil || pinned.Unreadable != "" {
		return false
	}
	held := false
	for _, item := range pinned.Record.Items {
		if item.OnDemand || item.Unversioned() || hasKey(current, item.Key) {
			continue
		}
		if held = p.PeerHas(ctx, item.Key); !held {
			return false
		}
	}
	return held
}

func hasKey(record *revision.Record, key content.Key) bool {
	return slices.ContainsFunc(record.Items, func(item revision.Item) bool { return item.Key == key })
}

// serviceMayMove asks the API server, since a pod that the cache has yet to see may be starting on the old bytes.
func (p *Pinner) serviceMayMove(ctx context.Context, u Use, pin *Pin) (bool, error) {
	for _, owner := range pin.AllOwners() {
		if rollback, err := owner.IsRollback(ctx, p.Client.Live, u.Job.Namespace); rollback || err != nil {
			return false, err
		}
	}
	var pods corev1.PodList
	err := p.Client.Live.List(ctx, &pods, client.InNamespace(u.Job.Namespace), client.MatchingLabels{v1alpha1.LabelJobID: u.Job.ID})
	return err == nil && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool {
		running := slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses),
			func(container corev1.ContainerStatus) bool { return container.State.Running != nil })
		given := running && job.Mounts(&pod, u.JobCache) || job.PinCopyOf(&pod, u.JobCache) != nil
		return given && !job.Finished(&pod)
	}), err
}

// move points the pin at a check's revision, if it still has the serial and allowed says so.
func (p *Pinner) move(ctx context.Context, u Use, serial string, current revision.Outcome, allowed func(*Pin) (bool, error)) (Pinned, error) {
	return untilUnraced(func() (Pinned, error) {
		pin, err := p.readPin(ctx, p.Client.Live, u.Job, u.JobCache)
		if err != nil {
			return Pinned{}, err
		}
		may := pin.Serial == serial
		if may {
			may, err = allowed(pin)
		}
		if err != nil {
			return Pinned{}, err
		} else if !may {
			return p.withRecord(ctx, pin)
		}
		before, settled := pin.Revision, pin.Settled
		pinned, err := p.point(ctx, pin, current)
		if err == nil && settled {
			p.Events.Eventf(u.Pod, nil, corev1.EventTypeWarning, string(fault.SourceChanged), "Pin",
				"SourceChanged: revision %s of JobCache %q can no longer be had and no pod is running on it, so %s %s moves on to %s",
				before, u.JobCache, u.Job.Kind, u.Job.Name, pinned.Revision)
		}
		return pinned, err
	})
}

// MarkUnreadable records that the source no longer has one of a service's on-demand items.
// Its next pod then waits or moves the service, and does not start only to fail its reads.
func (p *Pinner) MarkUnreadable(ctx context.Context, u Use, serial string, key content.Key) error {
	_, err := untilUnraced(func() (Pinned, error) {
		pin, err := p.readPin(ctx, p.Client.Live, u.Job, u.JobCache)
		if err != nil || pin.Serial != serial || pin.Unreadable == key {
			return Pinned{}, err
		}
		pin.Unreadable = key
		return Pinned{}, pin.write(ctx, p.Client)
	})
	return err
}

// Recheck is for a new pod of a service whose pin has an unreadable item. It fails while that stays so.
func (p *Pinner) Recheck(ctx context.Context, u Use, pinned Pinned) (Pinned, error) {
	if current := p.Checker.Recent(ctx, u.owner(), u.Waited); current.Record == nil {
		return pinned, nil // Nothing is known, and the node may have the pages.
	} else if hasKey(current.Record, pinned.Unreadable) {
		return pinned, p.MarkUnreadable(ctx, u, pinned.Serial, "")
	}
	now, err := p.moveService(ctx, u, pinned)
	if err == nil && now.Unreadable != "" {
		i := slices.IndexFunc(now.Record.Items, func(item revision.Item) bool { return item.Key == now.Unreadable })
		err = p.lost(u, "item %q: the source no longer has the version of revision %s", now.Record.Items[i].Name, now.Revision)
	}
	return now, err
}

// Remedy tells the user of a service, whose pod waits for bytes that are gone, how to move it. It is "" for other jobs.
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
	case u.Job.Kind == "StatefulSet": // which replaces no pod that has never been ready
		how = fmt.Sprintf("with `kubectl rollout restart statefulset/%s`, and then delete this pod", u.Job.Name)
	}
	return fmt.Sprintf("%s %s keeps its revision while a pod of it runs, and after a rollback: to use the current one, roll it out anew %s",
		u.Job.Kind, u.Job.Name, how)
}
