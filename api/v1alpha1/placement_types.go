package v1alpha1

import "k8s.io/apimachinery/pkg/api/resource"

// GatePlacement is the scheduling gate that holds a pod while its preferred nodes are chosen.
const GatePlacement = "jobcache.dev/placement"

// Annotations with which a pod says which part of a file it will read.
const (
	// AnnotationSplitOf is the path of a file or a directory in the volume.
	AnnotationSplitOf = "jobcache.dev/split-of"
	// AnnotationSplitStart is the offset at which the pod starts to read.
	AnnotationSplitStart = "jobcache.dev/split-start"
	// AnnotationSplitSize gives that offset as a multiple of the pod's index in its Job or StatefulSet.
	AnnotationSplitSize = "jobcache.dev/split-size"
	// AnnotationSectionSize overrides the JobCache's placement.sectionSize.
	AnnotationSectionSize = "jobcache.dev/section-size"
)

// AnnotationPreferredNodes holds the nodes that jobcache steered a pod towards, best first, with commas between.
const AnnotationPreferredNodes = "jobcache.dev/preferred-nodes"

// AnnotationRoomTerms holds how many of a pod's last preferred node affinity terms jobcache added to avoid full caches.
const AnnotationRoomTerms = "jobcache.dev/room-terms"

// Reasons of the events that a pod gets when its gate is lifted.
const (
	// ReasonPreferredNodes says which nodes were preferred, and why.
	ReasonPreferredNodes = "PreferredNodes"
	// ReasonNoPreferredNodes says why none was.
	ReasonNoPreferredNodes = "NoPreferredNodes"
	// ReasonNoRoom warns that no node can make room for the pod's items now.
	ReasonNoRoom = "NoRoom"
)

// PlacementStrategy says whether pods are steered.
// +kubebuilder:validation:Enum=SoftAffinity;NoPreference
type PlacementStrategy string

const (
	// SoftAffinity prefers the nodes that have a pod's data.
	SoftAffinity PlacementStrategy = "SoftAffinity"
	// NoPreference leaves pods to the scheduler.
	NoPreference PlacementStrategy = "NoPreference"
)

// Placement says how labelled pods are steered towards their data.
type Placement struct {
	// strategy is SoftAffinity to prefer the nodes that have a pod's data, or NoPreference,
	// to leave pods to the scheduler with no gate and no preference.
	// +kubebuilder:default=SoftAffinity
	// +optional
	Strategy PlacementStrategy `json:"strategy,omitempty"`

	// sectionSize is the length of the sections that a file is divided into. Pods with the annotation
	// jobcache.dev/split-of prefer the same nodes if they start to read in the same section.
	// +kubebuilder:default="256Mi"
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="string(self).matches('^[0-9]{1,16}([.][0-9]{1,3})?([KMGTP]i|[kMGTP])?$') && quantity(string(self)).compareTo(quantity('1')) >= 0 && quantity(string(self)).compareTo(quantity('1Pi')) <= 0",message="must be a number of bytes from 1 to 1Pi, such as 256Mi"
	// +optional
	SectionSize *resource.Quantity `json:"sectionSize,omitempty"`

	// nodesPerSection is how many preferred nodes each section has.
	// +kubebuilder:default=2
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=16
	// +optional
	NodesPerSection int32 `json:"nodesPerSection,omitempty"`

	// maxPodsPerNode is the number of jobcache pods, of any JobCache, at which a node is no longer preferred.
	// +kubebuilder:default=100
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=1000000
	// +optional
	MaxPodsPerNode int32 `json:"maxPodsPerNode,omitempty"`

	// maxPendingPodsPerNode is the same limit for jobcache pods that have not started yet.
	// It includes pods that have been steered to the node but are not bound to it yet.
	// +kubebuilder:default=10
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=1000000
	// +optional
	MaxPendingPodsPerNode int32 `json:"maxPendingPodsPerNode,omitempty"`
}
