package status

import (
	"cmp"
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/share"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/job"
)

// These limits keep a status well below etcd's limit on the size of an object.
const (
	maxJobsShown       = 32
	maxRevisionsShown  = 64
	maxNamespacesShown = 256
	maxItemBytesShown  = 256 << 10
)

// pinnedJob is a job that has a pod, together with its revision.
type pinnedJob struct {
	v1alpha1.JobStatus
	serial string
	since  metav1.Time
	// inUse is false if the job's pin is gone or unused, and only its finished pods still name the revision.
	inUse bool
}

// setJobs fills in the jobs that have pods and the revisions in use. It returns the serial of the newest pin to the
// current revision, which determines the latest entry keys of its unversioned items.
func (w *Writer) setJobs(ctx context.Context, jc *v1alpha1.JobCache) (serial string, err error) {
	jobs, err := w.jobsOf(ctx, jc)
	if err != nil {
		return "", err
	}
	status := &jc.Status
	status.JobCount = int32(len(jobs))
	status.Jobs = nil
	status.Revisions = nil
	status.UsedBy = usedBy(jobs)
	for i, found := range jobs {
		if i < maxJobsShown {
			status.Jobs = append(status.Jobs, found.JobStatus)
		}
		if serial == "" && found.Revision == status.Revision {
			serial = found.serial
		}
		if !found.inUse {
			continue
		}
		at := slices.IndexFunc(status.Revisions, func(r v1alpha1.RevisionStatus) bool { return r.ID == found.Revision })
		if at >= 0 {
			status.Revisions[at].JobCount++
		} else if len(status.Revisions) < maxRevisionsShown {
			status.Revisions = append(status.Revisions, v1alpha1.RevisionStatus{ID: found.Revision, JobCount: 1})
		}
	}
	return serial, w.setRevisionItems(ctx, jc)
}

func usedBy(jobs []pinnedJob) (users []v1alpha1.NamespaceJobs) {
	counts := map[string]int32{}
	for _, found := range jobs {
		if found.Namespace != "" {
			counts[found.Namespace]++
		}
	}
	for _, name := range slices.Sorted(maps.Keys(counts))[:min(len(counts), maxNamespacesShown)] {
		users = append(users, v1alpha1.NamespaceJobs{Name: name, JobCount: counts[name]})
	}
	return users
}

// jobsOf returns a JobCache's jobs, newest first. It includes the jobs whose pins are in use, and finished jobs that
// still have pods.
func (w *Writer) jobsOf(ctx context.Context, jc *v1alpha1.JobCache) (jobs []pinnedJob, err error) {
	key := client.ObjectKeyFromObject(jc).String()
	objects, err := pin.List(ctx, w.Client, pin.ByJobCache, key)
	if err != nil {
		return nil, err
	}
	var pods corev1.PodList
	err = w.Client.List(ctx, &pods, client.MatchingFields{job.ByGivenCache: key}, client.UnsafeDisableDeepCopy)
	if err != nil {
		return nil, err
	}
	known := map[string]bool{}
	add := func(j content.Job, revision, serial string, since metav1.Time, inUse bool) {
		known[j.ID] = true
		status := v1alpha1.JobStatus{ID: j.ID, Kind: j.Kind, Name: j.Name, Revision: revision}
		if j.Namespace != jc.Namespace {
			status.Namespace = j.Namespace
		}
		jobs = append(jobs, pinnedJob{status, serial, since, inUse})
	}
	for i := range objects {
		if metav1.HasAnnotation(objects[i].ObjectMeta, kube.AnnotationUnusedSince) {
			continue
		}
		pinned, err := pin.Decode(&objects[i])
		if err != nil {
			return nil, err
		}
		add(pinned.Job, pinned.Revision, pinned.Serial, objects[i].CreationTimestamp, true)
	}
	// The informer cache returns pods in any order, but the same pods must always give the same status.
	slices.SortFunc(pods.Items, func(a, b corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
	for i := range pods.Items {
		pod := &pods.Items[i]
		if podJob, hasJob := job.FromPod(pod); hasJob && !known[podJob.ID] && job.Finished(pod) {
			// Anybody can write such an annotation on their own pod, and an outsider must not get into the status.
			reference := job.Reference(pod.Namespace, client.ObjectKeyFromObject(jc))
			if pinCopy := job.PinCopyOf(pod, reference); pinCopy != nil && share.Check(ctx, w.Client, pod.Namespace, reference) == nil {
				add(podJob, pinCopy.Revision, pinCopy.Serial, pod.CreationTimestamp, false)
			}
		}
	}
	slices.SortFunc(jobs, func(a, b pinnedJob) int {
		return cmp.Or(b.since.Compare(a.since.Time), cmp.Compare(a.ID, b.ID))
	})
	return jobs, nil
}

// setRevisionItems lists the items of each revision in the status, until the size limit is reached.
func (w *Writer) setRevisionItems(ctx context.Context, jc *v1alpha1.JobCache) error {
	bytesLeft := maxItemBytesShown
	for i := range jc.Status.Revisions {
		shown := &jc.Status.Revisions[i]
		record, err := w.Revisions.Load(ctx, client.ObjectKeyFromObject(jc), shown.ID)
		if client.IgnoreNotFound(err) != nil {
			return err
		} else if err != nil {
			continue
		}
		var items []v1alpha1.ItemVersion
		for _, item := range record.Items {
			items = append(items, v1alpha1.ItemVersion{Name: item.Name, Version: item.Version})
			bytesLeft -= len(item.Name) + len(item.Version)
		}
		if bytesLeft < 0 {
			break
		}
		shown.Items = items
	}
	return nil
}
