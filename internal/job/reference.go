package job

import (
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

// A reference is how a pod names a JobCache: NAME in its own namespace, and OWNER/NAME in another.

// Resolve returns the JobCache that a reference names for the pods of a namespace.
func Resolve(namespace, reference string) types.NamespacedName {
	if owner, name, shared := strings.Cut(reference, "/"); shared {
		return types.NamespacedName{Namespace: owner, Name: name}
	}
	return types.NamespacedName{Namespace: namespace, Name: reference}
}

// Reference returns how the pods of a namespace name a JobCache.
func Reference(namespace string, jobCache types.NamespacedName) string {
	if jobCache.Namespace == namespace {
		return jobCache.Name
	}
	return jobCache.String()
}

// Normalize takes a pod's own namespace off a reference. A job has one pin for each spelling, so there must be only one.
func Normalize(namespace, reference string) string {
	return strings.TrimPrefix(reference, namespace+"/")
}

// IsShared reports whether a normalized reference names a JobCache of another namespace.
func IsShared(reference string) bool { return strings.Contains(reference, "/") }

// IsReference reports whether untrusted text has the form of a reference.
func IsReference(text string) bool {
	key := Resolve("any", text)
	return len(validation.IsDNS1123Label(key.Namespace)) == 0 && len(validation.IsDNS1123Subdomain(key.Name)) == 0
}

// PinAnnotation returns the annotation that holds a pod's copy of its pin. OWNER/NAME does not fit into a key, so it is
// hashed. No JobCache's name has an underscore.
func PinAnnotation(reference string) string {
	if IsShared(reference) {
		reference = "shared_" + string(content.KeyOf(reference))
	}
	return v1alpha1.AnnotationPinPrefix + reference
}
