package placement

import (
	"slices"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	corev1helper "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// feasibleNodes returns the nodes that a pod could run on if they were empty.
func feasibleNodes(pod *corev1.Pod, nodes map[string]*node) []*node {
	required := nodeaffinity.GetRequiredNodeAffinity(pod)
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	found := make([]*node, 0, len(nodes))
	for _, n := range nodes {
		if n.object == nil || !tolerates(pod, n.object) || !fits(requests, n.object) {
			continue
		}
		if matches, _ := required.Match(n.object); matches {
			found = append(found, n)
		}
	}
	return found
}

// ownFavourites returns the nodes that the pod's own preferred affinity scores highest, so that our preference for its
// data never overrides the pod's, whatever its weights.
func ownFavourites(pod *corev1.Pod, nodes []*node) []*node {
	preferences, err := nodeaffinity.NewPreferredSchedulingTerms(preferredTerms(pod))
	if err != nil {
		return nil // The scheduler will report the invalid affinity.
	}
	found := make([]*node, 0, len(nodes))
	var top int64
	for _, n := range nodes {
		switch score := preferences.Score(n.object); {
		case score > top:
			top, found = score, append(found[:0], n)
		case score == top:
			found = append(found, n)
		}
	}
	return found
}

// tolerates reports whether a pod tolerates all of a node's taints. That includes PreferNoSchedule, because the
// scheduler ignores such a taint on a nominated node.
func tolerates(pod *corev1.Pod, object *corev1.Node) bool {
	untolerated := func(taint corev1.Taint) bool {
		return !corev1helper.TolerationsTolerateTaint(logr.Discard(), pod.Spec.Tolerations, &taint, true)
	}
	cordon := corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule}
	cordoned := object.Spec.Unschedulable && untolerated(cordon)
	return !cordoned && !slices.ContainsFunc(object.Spec.Taints, untolerated)
}

func fits(requests corev1.ResourceList, object *corev1.Node) bool {
	for name, request := range requests {
		if request.Cmp(object.Status.Allocatable[name]) > 0 {
			return false
		}
	}
	return true
}

// hasSoftPodConstraints reports whether a pod has preferred pod affinity, anti-affinity or a soft topology spread. The
// scheduler normalizes scores, so even the lightest node preference would count as much as such a rule. These pods
// are therefore steered only by room, and not by their data.
func hasSoftPodConstraints(pod *corev1.Pod) bool {
	if affinity := pod.Spec.Affinity; affinity != nil {
		if a := affinity.PodAffinity; a != nil && len(a.PreferredDuringSchedulingIgnoredDuringExecution) > 0 {
			return true
		}
		if a := affinity.PodAntiAffinity; a != nil && len(a.PreferredDuringSchedulingIgnoredDuringExecution) > 0 {
			return true
		}
	}
	return slices.ContainsFunc(pod.Spec.TopologySpreadConstraints, func(spread corev1.TopologySpreadConstraint) bool {
		return spread.WhenUnsatisfiable == corev1.ScheduleAnyway
	})
}

// maxNodesFullyScored is the largest cluster in which kube-scheduler scores every node. In a larger one it samples.
const maxNodesFullyScored = 100

// needsNomination reports whether to set the pod's nominatedNodeName. That is needed when the scheduler's sample may
// miss the preferred node, and is safe only for some pods.
func needsNomination(pod *corev1.Pod, clusterSize int) bool {
	// Only preemption clears a nomination that did not work out, and one that stays hides the pod from autoscalers.
	preempts := pod.Spec.PreemptionPolicy == nil || *pod.Spec.PreemptionPolicy != corev1.PreemptNever
	return clusterSize > maxNodesFullyScored && preempts &&
		pod.Spec.SchedulerName == corev1.DefaultSchedulerName && len(preferredTerms(pod)) == 0
}
