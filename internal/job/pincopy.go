package job

import (
	"encoding/json"
	"regexp"

	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/internal/content"
)

var revisionIDPattern = regexp.MustCompile(`^[0-9a-f]{16}$`)

// PinCopy is the part of a committed pin that determines its bytes. A pod has one in an annotation for each JobCache
// that it has mounted, so that a deleted pin can be recovered.
type PinCopy struct {
	Revision string                 `json:"revision"`
	Serial   string                 `json:"serial"`
	Digests  map[content.Key]string `json:"digests,omitempty"`
}

// PinCopyOf returns the pod's copy of its pin to a JobCache, or nil if it has none.
func PinCopyOf(pod *corev1.Pod, jobCache string) *PinCopy {
	var found PinCopy
	err := json.Unmarshal([]byte(pod.Annotations[PinAnnotation(jobCache)]), &found)
	if err != nil || !IsRevisionID(found.Revision) || found.Serial == "" {
		// The pod's user can edit the annotation, so it may hold anything.
		return nil
	}
	return &found
}

// IsRevisionID reports whether untrusted text has the form of a revision's id.
func IsRevisionID(text string) bool { return revisionIDPattern.MatchString(text) }
