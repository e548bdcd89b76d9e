package status

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/plugin/session"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// List is what -o prints when no JobCache is named.
type List struct {
	JobCaches []Summary `json:"jobCaches"`
}

// Summary is one JobCache in a List.
type Summary struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Shared is set for another namespace's JobCache, of which the jobs and the nodes are not known.
	Shared bool `json:"shared,omitempty"`
	// Reason is that of the condition Ready.
	Ready      bool                     `json:"ready"`
	Reason     string                   `json:"reason,omitempty"`
	Revision   string                   `json:"revision,omitempty"`
	Size       string                   `json:"size,omitempty"`
	JobCount   int32                    `json:"jobCount"`
	NodeCounts v1alpha1.NodeCounts      `json:"nodeCounts"`
	UsedBy     []v1alpha1.NamespaceJobs `json:"usedBy,omitempty"`
	// PendingPods counts those of the listed namespaces that use it and have not started.
	PendingPods int `json:"pendingPods"`
}

func (s *Summary) setReady(conditions []metav1.Condition) {
	if ready := meta.FindStatusCondition(conditions, v1alpha1.ConditionReady); ready != nil {
		s.Ready, s.Reason = ready.Status == metav1.ConditionTrue, ready.Reason
	}
}

// RunList prints the JobCaches of all namespaces, or else the session's own and those that are shared with it.
func RunList(ctx context.Context, s *session.Session, allNamespaces bool) error {
	var jobCaches v1alpha1.JobCacheList
	var shared v1alpha1.SharedJobCacheList
	var pods corev1.PodList
	where := client.InNamespace(s.Namespace)
	if allNamespaces {
		where = metav1.NamespaceAll
	} else if err := s.Client.List(ctx, &shared, where); err != nil {
		return err
	}
	err := s.Client.List(ctx, &jobCaches, where)
	if apierrors.IsForbidden(err) && !allNamespaces { // The role view can see only what is shared.
		fmt.Fprintln(s.ErrOut, "You may not list this namespace's own JobCaches, so only shared ones are shown.")
		err = nil
	}
	err = cmp.Or(err, s.Client.List(ctx, &pods, where, client.MatchingFields{"status.phase": string(corev1.PodPending)}))
	if err != nil && allNamespaces {
		return session.NeedsClusterRights("status -A", err)
	} else if err != nil {
		return err
	}
	pending := map[client.ObjectKey]int{}
	for _, pod := range pods.Items {
		for _, reference := range job.Caches(&pod) {
			pending[job.Resolve(pod.Namespace, reference)]++
		}
	}
	list := List{JobCaches: []Summary{}}
	for _, jc := range jobCaches.Items {
		row := Summary{
			Namespace: jc.Namespace, Name: jc.Name, Revision: jc.Status.Revision, Size: jc.Status.Size, JobCount: jc.Status.JobCount,
			NodeCounts: jc.Status.NodeCounts, UsedBy: jc.Status.UsedBy, PendingPods: pending[client.ObjectKeyFromObject(&jc)],
		}
		row.setReady(jc.Status.Conditions)
		list.JobCaches = append(list.JobCaches, row)
	}
	for _, shown := range shared.Items {
		key := client.ObjectKey(shown.Status.JobCache)
		row := Summary{
			Namespace: key.Namespace, Name: key.Name, Shared: true, Revision: shown.Status.Revision, Size: shown.Status.Size,
			PendingPods: pending[key],
		}
		row.setReady(shown.Status.Conditions)
		list.JobCaches = append(list.JobCaches, row)
	}
	return s.Print(list, list.write)
}

func (l List) write(out io.Writer) {
	if len(l.JobCaches) == 0 {
		fmt.Fprintln(out, "There is no JobCache here.")
		return
	}
	session.Row(out, "NAMESPACE", "NAME", "STATE", "SIZE", "JOBS", "NODES", "FETCHING", "FAILED", "PENDING PODS", "USED BY")
	for _, s := range l.JobCaches {
		state, counts := cmp.Or(s.Reason, "not checked"), []any{s.JobCount, s.NodeCounts.Ready, s.NodeCounts.Fetching, s.NodeCounts.Failed}
		if s.Ready {
			state = "Ready"
		}
		if s.Shared {
			state, counts = state+" (shared)", []any{"-", "-", "-", "-"}
		}
		session.Row(out, slices.Concat([]any{s.Namespace, s.Name, state, cmp.Or(s.Size, "-")}, counts, []any{s.PendingPods, userList(s.UsedBy)})...)
	}
}

func userList(users []v1alpha1.NamespaceJobs) string {
	const shown = 8
	var names []string
	for _, user := range users[:min(len(users), shown)] {
		names = append(names, fmt.Sprintf("%s (%d)", user.Name, user.JobCount))
	}
	if len(users) > shown {
		names = append(names, fmt.Sprintf("and %d more", len(users)-shown))
	}
	return strings.Join(names, ", ")
}
