package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// CacheEntry is one cached item on one node. That node's agent reports on it.
// Deleting a CacheEntry evicts the entry if no job uses it. If a job does, the agent creates the CacheEntry again.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:resource:scope=Cluster,shortName=ce
// +kubebuilder:selectablefield:JSONPath=`.spec.nodeName`
// +kubebuilder:printcolumn:name="Node",type=string,JSONPath=`.spec.nodeName`
// +kubebuilder:printcolumn:name="State",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name="Refs",type=integer,JSONPath=`.status.refCount`
// +kubebuilder:printcolumn:name="Size",type=string,JSONPath=`.status.size`
// +kubebuilder:printcolumn:name="Item",type=string,JSONPath=`.status.item`
// +kubebuilder:printcolumn:name="Version",type=string,JSONPath=`.spec.version`
// +kubebuilder:printcolumn:name="Held-By",type=string,JSONPath=`.status.heldBy`
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name="URI",type=string,priority=1,JSONPath=`.spec.uri`
// +kubebuilder:printcolumn:name="Visibility",type=string,priority=1,JSONPath=`.spec.visibility`
// +kubebuilder:printcolumn:name="Disk",type=string,priority=1,JSONPath=`.status.disk`
// +kubebuilder:printcolumn:name="Eviction",type=string,priority=1,JSONPath=`.status.evictionTime`
type CacheEntry struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// spec says what the entry is, and what should become of it.
	// +required
	Spec CacheEntrySpec `json:"spec"`
	// status is written by the node's agent alone.
	// +optional
	Status CacheEntryStatus `json:"status,omitzero"`
}

// EvictionPolicy says when an entry that no job uses is deleted.
// +kubebuilder:validation:Enum=WhenExpired;WhenUnused
type EvictionPolicy string

const (
	// WhenExpired keeps an unused entry for its retention.
	WhenExpired EvictionPolicy = "WhenExpired"
	// WhenUnused deletes an entry as soon as no job uses it.
	WhenUnused EvictionPolicy = "WhenUnused"
)

// CacheEntrySpec describes an entry.
//
// +kubebuilder:validation:XValidation:rule="has(self.version) == has(oldSelf.version) && has(self.digestKey) == has(oldSelf.digestKey) && has(self.tenantNamespace) == has(oldSelf.tenantNamespace) && has(self.fetchPolicy) == has(oldSelf.fetchPolicy)",message="what an entry is cannot change"
type CacheEntrySpec struct {
	// nodeName is the node that holds the entry.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	NodeName string `json:"nodeName"`

	// key is a hash of everything that decides the entry's bytes. It is the same on every node.
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{32}$`
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	Key string `json:"key"`

	// digestKey is set if the item has a sha256, and may be set for a file from the Hugging Face Hub.
	// Once the entry is ready, it serves every item with the same digestKey.
	// +kubebuilder:validation:MaxLength=32
	// +optional
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	DigestKey string `json:"digestKey,omitempty"`

	// uri is where the entry came from, without user info or query.
	// +kubebuilder:validation:MaxLength=20480
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	URI string `json:"uri"`

	// version is the version that the source gave the item, such as an ETag or a commit.
	// +kubebuilder:validation:MaxLength=256
	// +optional
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	Version string `json:"version,omitempty"`

	// type is File, Directory or Archive. An archive is stored unpacked.
	// +kubebuilder:validation:Enum=File;Directory;Archive
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	Type string `json:"type"`

	// fetchPolicy is OnDemand if the node keeps only the pages that were read.
	// +optional
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	FetchPolicy FetchPolicy `json:"fetchPolicy,omitempty"`

	// visibility is Public if every namespace may share the entry, and otherwise Private.
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	Visibility Visibility `json:"visibility"`

	// tenantNamespace is the namespace whose JobCaches alone may use a private entry.
	// +kubebuilder:validation:MaxLength=63
	// +optional
	// +kubebuilder:validation:XValidation:rule="self == oldSelf",message="what an entry is cannot change"
	TenantNamespace string `json:"tenantNamespace,omitempty"`

	// requestedBy are the JobCaches that prefetch the entry to this node.
	// The entry does not expire while the list has any.
	// +listType=atomic
	// +optional
	RequestedBy []JobCacheReference `json:"requestedBy,omitempty"`

	// evictionPolicy says when an unused entry is deleted. With WhenExpired it stays for its retention.
	// With WhenUnused it is deleted as soon as no job uses it.
	// +kubebuilder:default=WhenExpired
	// +optional
	EvictionPolicy EvictionPolicy `json:"evictionPolicy,omitempty"`
}

// CacheEntryStatus is the agent's report.
type CacheEntryStatus struct {
	// refCount is the number of jobs, not pods, that use the entry on this node.
	// +optional
	RefCount int32 `json:"refCount"`

	// jobs lists the first 32 jobs that use the entry.
	// +kubebuilder:validation:MaxItems=32
	// +listType=atomic
	// +optional
	Jobs []JobReference `json:"jobs,omitempty"`

	// heldBy names the namespaces whose pods or prefetches hold the entry: the first three, and how many more there are.
	// +optional
	HeldBy string `json:"heldBy,omitempty"`

	// item is the name that the entry's latest pod has for it. If that is not known, it is the end of the URI.
	// +optional
	Item string `json:"item,omitempty"`

	// size is diskBytes, for people to read. During a download it is how much has come, as in "12 MiB of 2.0 GiB".
	// +optional
	Size string `json:"size,omitempty"`

	// diskBytes is the space that the entry takes.
	// +optional
	DiskBytes int64 `json:"diskBytes"`

	// packedBytes is the additional space that the entry's packed archives take.
	// The node keeps them for peers until it needs the space.
	// +optional
	PackedBytes int64 `json:"packedBytes,omitempty"`

	// manifestDigest is the digest of the entry's manifest, which lists its files and their hashes.
	// It is the same on all nodes that have the same bytes.
	// +optional
	// +kubebuilder:validation:MaxLength=128
	ManifestDigest string `json:"manifestDigest,omitempty"`

	// fetchedBytes is how many bytes have been downloaded for the entry.
	// +optional
	FetchedBytes int64 `json:"fetchedBytes"`

	// disk is the path, among the chart's cache.disks, that holds the entry.
	// +optional
	Disk string `json:"disk,omitempty"`

	// fetchedFrom is where most of the bytes came from: Origin, or Peer for other nodes.
	// +optional
	FetchedFrom string `json:"fetchedFrom,omitempty"`

	// readyTime is when the entry became complete.
	// +optional
	ReadyTime *metav1.Time `json:"readyTime,omitempty"`

	// fetchDuration is how long it took to download, unpack and flush.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:Pattern=`^([0-9]{1,5}(\.[0-9]{1,3})?(ms|s|m|h)){1,4}$`
	// +optional
	FetchDuration *metav1.Duration `json:"fetchDuration,omitempty"`

	// evictionTime is when the entry will be deleted, unless a job uses it first.
	// It is absent while the entry is in use.
	// +optional
	EvictionTime *metav1.Time `json:"evictionTime,omitempty"`

	// conditions has the condition Ready. Its reason is Cached or Fetching, or says why the fetch failed.
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Where an entry came from: its source, or other nodes.
const (
	FetchedFromOrigin = "Origin"
	FetchedFromPeer   = "Peer"
)

// JobReference names a job.
type JobReference struct {
	// namespace of the job's pods.
	Namespace string `json:"namespace"`
	// kind is the kind of the pods' launcher or owner. It is Pod for a pod with no owner,
	// and Label for pods that share a jobcache.dev/job label.
	Kind string `json:"kind"`
	// name is the owner's or the pod's name, or the label's value.
	Name string `json:"name"`
	// id is the value of the label jobcache.dev/job-id on the job's pods.
	// +optional
	ID string `json:"id,omitempty"`
	// revisions maps the name of each JobCache through which the job uses the entry to the job's revision of it.
	// The controller can recover a lost pin from this.
	// +optional
	Revisions map[string]string `json:"revisions,omitempty"`
}

// CacheEntryList is a list of CacheEntries.
//
// +kubebuilder:object:root=true
type CacheEntryList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []CacheEntry `json:"items"`
}
