package pin

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// recoverFrom looks for the revision that a job with no pin already has: on its pods, and then on the nodes.
// It returns nil for a job that is new, and SourceChanged for one that has bytes of which it cannot tell.
func (p *Pinner) recoverFrom(ctx context.Context, u Use) (*job.PinCopy, error) {
	pods, err := p.relatives(ctx, u)
	if err != nil {
		return nil, err
	}
	var unknown *corev1.Pod
	for i := range pods {
		pod := &pods[i]
		found, err := p.copyFor(ctx, pod, u)
		if found != nil || err != nil {
			return found, err
		}
		if pod.Status.Phase == corev1.PodRunning {
			unknown = pod
		}
	}
	// The run may have been pinned before the table had its launcher. That holds only where an owner is part of one run.
	if part, ok := job.ByController(u.Pod); ok && p.Launchers.Of(u.Job).OwnerKind != "" {
		if earlier, err := p.readPin(ctx, p.Client, part, u.JobCache); err == nil && earlier.Settled {
			return earlier.copy(), nil
		}
	}
	found, err := p.recoverFromNodes(ctx, u)
	if found == nil && err == nil && unknown != nil {
		err = p.lost(u, "this job's pin was deleted, and its running pod %s does not say which revision it has", unknown.Name)
	}
	return found, err
}

// relatives returns the pods whose bytes a use must share, those that count most first: the pod that owns it,
// and then the others of its job. Some of them may have joined another job, under the rules or the owner of their day.
func (p *Pinner) relatives(ctx context.Context, u Use) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := p.Client.List(ctx, &list, client.InNamespace(u.Job.Namespace), client.MatchingFields{job.ByRun: u.Job.ID}, client.UnsafeDisableDeepCopy)
	if err != nil {
		return nil, err
	}
	rank := func(pod *corev1.Pod) int {
		switch {
		case job.Finished(pod):
			return 2
		case job.SameOwner(pod, u.Pod):
			return 0
		}
		return 1
	}
	pods := list.Items
	slices.SortFunc(pods, func(a, b corev1.Pod) int {
		return cmp.Or(cmp.Compare(rank(&a), rank(&b)), b.CreationTimestamp.Compare(a.CreationTimestamp.Time))
	})
	parent, err := job.Parent(ctx, p.Client, u.Pod)
	if parent != nil {
		pods = slices.Insert(pods, 0, *parent)
	}
	return slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !job.Mounts(&pod, u.JobCache) }), err
}

// copyFor returns the pin that a relative has, if any, unless it finished in a run that has ended.
func (p *Pinner) copyFor(ctx context.Context, pod *corev1.Pod, u Use) (*job.PinCopy, error) {
	podsJob, stamped := job.Stamped(pod)
	found := job.PinCopyOf(pod, u.JobCache)
	if found == nil && stamped && podsJob.ID != u.Job.ID {
		other, err := p.readPin(ctx, p.Client.Live, podsJob, u.JobCache)
		if client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if err == nil && other.Settled {
			found = other.copy()
		}
	}
	if found == nil || !job.Finished(pod) {
		return found, nil
	}
	owner, err := p.Launchers.OwnerOf(ctx, p.Client.Live, pod, u.Job)
	if owner == nil || err != nil {
		return found, err
	}
	state, err := job.StateOf(ctx, p.Client.Live, pod.Namespace, *owner)
	if state == job.Ended {
		found = nil
	}
	return found, err
}

func (p *Pinner) recoverFromNodes(ctx context.Context, u Use) (*job.PinCopy, error) {
	id, err := HeldRevision(ctx, p.Client, u.Job, u.JobCache, "")
	if id == "" {
		return nil, err
	}
	record, err := p.record(ctx, u, id)
	if apierrors.IsNotFound(err) || err == nil && slices.ContainsFunc(record.Items, func(item revision.Item) bool { return item.Unversioned() }) {
		return nil, p.lost(u, "this job's pin was deleted, and what a node holds for it, of revision %s, is not enough to make it again", id)
	} else if err != nil {
		return nil, err
	}
	return &job.PinCopy{Revision: id, Serial: rand.Text()}, nil
}

// HeldRevision returns the revision of a JobCache that a node holds for a job, or "" if it holds none. An empty node is any.
func HeldRevision(ctx context.Context, cache client.Reader, j content.Job, jobCache, node string) (string, error) {
	var entries v1alpha1.CacheEntryList
	if err := cache.List(ctx, &entries, client.MatchingFields{entriesByJob: j.ID}, client.UnsafeDisableDeepCopy); err != nil {
		return "", err
	}
	for i := range entries.Items {
		if node != "" && entries.Items[i].Spec.NodeName != node {
			continue
		}
		for _, ref := range entries.Items[i].Status.Jobs {
			if id := ref.Revisions[jobCache]; ref.ID == j.ID && job.IsRevisionID(id) {
				return id, nil
			}
		}
	}
	return "", nil
}

// record loads a revision. A check makes a deleted one again, if the spec and the sources are still as they were.
func (p *Pinner) record(ctx context.Context, u Use, id string) (*revision.Record, error) {
	record, err := p.Revisions.Load(ctx, u.owner(), id)
	if apierrors.IsNotFound(err) {
		if current := p.Checker.Recent(ctx, u.owner(), u.Waited).Record; current != nil && current.ID == id {
			return current, nil
		}
	}
	return record, err
}

// lost is why a pod waits when its job's revision cannot be recovered.
func (p *Pinner) lost(u Use, format string, args ...any) error {
	return fault.New(fault.SourceChanged, format+"; %s", append(args, cmp.Or(p.Remedy(u), "start a new job"))...)
}
