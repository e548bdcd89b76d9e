package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// ShareWith chooses the other namespaces whose pods may use a JobCache.
type ShareWith struct {
	// namespaceSelector matches the labels of those namespaces. An empty selector matches all.
	// +required
	NamespaceSelector *metav1.LabelSelector `json:"namespaceSelector"`
}

// NamespaceJobs counts the jobs of one namespace.
type NamespaceJobs struct {
	// name of the namespace.
	Name string `json:"name"`
	// jobCount is the number of its jobs that use the JobCache.
	JobCount int32 `json:"jobCount"`
}

// SharedJobCache shows a namespace a JobCache that another namespace shares with it. Its name is OWNER.NAME.
// The controller writes it, and leaves out the items' URIs and credentials. It gives no access by itself.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:shortName=sjc
// +kubebuilder:printcolumn:name="Owner",type=string,JSONPath=`.status.jobCache.namespace`
// +kubebuilder:printcolumn:name="JobCache",type=string,JSONPath=`.status.jobCache.name`
// +kubebuilder:printcolumn:name="Ready",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name="Reason",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name="Revision",type=string,JSONPath=`.status.revision`
// +kubebuilder:printcolumn:name="Size",type=string,JSONPath=`.status.size`
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
type SharedJobCache struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// status is taken from the JobCache.
	// +required
	Status SharedJobCacheStatus `json:"status"`
}

// SharedJobCacheStatus is what the users of a shared JobCache may know of it.
type SharedJobCacheStatus struct {
	// jobCache names the JobCache.
	JobCache JobCacheReference `json:"jobCache"`
	// mountPath is where labelled pods see the items.
	// +optional
	MountPath string `json:"mountPath,omitempty"`
	// revision is the one that a new job gets, as of the last check.
	// +optional
	Revision string `json:"revision,omitempty"`
	// size is that of the items together, for people to read.
	// +optional
	Size string `json:"size,omitempty"`
	// items lists the revision's files, and then its archives.
	// +listType=atomic
	// +optional
	Items []ItemStatus `json:"items,omitempty"`
	// conditions has the JobCache's condition Ready.
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// SharedJobCacheName returns the name of the SharedJobCaches that show a JobCache. A namespace's name has no dot.
func SharedJobCacheName(namespace, name string) string { return namespace + "." + name }

// SharedJobCacheList is a list of SharedJobCaches.
//
// +kubebuilder:object:root=true
type SharedJobCacheList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []SharedJobCache `json:"items"`
}
