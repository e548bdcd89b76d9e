package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// NodeCache is the cache of the node with the same name, as a whole. That node's agent reports on it.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:printcolumn:name="Capacity",type=string,JSONPath=`.status.capacity`
// +kubebuilder:printcolumn:name="Used",type=string,JSONPath=`.status.used`
// +kubebuilder:printcolumn:name="Room",type=string,JSONPath=`.status.room`
// +kubebuilder:printcolumn:name="Reported",type=date,JSONPath=`.status.reportTime`
type NodeCache struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// status is written by the node's agent alone.
	// +optional
	Status NodeCacheStatus `json:"status,omitzero"`
}

// NodeCacheStatus is the agent's report.
type NodeCacheStatus struct {
	// capacityBytes is the sum of the capacities of the disks that are in use.
	CapacityBytes int64 `json:"capacityBytes"`
	// usedBytes is what the entries take, and what running downloads have reserved.
	UsedBytes int64 `json:"usedBytes"`
	// roomBytes is what a new pod's items could take, if all were evicted that no pod needs.
	RoomBytes int64 `json:"roomBytes"`
	// largestRoomBytes is the most of that which is on one disk, and so the largest item that fits.
	LargestRoomBytes int64 `json:"largestRoomBytes"`

	// capacity is capacityBytes, for people to read.
	// +optional
	Capacity string `json:"capacity,omitempty"`
	// used is usedBytes, for people to read.
	// +optional
	Used string `json:"used,omitempty"`
	// room is roomBytes, for people to read.
	// +optional
	Room string `json:"room,omitempty"`

	// namespaces lists the namespaces that have a part of the cache, or a pod that waits for one.
	// If there are more than 512, it has those with the most bytes.
	// +kubebuilder:validation:MaxItems=512
	// +listType=atomic
	// +optional
	Namespaces []NamespaceUsage `json:"namespaces,omitempty"`

	// reportTime is when the agent wrote this. It does so every two minutes, even if nothing has changed.
	// +optional
	ReportTime metav1.Time `json:"reportTime,omitzero"`
}

// NamespaceUsage is one namespace's part of a node's cache.
type NamespaceUsage struct {
	// name of the namespace.
	// +kubebuilder:validation:MaxLength=63
	Name string `json:"name"`
	// quotaBytes is the most that podBytes, prefetchBytes and pageBytes may add up to. It is absent if there is no limit.
	// +optional
	QuotaBytes *int64 `json:"quotaBytes,omitempty"`
	// podBytes is the size of the entries that its pods use or wait for.
	// +optional
	PodBytes int64 `json:"podBytes,omitempty"`
	// prefetchBytes is the size of the further entries that it prefetches.
	// +optional
	PrefetchBytes int64 `json:"prefetchBytes,omitempty"`
	// pageBytes is the size of the cached pages that its pods have read of OnDemand items.
	// +optional
	PageBytes int64 `json:"pageBytes,omitempty"`
	// storedBytes is its part of usedBytes, unused entries included. Each entry counts for one namespace.
	// +optional
	StoredBytes int64 `json:"storedBytes,omitempty"`
	// volumesOverQuota is the number of its pods' volumes that wait with QuotaExceeded.
	// +optional
	VolumesOverQuota int32 `json:"volumesOverQuota,omitempty"`
	// volumesWithoutRoom is the number of its pods' volumes that wait with NoSpace.
	// +optional
	VolumesWithoutRoom int32 `json:"volumesWithoutRoom,omitempty"`
}

// HeldBytes returns what counts against the quota.
func (u NamespaceUsage) HeldBytes() int64 { return u.PodBytes + u.PrefetchBytes + u.PageBytes }

// NodeCacheList is a list of NodeCaches.
//
// +kubebuilder:object:root=true
type NodeCacheList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []NodeCache `json:"items"`
}
