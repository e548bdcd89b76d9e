package status

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/job"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/internal/content"
)

// These keep a status far below the size that etcd takes.
const (
	shownJobs      = 32
	shownRevisions = 64
	shownItemBytes = 256 << 10
)

// pinnedJob is a job that has a pod, with the revision that it was given.
type pinnedJob struct {
	v1alpha1.JobStatus
	serial string
	since  metav1.Time
	// inUse is false once only finished pods say which revision the job had.
	inUse bool
}

// setJobs lists the jobs that have pods, and the revisions in use. It returns the serial of the newest pin to the
// current revision, under which its unversioned items were last fetched.
func (w *Writer) setJobs(ctx context.Context, jc *v1alpha1.JobCache) (serial string, err error) {
	jobs, err := w.jobsOf(ctx, jc)
	if err != nil {
		return "", err
	}
	status := &jc.Status
	status.JobCount, status.Jobs, status.Revisions = int32(len(jobs)), nil, nil
	for i, found := range jobs {
		if i < shownJobs {
			status.Jobs = append(status.Jobs, found.JobStatus)
		}
		if serial == "" && found.Revision == status.Revision {
			serial = found.serial
		}
		if !found.inUse {
			continue
		}
		if at := slices.IndexFunc(status.Revisions, func(r v1alpha1.RevisionStatus) bool { return r.ID == found.Revision }); at >= 0 {
			status.Revisions[at].JobCount++
		} else if len(status.Revisions) < shownRevisions {
			status.Revisions = append(status.Revisions, v1alpha1.RevisionStatus{ID: found.Revision, JobCount: 1})
		}
	}
	return serial, w.setVersions(ctx, jc)
}

// jobsOf returns a JobCache's jobs, newest first: those whose pins are in use, and those whose pods have outlasted them.
func (w *Writer) jobsOf(ctx context.Context, jc *v1alpha1.JobCache) (jobs []pinnedJob, err error) {
	key := client.ObjectKeyFromObject(jc).String()
	objects, err := pin.List(ctx, w.Client, pin.ByJobCache, key)
	if err != nil {
		return nil, err
	}
	var pods corev1.PodList
	if err := w.Client.List(ctx, &pods, client.MatchingFields{job.ByGivenCache: key}, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	known := map[string]bool{}
	add := func(j content.Job, revision, serial string, since metav1.Time, inUse bool) {
		known[j.ID] = true
		jobs = append(jobs, pinnedJob{v1alpha1.JobStatus{ID: j.ID, Kind: j.Kind, Name: j.Name, Revision: revision}, serial, since, inUse})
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
	// The cache's order varies, and the same pods must give the same status.
	slices.SortFunc(pods.Items, func(a, b corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
	for i := range pods.Items {
		pod := &pods.Items[i]
		if podsJob, stamped := job.Stamped(pod); stamped && !known[podsJob.ID] && job.Finished(pod) {
			if pinCopy := job.PinCopyOf(pod, jc.Name); pinCopy != nil {
				add(podsJob, pinCopy.Revision, pinCopy.Serial, pod.CreationTimestamp, false)
			}
		}
	}
	slices.SortFunc(jobs, func(a, b pinnedJob) int { return cmp.Or(b.since.Compare(a.since.Time), cmp.Compare(a.ID, b.ID)) })
	return jobs, nil
}

// setVersions gives each revision in the status its items.
func (w *Writer) setVersions(ctx context.Context, jc *v1alpha1.JobCache) error {
	room := shownItemBytes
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
			room -= len(item.Name) + len(item.Version)
		}
		if room < 0 {
			break
		}
		shown.Items = items
	}
	return nil
}
