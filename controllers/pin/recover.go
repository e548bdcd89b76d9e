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
	"github.com/jobcache/jobcache/controllers/revision"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

// recoverPin looks for the revision that a job without a pin is already using, first on its pods and then on the nodes.
// It returns nil for a new job, and SourceChanged for a running job whose revision cannot be found.
func (p *Pinner) recoverPin(ctx context.Context, u Use) (*job.PinCopy, error) {
	pods, err := p.relatedPods(ctx, u)
	if err != nil {
		return nil, err
	}
	var runningWithoutCopy *corev1.Pod
	for i := range pods {
		pod := &pods[i]
		found, err := p.copyFor(ctx, pod, u)
		if found != nil || err != nil {
			return found, err
		}
		if pod.Status.Phase == corev1.PodRunning {
			runningWithoutCopy = pod
		}
	}
	// The job may have been pinned under its direct owner, before its launcher was configured. That pin applies only if
	// the launcher has an OwnerKind, since only then does an owner belong to a single run.
	if ownersJob, ok := job.ByController(u.Pod); ok && p.Launchers.Of(u.Job).OwnerKind != "" {
		if earlier, err := p.readPin(ctx, p.Client, ownersJob, u.JobCache); err == nil && earlier.Committed {
			return earlier.copy(), nil
		}
	}
	found, err := p.recoverFromNodes(ctx, u)
	if found == nil && err == nil && runningWithoutCopy != nil {
		err = p.unrecoverable(u, "this job's pin was deleted, and its running pod %s does not say which revision it has",
			runningWithoutCopy.Name)
	}
	return found, err
}

// relatedPods returns the pods that must have the same bytes as u.Pod, most relevant first: the pod that owns it, and
// then the other pods of its job. Some may be labelled with another job, because their owner or the launchers have
// changed since they were created.
func (p *Pinner) relatedPods(ctx context.Context, u Use) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := p.Client.List(ctx, &list, client.InNamespace(u.Job.Namespace),
		client.MatchingFields{job.ByRun: u.Job.ID}, client.UnsafeDisableDeepCopy)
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

// copyFor returns the pin that a related pod uses. It returns nil if the pod has none, or belongs to an ended run.
func (p *Pinner) copyFor(ctx context.Context, pod *corev1.Pod, u Use) (*job.PinCopy, error) {
	podJob, hasJob := job.FromPod(pod)
	found := job.PinCopyOf(pod, u.JobCache)
	if found == nil && hasJob && podJob.ID != u.Job.ID {
		other, err := p.readPin(ctx, p.Client.Live, podJob, u.JobCache)
		if client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if err == nil && other.Committed {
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
	// The keys of unversioned items depend on the deleted pin's serial, which the nodes do not report.
	unversioned := func(item revision.Item) bool { return item.Unversioned() }
	if apierrors.IsNotFound(err) || err == nil && slices.ContainsFunc(record.Items, unversioned) {
		return nil, p.unrecoverable(u,
			"this job's pin was deleted, and cannot be recovered from what a node holds of revision %s", id)
	}
	if err != nil {
		return nil, err
	}
	return &job.PinCopy{Revision: id, Serial: rand.Text()}, nil
}

// HeldRevision returns the revision of a JobCache that a node holds for a job, or "" if it holds none. If node is
// empty, it looks at all nodes.
func HeldRevision(ctx context.Context, cache client.Reader, j content.Job, jobCache, node string) (string, error) {
	var entries v1alpha1.CacheEntryList
	err := cache.List(ctx, &entries, client.MatchingFields{entriesByJob: j.ID}, client.UnsafeDisableDeepCopy)
	if err != nil {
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

// record loads a revision. If it was deleted, a check recreates it, provided that the spec and the sources have not
// changed.
func (p *Pinner) record(ctx context.Context, u Use, id string) (*revision.Record, error) {
	record, err := p.Revisions.Load(ctx, u.owner(), id)
	if apierrors.IsNotFound(err) {
		if current := p.Checker.Recent(ctx, u.owner(), u.Waited).Record; current != nil && current.ID == id {
			return current, nil
		}
	}
	return record, err
}

// unrecoverable returns the error, with its remedy, for a pod whose job's revision cannot be recovered.
func (p *Pinner) unrecoverable(u Use, format string, args ...any) error {
	return fault.New(fault.SourceChanged, format+"; %s", append(args, cmp.Or(p.Remedy(u), "start a new job"))...)
}
