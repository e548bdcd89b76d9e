package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ConditionPrefetched is true while every chosen node holds a JobCache's current revision.
const ConditionPrefetched = "Prefetched"

// ReasonTooFewNodes says that no node can be chosen for a prefetch, or fewer than its nodeCount.
const ReasonTooFewNodes = "TooFewNodes"

// Prefetch chooses the nodes that are filled before any pod comes.
type Prefetch struct {
	// nodeSelector limits the choice to nodes with these labels. The default is all nodes that have an agent.
	// +optional
	NodeSelector *metav1.LabelSelector `json:"nodeSelector,omitempty"`

	// tolerations allow nodes with these taints to be chosen, as a pod's tolerations do.
	// +kubebuilder:validation:MaxItems=64
	// +listType=atomic
	// +optional
	Tolerations []corev1.Toleration `json:"tolerations,omitempty"`

	// nodeCount is how many of those nodes to fill. The default is all of them.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=1000000
	// +optional
	NodeCount *int32 `json:"nodeCount,omitempty"`
}

// JobCacheReference names a JobCache.
type JobCacheReference struct {
	// namespace of the JobCache.
	// +kubebuilder:validation:MaxLength=63
	Namespace string `json:"namespace"`
	// name of the JobCache.
	// +kubebuilder:validation:MaxLength=63
	Name string `json:"name"`
}
