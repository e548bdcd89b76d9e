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
	// Item is the name of an item, and Path a place in it, or empty for the whole.
	Item, Path string
	Start      int64
	// SectionSize is 0 if the pod leaves it to the JobCache.
	SectionSize int64
}

// SplitOf reads a pod's annotations. It returns nil if they give no split.
func SplitOf(pod *corev1.Pod, mountPath string) (*Split, error) {
	sectionSize, _, err := bytesIn(pod, v1alpha1.AnnotationSectionSize, 1)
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
		return nil, fmt.Errorf("annotation %s: it does not say of which file; add %s", startKey, v1alpha1.AnnotationSplitOf)
	case startKey == "":
		return nil, fmt.Errorf("annotation %s: it does not say where the split starts; add %s, or on an Indexed Job or a StatefulSet %s",
			v1alpha1.AnnotationSplitOf, v1alpha1.AnnotationSplitStart, v1alpha1.AnnotationSplitSize)
	}
	// The path as the container sees it means the same.
	within := strings.TrimPrefix(path.Clean(strings.TrimSpace(of)), mountPath+"/")
	item, rest, _ := strings.Cut(within, "/")
	if item == "" || item == "." || item == ".." {
		return nil, fmt.Errorf("annotation %s: %.256q is no path in the volume; begin it with an item's name", v1alpha1.AnnotationSplitOf, of)
	}
	return &Split{Item: item, Path: rest, Start: start, SectionSize: sectionSize}, nil
}

// startOf also returns the annotation that gave the start, if one did.
func startOf(pod *corev1.Pod) (start int64, key string, err error) {
	start, hasStart, err := bytesIn(pod, v1alpha1.AnnotationSplitStart, 0)
	if err != nil {
		return 0, "", err
	}
	size, hasSize, err := bytesIn(pod, v1alpha1.AnnotationSplitSize, 1)
	switch {
	case err != nil:
		return 0, "", err
	case hasStart && hasSize:
		return 0, "", fmt.Errorf("annotations %s and %s both say where the split starts; remove one", v1alpha1.AnnotationSplitStart, v1alpha1.AnnotationSplitSize)
	case hasStart:
		return start, v1alpha1.AnnotationSplitStart, nil
	case !hasSize:
		return 0, "", nil
	}
	const jobIndex = batchv1.JobCompletionIndexAnnotation
	index, err := strconv.ParseUint(cmp.Or(pod.Annotations[jobIndex], pod.Labels[jobIndex], pod.Labels[appsv1.PodIndexLabel]), 10, 63)
	if err != nil {
		return 0, "", fmt.Errorf("annotation %s: the pod has no index to multiply it by; use a Job with completionMode: Indexed or a StatefulSet, or set %s instead",
			v1alpha1.AnnotationSplitSize, v1alpha1.AnnotationSplitStart)
	}
	if int64(index) > math.MaxInt64/size {
		return 0, "", fmt.Errorf("annotation %s: times the pod's index, %d, it is past the end of any file; lower it", v1alpha1.AnnotationSplitSize, index)
	}
	return int64(index) * size, v1alpha1.AnnotationSplitSize, nil
}

// byteCount leaves out the quantities that are surely mistakes, such as 64m, and exponents that take minutes to parse.
var byteCount = regexp.MustCompile(`^[0-9]{1,19}(\.[0-9]{1,9})?([KMGTP]i|[kMGTP]|[eE]\+?[0-9]{1,2})?$`)

func bytesIn(pod *corev1.Pod, key string, least int64) (bytes int64, given bool, err error) {
	text, given := pod.Annotations[key]
	if !given {
		return 0, false, nil
	}
	if trimmed := strings.TrimSpace(text); byteCount.MatchString(trimmed) {
		if quantity, err := resource.ParseQuantity(trimmed); err == nil && quantity.CmpInt64(least) >= 0 && quantity.CmpInt64(1<<60) <= 0 {
			return quantity.Value(), true, nil
		}
	}
	return 0, true, fmt.Errorf("annotation %s: %.64q is no number of bytes from %d to 1Ei; write it like 67108864 or 64Mi", key, text, least)
}
