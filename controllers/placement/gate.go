package placement

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

var gate = corev1.PodSchedulingGate{Name: v1alpha1.GatePlacement}

// Admit adds our scheduling gate to a new pod if placement applies to it. It is idempotent.
func Admit(pod *corev1.Pod, strategy v1alpha1.PlacementStrategy) {
	removePreference(pod)
	// The API server refuses a gate on a pod with a nodeName, and a DaemonSet has already chosen its pod's node.
	owner := metav1.GetControllerOfNoCopy(pod)
	steered := strategy == v1alpha1.SoftAffinity && pod.Spec.NodeName == "" &&
		(owner == nil || owner.Kind != "DaemonSet")
	switch at := slices.Index(pod.Spec.SchedulingGates, gate); {
	case steered && at < 0:
		pod.Spec.SchedulingGates = append(pod.Spec.SchedulingGates, gate)
	case !steered && at >= 0:
		pod.Spec.SchedulingGates = slices.Delete(pod.Spec.SchedulingGates, at, at+1)
	}
}

// removePreference removes our affinity terms from a pod that was copied from a placed pod. They would otherwise be
// mistaken for the pod's own.
func removePreference(pod *corev1.Pod) {
	nodes := preferredNodes(pod)
	roomTerms, _ := strconv.Atoi(pod.Annotations[v1alpha1.AnnotationRoomTerms])
	delete(pod.Annotations, v1alpha1.AnnotationPreferredNodes)
	delete(pod.Annotations, v1alpha1.AnnotationRoomTerms)
	if terms := preferredTerms(pod); len(terms) > 0 {
		for ; roomTerms > 0 && len(terms) > 0 && isRoomTerm(terms[len(terms)-1]); roomTerms-- {
			terms = terms[:len(terms)-1]
		}
		ours := func(term corev1.PreferredSchedulingTerm) bool {
			fields := term.Preference.MatchFields
			return len(fields) == 1 && len(fields[0].Values) == 1 && slices.Contains(nodes, fields[0].Values[0])
		}
		pod.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution = slices.DeleteFunc(terms, ours)
	}
}

// Gated reports whether a pod has yet to be placed.
func Gated(pod *corev1.Pod) bool {
	return slices.Contains(pod.Spec.SchedulingGates, gate)
}

// kueueGates are the only gates of other controllers that we wait for without limit. Kueue may add a node selector when
// it removes one, and it never waits for ours. Any other controller may be waiting for its own gate to be the last.
var kueueGates = []string{"kueue.x-k8s.io/admission", "kueue.x-k8s.io/topology", "kueue.x-k8s.io/elastic-job"}

// readyToPlace reports whether a pod has our gate, and waits neither for its JobCache nor for Kueue.
func readyToPlace(pod *corev1.Pod) bool {
	return Gated(pod) && !slices.ContainsFunc(pod.Spec.SchedulingGates, func(other corev1.PodSchedulingGate) bool {
		return other.Name == v1alpha1.GateJobCache || slices.Contains(kueueGates, other.Name)
	})
}

// hasUnknownGate reports whether a pod has another controller's gate that is worth a short wait, because that
// controller may be about to restrict the pod's nodes. Volcano's gate does not count, since Volcano waits for ours.
func hasUnknownGate(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.SchedulingGates, func(other corev1.PodSchedulingGate) bool {
		return other != gate && !strings.Contains(other.Name, "volcano.sh/")
	})
}

func preferredNodes(pod *corev1.Pod) []string {
	return strings.FieldsFunc(pod.Annotations[v1alpha1.AnnotationPreferredNodes], func(r rune) bool { return r == ',' })
}

func preferredTerms(pod *corev1.Pod) []corev1.PreferredSchedulingTerm {
	if pod.Spec.Affinity == nil || pod.Spec.Affinity.NodeAffinity == nil {
		return nil
	}
	return pod.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution
}

type object = map[string]any

// ungate removes our gate and adds the preferred nodes, in one write that fails if the pod is no longer at version.
func ungate(ctx context.Context, c client.Client, pod *corev1.Pod, version string, chosen choice) error {
	metadata := object{"resourceVersion": version}
	spec := object{"schedulingGates": []object{{"name": gate.Name, "$patch": "delete"}}}
	if chosen.steers() {
		terms, annotations := slices.Clone(preferredTerms(pod)), object{}
		for _, node := range chosen.nodes {
			// A field requirement takes one value only, so each node has a term.
			terms = append(terms, corev1.PreferredSchedulingTerm{Weight: node.weight, Preference: corev1.NodeSelectorTerm{
				MatchFields: []corev1.NodeSelectorRequirement{
					{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node.name}},
				},
			}})
		}
		if len(chosen.nodes) > 0 {
			annotations[v1alpha1.AnnotationPreferredNodes] = strings.Join(namesOf(chosen.nodes), ",")
		}
		if len(chosen.roomTerms) > 0 {
			annotations[v1alpha1.AnnotationRoomTerms] = strconv.Itoa(len(chosen.roomTerms))
		}
		metadata["annotations"], terms = annotations, append(terms, chosen.roomTerms...)
		spec["affinity"] = object{
			"nodeAffinity": corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: terms},
		}
	}
	patch, err := json.Marshal(object{"metadata": metadata, "spec": spec})
	if err != nil {
		return err
	}
	return c.Patch(ctx, patchTarget(pod), client.RawPatch(types.StrategicMergePatchType, patch))
}

// nominate sets the pod's nominatedNodeName, so that the scheduler tries that node before sampling the others. An empty
// node clears it. It returns the pod's new resource version.
func nominate(ctx context.Context, c client.Client, pod *corev1.Pod, version, node string) (string, error) {
	patch, err := json.Marshal(object{
		"metadata": object{"resourceVersion": version},
		"status":   object{"nominatedNodeName": node},
	})
	if err != nil {
		return "", err
	}
	patched := patchTarget(pod)
	err = c.Status().Patch(ctx, patched, client.RawPatch(types.StrategicMergePatchType, patch))
	return patched.ResourceVersion, err
}

// patchTarget returns an object that receives a patch's response, so that the informer cache's pod is not changed.
func patchTarget(pod *corev1.Pod) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}}
}
