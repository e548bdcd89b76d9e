package placement

import (
	"cmp"
	"fmt"
	"math"
	"path"
	"regexp"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// Split is the part of its volume that a pod says it will read.
type Split struct {
	// Item is the name of an item. Path is a path inside the item, or empty for the whole item.
	Item, Path string
	Start      int64
	// SectionSize is 0 if the pod uses the JobCache's setting.
	SectionSize int64
}

// SplitOf parses a pod's split annotations. It returns nil if the pod has none.
func SplitOf(pod *corev1.Pod, mountPath string) (*Split, error) {
	sectionSize, _, err := byteAnnotation(pod, v1alpha1.AnnotationSectionSize, 1)
	if err != nil {
		return nil, err
	}
	start, startKey, err := startOf(pod)
	if err != nil {
		return nil, err
	}
	of, given := pod.Annotations[v1alpha1.AnnotationSplitOf]
	switch {
	case !given && startKey == "":
		return nil, nil
	case !given:
		return nil, fmt.Errorf("annotation %s: it does not say which file the split is in; add %s",
			startKey, v1alpha1.AnnotationSplitOf)
	case startKey == "":
		return nil, fmt.Errorf("annotation %s: it does not say where the split starts; "+
			"add %s, or on an Indexed Job or a StatefulSet %s",
			v1alpha1.AnnotationSplitOf, v1alpha1.AnnotationSplitStart, v1alpha1.AnnotationSplitSize)
	}
	// Users may also give the full path, as the container sees it.
	within := strings.TrimPrefix(path.Clean(strings.TrimSpace(of)), mountPath+"/")
	item, rest, _ := strings.Cut(within, "/")
	if item == "" || item == "." || item == ".." {
		return nil, fmt.Errorf("annotation %s: %.256q is not a path in the volume; begin it with an item's name",
			v1alpha1.AnnotationSplitOf, of)
	}
	return &Split{Item: item, Path: rest, Start: start, SectionSize: sectionSize}, nil
}

// startOf returns the offset at which the pod's split starts, and the annotation that gave it, or "" if none did.
func startOf(pod *corev1.Pod) (start int64, key string, err error) {
	start, hasStart, err := byteAnnotation(pod, v1alpha1.AnnotationSplitStart, 0)
	if err != nil {
		return 0, "", err
	}
	size, hasSize, err := byteAnnotation(pod, v1alpha1.AnnotationSplitSize, 1)
	switch {
	case err != nil:
		return 0, "", err
	case hasStart && hasSize:
		return 0, "", fmt.Errorf("annotations %s and %s both say where the split starts; remove one",
			v1alpha1.AnnotationSplitStart, v1alpha1.AnnotationSplitSize)
	case hasStart:
		return start, v1alpha1.AnnotationSplitStart, nil
	case !hasSize:
		return 0, "", nil
	}
	const jobIndex = batchv1.JobCompletionIndexAnnotation
	indexText := cmp.Or(pod.Annotations[jobIndex], pod.Labels[jobIndex], pod.Labels[appsv1.PodIndexLabel])
	index, err := strconv.ParseUint(indexText, 10, 63)
	if err != nil {
		return 0, "", fmt.Errorf("annotation %s: the pod has no index to multiply it by; "+
			"use a Job with completionMode: Indexed or a StatefulSet, or set %s instead",
			v1alpha1.AnnotationSplitSize, v1alpha1.AnnotationSplitStart)
	}
	if int64(index) > math.MaxInt64/size {
		return 0, "", fmt.Errorf("annotation %s: multiplied by the pod's index, %d, "+
			"it is past the end of any file; lower it", v1alpha1.AnnotationSplitSize, index)
	}
	return int64(index) * size, v1alpha1.AnnotationSplitSize, nil
}

// byteCount is stricter than a Kubernetes quantity. It rejects certain mistakes, such as 64m (which is 0.064), and huge
// exponents, which take minutes to parse.
var byteCount = regexp.MustCompile(`^[0-9]{1,19}(\.[0-9]{1,9})?([KMGTP]i|[kMGTP]|[eE]\+?[0-9]{1,2})?$`)

func byteAnnotation(pod *corev1.Pod, key string, minimum int64) (bytes int64, given bool, err error) {
	text, given := pod.Annotations[key]
	if !given {
		return 0, false, nil
	}
	if trimmed := strings.TrimSpace(text); byteCount.MatchString(trimmed) {
		quantity, err := resource.ParseQuantity(trimmed)
		if err == nil && quantity.CmpInt64(minimum) >= 0 && quantity.CmpInt64(1<<60) <= 0 {
			return quantity.Value(), true, nil
		}
	}
	return 0, true, fmt.Errorf("annotation %s: %.64q is not a number of bytes from %d to 1Ei; "+
		"write it like 67108864 or 64Mi", key, text, minimum)
}
