package job

import (
	"encoding/json"
	"regexp"

	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

var revisionID = regexp.MustCompile(`^[0-9a-f]{16}$`)

// PinCopy is the part of a settled pin that decides its bytes. A pod carries one for each JobCache that it was given,
// so that the pin can be made again if it is lost. Its JSON form is stored on pods.
type PinCopy struct {
	Revision string                 `json:"revision"`
	Serial   string                 `json:"serial"`
	Digests  map[content.Key]string `json:"digests,omitempty"`
}

// PinCopyOf returns the pod's copy of its pin to a JobCache, or nil if it has none.
func PinCopyOf(pod *corev1.Pod, jobCache string) *PinCopy {
	var found PinCopy
	err := json.Unmarshal([]byte(pod.Annotations[v1alpha1.AnnotationPinPrefix+jobCache]), &found)
	if err != nil || !IsRevisionID(found.Revision) || found.Serial == "" { // its user can write there too
		return nil
	}
	return &found
}

// IsRevisionID reports whether text from a tenant or a node can be a revision's id.
func IsRevisionID(text string) bool { return revisionID.MatchString(text) }
