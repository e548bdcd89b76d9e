package validate

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// maxWarnings keeps the response well within the 4 KiB of warnings that the API server passes on whole.
const maxWarnings = 12

// metadata is that of an object, or of a template in it.
type metadata struct {
	// parent is the path of the object or template, such as "spec.template.". It is empty for the object itself.
	parent string
	// ofPod is true for a pod or a pod template.
	ofPod  bool
	fields map[field]map[string]string
}

func (m metadata) path(f field) string { return m.parent + "metadata." + string(f) + "s" }

func (m metadata) has(f field, key string) bool {
	_, found := m.fields[f][key]
	return found
}

// PodWarnings returns the warnings about a new pod's labels and annotations.
func PodWarnings(pod *metav1.ObjectMeta) []string {
	fields := map[field]map[string]string{label: pod.Labels, annotation: pod.Annotations}
	return warnings([]metadata{{ofPod: true, fields: fields}})
}

// findMetadata returns the metadata of a decoded object and of each template in it. It knows a pod template by its
// containers, so it needs no knowledge of the kind.
func findMetadata(path string, object map[string]any) []metadata {
	labels, _, _ := unstructured.NestedNullCoercingStringMap(object, "metadata", "labels")
	annotations, _, _ := unstructured.NestedNullCoercingStringMap(object, "metadata", "annotations")
	_, ofPod, _ := unstructured.NestedFieldNoCopy(object, "spec", "containers")
	var found []metadata
	if ofPod || len(labels)+len(annotations) > 0 {
		found = append(found, metadata{path, ofPod, map[field]map[string]string{label: labels, annotation: annotations}})
	}
	if ofPod {
		return found
	}
	for _, name := range slices.Sorted(maps.Keys(object)) {
		if name == "metadata" || name == "status" {
			continue
		}
		switch child := object[name].(type) {
		case map[string]any:
			found = append(found, findMetadata(path+name+".", child)...)
		case []any:
			for i, element := range child {
				if element, ok := element.(map[string]any); ok {
					found = append(found, findMetadata(fmt.Sprintf("%s%s[%d].", path, name, i), element)...)
				}
			}
		}
	}
	return found
}

func warnings(all []metadata) (found []string) {
	for _, m := range all {
		// pods are those that a key in m can be meant for: its own, or those of the templates below it.
		var pods []metadata
		for _, f := range []field{label, annotation} {
			for _, key := range slices.Sorted(maps.Keys(m.fields[f])) {
				meant := meantKey(key)
				if meant == "" {
					continue
				}
				if pods == nil {
					pods = slices.DeleteFunc(slices.Clone(all), func(other metadata) bool {
						return !other.ofPod || !strings.HasPrefix(other.parent, m.parent)
					})
				}
				if warning := m.warning(f, key, meant, pods); warning != "" {
					found = append(found, warning)
				}
				if len(found) == maxWarnings {
					return found
				}
			}
		}
	}
	return found
}

// warning says what is wrong with one key, if anything. meant is the real key that it is, or is nearest to.
func (m metadata) warning(f field, key, meant string, pods []metadata) string {
	wanted := userKeys[meant]
	// Tools such as Kustomize put a label everywhere, which is fine so long as the pods have it too.
	inPlace := slices.ContainsFunc(pods, func(pod metadata) bool { return pod.has(wanted, meant) })
	switch {
	case !m.ofPod && slices.ContainsFunc(pods, func(pod metadata) bool { return pod.has(f, key) }):
		// The template has the warning, if any. A Job with no labels of its own is given its template's.
	case key != meant && len(pods) == 0:
		return fmt.Sprintf("%s: %.100s is unknown and has no effect; the nearest is the pod %s %s", m.path(f), key, wanted, meant)
	case key != meant:
		return fmt.Sprintf("%s: %.100s is unknown and has no effect; did you mean the %s %s, in %s?",
			m.path(f), key, wanted, meant, pods[0].path(wanted))
	case !inPlace && len(pods) > 0:
		return fmt.Sprintf("%s: %s has no effect here; it is a pod's %s, so put it in %s", m.path(f), key, wanted, pods[0].path(wanted))
	case m.ofPod && f == annotation && wanted == annotation && !m.has(label, v1alpha1.LabelUse):
		return fmt.Sprintf("%s: %s has no effect without the label %s; add that to %s", m.path(f), key, v1alpha1.LabelUse, m.path(label))
	}
	return ""
}
