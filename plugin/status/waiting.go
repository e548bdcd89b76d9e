package status

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
)

// refusalShownFor is how long after its last event a refused pod's owner is still shown.
const refusalShownFor = 5 * time.Minute

// Waiting is a pod that has not started, or an owner whose pods are refused.
type Waiting struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	Node string `json:"node,omitempty"`
	Why  string `json:"why"`
}

func (o *observer) waiting(ctx context.Context, r *Report) (all []Waiting, err error) {
	var pods corev1.PodList
	pending := client.MatchingFields{"status.phase": string(corev1.PodPending)}
	if err := o.Client.List(ctx, &pods, client.InNamespace(r.Namespace), pending); err != nil {
		return nil, err
	}
	var events corev1.EventList
	warnings := client.MatchingFields{"type": corev1.EventTypeWarning}
	if err := o.Client.List(ctx, &events, client.InNamespace(r.Namespace), warnings); err != nil {
		return nil, err
	}
	slices.SortStableFunc(events.Items, func(a, b corev1.Event) int { return LastSeen(a).Compare(LastSeen(b)) })
	latest := map[types.UID]corev1.Event{}
	for _, event := range events.Items {
		if event.Reason == "FailedMount" || event.Reason == "FailedCreate" {
			latest[event.InvolvedObject.UID] = event
		}
	}
	for _, pod := range pods.Items {
		if pod.DeletionTimestamp == nil && slices.Contains(job.Caches(&pod), r.Name) {
			why := r.why(&pod, latest[pod.UID].Message)
			all = append(all, Waiting{Kind: "Pod", Name: pod.Name, Node: pod.Spec.NodeName, Why: why})
		}
	}
	for _, event := range events.Items {
		owner := event.InvolvedObject
		_, refusal, _ := strings.Cut(event.Message, `.jobcache.dev" denied the request: `)
		if latest[owner.UID].UID == event.UID && strings.Contains(refusal, fmt.Sprintf("JobCache %q", r.Name)) &&
			o.Clock.Since(LastSeen(event)) < refusalShownFor {
			all = append(all, Waiting{Kind: owner.Kind, Name: owner.Name, Why: "a pod of it was refused: " + refusal})
		}
	}
	return all, nil
}

// LastSeen returns when an event last happened.
func LastSeen(event corev1.Event) time.Time {
	switch {
	case event.Series != nil:
		return event.Series.LastObservedTime.Time
	case !event.LastTimestamp.IsZero():
		return event.LastTimestamp.Time
	}
	return event.EventTime.Time
}

// kubeletPrefix matches what kubelet puts before the agent's message in a FailedMount event.
var kubeletPrefix = regexp.MustCompile(`^.*?rpc error: code = \w+ desc = `)

// why explains why a pod is waiting. It prefers the current state to the pod's last FailedMount event, which may be
// minutes old.
func (r *Report) why(pod *corev1.Pod, failedMount string) string {
	if pod.Spec.NodeName == "" {
		return whyUnscheduled(pod)
	}
	for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		switch waiting := container.State.Waiting; {
		case waiting == nil:
			return "it has its items, and its init containers are running"
		case waiting.Reason != "ContainerCreating" && waiting.Reason != "PodInitializing":
			return fmt.Sprintf("it has its items, but container %q cannot start: %s %s",
				container.Name, waiting.Reason, waiting.Message)
		}
	}
	i := slices.IndexFunc(r.Nodes, func(n Node) bool { return n.Name == pod.Spec.NodeName })
	if i >= 0 && !r.hasOtherRevision(pod) {
		if node := r.Nodes[i]; node.Message != "" {
			return node.Message
		} else if !node.began.IsZero() {
			return "its node is fetching the items"
		}
	}
	ready := r.Condition(v1alpha1.ConditionReady)
	switch {
	case ready != nil && ready.Status != metav1.ConditionTrue && !r.hasOtherRevision(pod) && (ready.Message != "" || failedMount == ""):
		return ready.Reason + ": " + cmp.Or(ready.Message, askOwner)
	case strings.Contains(failedMount, "driver name "+v1alpha1.DriverName+" not found"):
		return "its node has no running jobcache agent; ask the cluster's operator to run `kubectl jobcache doctor`"
	case failedMount != "":
		return kubeletPrefix.ReplaceAllString(failedMount, "")
	case ready == nil:
		return "the sources are being checked"
	}
	return "its node is getting the items ready, or pulling its image"
}

// hasOtherRevision reports whether the pod's job is pinned to a revision other than the current one.
func (r *Report) hasOtherRevision(pod *corev1.Pod) bool {
	return r.Revision != "" && slices.ContainsFunc(r.Jobs, func(j v1alpha1.JobStatus) bool {
		return j.ID == pod.Labels[v1alpha1.LabelJobID] && j.Revision != r.Revision
	})
}

func whyUnscheduled(pod *corev1.Pod) string {
	for _, gate := range pod.Spec.SchedulingGates {
		if gate.Name == v1alpha1.GateJobCache {
			return "it waits for these JobCaches to exist, be valid and, if they are another namespace's, be shared: " + pod.Annotations[v1alpha1.AnnotationAwaited]
		}
		if gate.Name != v1alpha1.GatePlacement {
			return fmt.Sprintf("the scheduling gate %s holds it, which is not jobcache's", gate.Name)
		}
	}
	if len(pod.Spec.SchedulingGates) > 0 {
		return "jobcache is choosing its nodes; if that takes more than a few seconds, the controller is down"
	}
	for _, condition := range pod.Status.Conditions {
		if job.Unschedulable(condition) {
			return "no node fits it: " + condition.Message
		}
	}
	return "the scheduler has yet to place it"
}
