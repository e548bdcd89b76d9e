package placement

import (
	"slices"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	corev1helper "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// suitable returns the nodes that a pod could run on, were they empty, and that its own preferences put first.
// To choose only among those is how we yield to the pod, whatever weights it has used.
func suitable(pod *corev1.Pod, nodes map[string]*node) []*node {
	required := nodeaffinity.GetRequiredNodeAffinity(pod)
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	liked, err := nodeaffinity.NewPreferredSchedulingTerms(preferredTerms(pod))
	if err != nil {
		return nil // the scheduler will say what is wrong
	}
	found := make([]*node, 0, len(nodes))
	var top int64
	for _, n := range nodes {
		if n.object == nil || !tolerates(pod, n.object) || !fits(requests, n.object) {
			continue
		}
		if matches, _ := required.Match(n.object); !matches {
			continue
		}
		switch score := liked.Score(n.object); {
		case score > top:
			top, found = score, append(found[:0], n)
		case score == top:
			found = append(found, n)
		}
	}
	return found
}

// tolerates heeds PreferNoSchedule too, which the scheduler does not for a nominated node.
func tolerates(pod *corev1.Pod, object *corev1.Node) bool {
	repels := func(taint corev1.Taint) bool {
		return !corev1helper.TolerationsTolerateTaint(logr.Discard(), pod.Spec.Tolerations, &taint, true)
	}
	cordoned := object.Spec.Unschedulable && repels(corev1.Taint{Key: corev1.TaintNodeUnschedulable, Effect: corev1.TaintEffectNoSchedule})
	return !cordoned && !slices.ContainsFunc(object.Spec.Taints, repels)
}

func fits(requests corev1.ResourceList, object *corev1.Node) bool {
	for name, request := range requests {
		if request.Cmp(object.Status.Allocatable[name]) > 0 {
			return false
		}
	}
	return true
}

// weighsOtherPods reports whether a pod has a soft rule about other pods. The scheduler gives
// any node preference, however light, as many points as such a rule, so the only way to yield is to add none.
func weighsOtherPods(pod *corev1.Pod) bool {
	affinity := pod.Spec.Affinity
	if affinity != nil && (affinity.PodAffinity != nil && len(affinity.PodAffinity.PreferredDuringSchedulingIgnoredDuringExecution) > 0 ||
		affinity.PodAntiAffinity != nil && len(affinity.PodAntiAffinity.PreferredDuringSchedulingIgnoredDuringExecution) > 0) {
		return true
	}
	return slices.ContainsFunc(pod.Spec.TopologySpreadConstraints, func(constraint corev1.TopologySpreadConstraint) bool {
		return constraint.WhenUnsatisfiable == corev1.ScheduleAnyway
	})
}

// scoredInFull is the most nodes of which kube-scheduler always scores all.
const scoredInFull = 100

// needsNomination reports whether the scheduler might never look at a preferred node, and may safely be told to try it first.
func needsNomination(pod *corev1.Pod, clusterSize int) bool {
	// It is preemption that withdraws a nomination that came to nothing. One that stayed would hide the pod from autoscalers.
	preempts := pod.Spec.PreemptionPolicy == nil || *pod.Spec.PreemptionPolicy != corev1.PreemptNever
	return clusterSize > scoredInFull && preempts && pod.Spec.SchedulerName == corev1.DefaultSchedulerName && len(preferredTerms(pod)) == 0
}
