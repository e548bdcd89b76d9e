package validate

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// field is the part of a pod's metadata that a key belongs in.
type field string

const (
	label      field = "label"
	annotation field = "annotation"
)

// userKeys are the labels and annotations that users put on pods.
var userKeys = map[string]field{
	v1alpha1.LabelUse: label, v1alpha1.LabelJob: label,
	v1alpha1.AnnotationNamespace: annotation, v1alpha1.AnnotationAlsoUse: annotation, v1alpha1.AnnotationContainers: annotation,
	v1alpha1.AnnotationSplitOf: annotation, v1alpha1.AnnotationSplitStart: annotation,
	v1alpha1.AnnotationSplitSize: annotation, v1alpha1.AnnotationSectionSize: annotation,
}

// writtenKeys are those that jobcache writes on pods, and that a copy of a pod therefore has.
var writtenKeys = []string{
	v1alpha1.LabelJobID, v1alpha1.LabelRevision, v1alpha1.AnnotationJobName, v1alpha1.AnnotationFiles,
	v1alpha1.AnnotationArchives, v1alpha1.AnnotationClasspath, v1alpha1.AnnotationLinks,
	v1alpha1.AnnotationEnvironmentChanged, v1alpha1.AnnotationPreferredNodes, v1alpha1.AnnotationAwaited,
	v1alpha1.AnnotationMounts, v1alpha1.AnnotationHubCache, v1alpha1.AnnotationRoomTerms,
}

const (
	prefix = "jobcache.dev/"
	// maxTypos is the edit distance within which a key outside our prefix is taken for one of ours.
	maxTypos = 2
)

// meantKey returns the user's key that key is, or was probably meant to be. It is empty if key is somebody else's,
// or one that jobcache writes.
func meantKey(key string) string {
	if _, known := userKeys[key]; known {
		return key
	}
	folded := strings.ToLower(key)
	if !strings.HasPrefix(folded, "jo") || slices.Contains(writtenKeys, key) {
		return ""
	}
	// The right name under a wrong prefix, such as jobcache.io/use or jobcache/use.
	if domain, name, _ := strings.Cut(folded, "/"); strings.HasPrefix(domain+".", "jobcache.") && userKeys[prefix+name] != "" {
		return prefix + name
	}
	nearest := slices.MinFunc(slices.Sorted(maps.Keys(userKeys)), func(a, b string) int {
		return cmp.Compare(relativeDistance(folded, a), relativeDistance(folded, b))
	})
	if strings.HasPrefix(folded, prefix) || levenshtein.ComputeDistance(folded, nearest) <= maxTypos {
		return nearest
	}
	return ""
}

// relativeDistance is the share of a name that must be edited. By the bare count, a short name would be nearest to
// anything short.
func relativeDistance(a, b string) float64 {
	longest := max(len(a), len(b)) - len(prefix)
	return float64(levenshtein.ComputeDistance(a, b)) / float64(longest)
}
