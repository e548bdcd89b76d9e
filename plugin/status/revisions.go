package status

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/plugin/session"
)

// Revision is a revision in use, with the pods that have it and have not finished.
type Revision struct {
	v1alpha1.RevisionStatus
	Pods []string `json:"pods,omitempty"`
}

// revisions returns the status's revisions with their pods, followed by any revision that only a pod names.
func (o *observer) revisions(ctx context.Context, jc *v1alpha1.JobCache) (all []Revision, err error) {
	var pods corev1.PodList
	unfinished := client.MatchingFieldsSelector{
		Selector: fields.ParseSelectorOrDie("status.phase!=Succeeded,status.phase!=Failed"),
	}
	err = o.Client.List(ctx, &pods, client.InNamespace(jc.Namespace), client.HasLabels{v1alpha1.LabelJobID}, unfinished)
	if err != nil {
		return nil, err
	}
	for _, shown := range jc.Status.Revisions {
		all = append(all, Revision{RevisionStatus: shown})
	}
	for _, pod := range pods.Items {
		id := revisionOf(&pod, jc)
		if id == "" {
			continue
		}
		at := slices.IndexFunc(all, func(revision Revision) bool { return revision.ID == id })
		if at < 0 {
			at = len(all)
			all = append(all, Revision{RevisionStatus: v1alpha1.RevisionStatus{ID: id}})
		}
		all[at].Pods = append(all[at].Pods, pod.Name)
	}
	return all, nil
}

// revisionOf returns the revision in a pod's copy of its pin. For a running pod without a copy, it returns its job's.
func revisionOf(pod *corev1.Pod, jc *v1alpha1.JobCache) string {
	if pinCopy := job.PinCopyOf(pod, jc.Name); pinCopy != nil {
		return pinCopy.Revision
	}
	i := slices.IndexFunc(jc.Status.Jobs, func(j v1alpha1.JobStatus) bool {
		return j.ID == pod.Labels[v1alpha1.LabelJobID]
	})
	if i < 0 || pod.Status.Phase != corev1.PodRunning || !job.Mounts(pod, jc.Name) {
		return ""
	}
	return jc.Status.Jobs[i].Revision
}

func (r *Report) writeRevisions(out io.Writer) {
	for _, revision := range r.Revisions {
		heading := "Revision " + revision.ID
		if revision.ID == r.Revision {
			heading += " (current)"
		}
		fmt.Fprintln(out)
		if !job.IsShared(r.Name) {
			heading += fmt.Sprint(". Jobs: ", revision.JobCount)
		}
		session.Row(out, heading+". Pods: "+podList(revision.Pods))
		if revision.ID == r.Revision { // The table of items already shows its versions.
			continue
		}
		for _, item := range revision.Items[:min(len(revision.Items), maxRows)] {
			session.Row(out, "  "+item.Name, shortVersion(item.Version))
		}
		writeRest(out, len(revision.Items))
	}
}

func podList(names []string) string {
	const shown = 8
	switch {
	case len(names) == 0:
		return "none"
	case len(names) > shown:
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
