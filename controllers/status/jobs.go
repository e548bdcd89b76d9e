package status

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
)

// These keep a status far below the size that etcd takes.
const (
	shownJobs      = 32
	shownRevisions = 64
	shownItemBytes = 256 << 10
)

// setJobs lists the jobs that have pods, and their revisions. It returns the serial of the newest pin to the
// current revision, under which its unversioned items were last fetched.
func (w *Writer) setJobs(ctx context.Context, jc *v1alpha1.JobCache) (serial string, err error) {
	objects, err := pin.List(ctx, w.Client, pin.ByJobCache, client.ObjectKeyFromObject(jc).String())
	if err != nil {
		return "", err
	}
	objects = slices.DeleteFunc(objects, func(object corev1.ConfigMap) bool {
		return metav1.HasAnnotation(object.ObjectMeta, kube.AnnotationUnusedSince)
	})
	slices.SortFunc(objects, func(a, b corev1.ConfigMap) int {
		return cmp.Or(b.CreationTimestamp.Compare(a.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	status := &jc.Status
	status.JobCount, status.Jobs, status.Revisions = int32(len(objects)), nil, nil
	for i := range objects {
		pinned, err := pin.Decode(&objects[i])
		if err != nil {
			return "", err
		}
		if i < shownJobs {
			job := pinned.Job
			status.Jobs = append(status.Jobs, v1alpha1.JobStatus{ID: job.ID, Kind: job.Kind, Name: job.Name, Revision: pinned.Revision})
		}
		if serial == "" && pinned.Revision == status.Revision {
			serial = pinned.Serial
		}
		if at := slices.IndexFunc(status.Revisions, func(r v1alpha1.RevisionStatus) bool { return r.ID == pinned.Revision }); at >= 0 {
			status.Revisions[at].JobCount++
		} else if len(status.Revisions) < shownRevisions {
			status.Revisions = append(status.Revisions, v1alpha1.RevisionStatus{ID: pinned.Revision, JobCount: 1})
		}
	}
	return serial, w.setVersions(ctx, jc)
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
