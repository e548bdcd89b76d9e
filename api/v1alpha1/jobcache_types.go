package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// JobCache lists files and archives that pods need. Label a pod `jobcache.dev/use: NAME`
// and it starts with them mounted read-only, from a copy that its node fetched once.
//
// +kubebuilder:object:root=true
// +kubebuilder:subresource:status
// +kubebuilder:resource:shortName=jc
// +kubebuilder:validation:XValidation:rule="size(self.metadata.name) <= 63",message="the name must have at most 63 characters, as pods give it in a label"
// +kubebuilder:printcolumn:name="Ready",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name="Reason",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name="Revision",type=string,JSONPath=`.status.revision`
// +kubebuilder:printcolumn:name="Size",type=string,JSONPath=`.status.size`
// +kubebuilder:printcolumn:name="Jobs",type=integer,JSONPath=`.status.jobCount`
// +kubebuilder:printcolumn:name="Nodes",type=integer,JSONPath=`.status.nodeCounts.ready`
// +kubebuilder:printcolumn:name="Fetching",type=integer,JSONPath=`.status.nodeCounts.fetching`
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name="Message",type=string,priority=1,JSONPath=`.status.conditions[?(@.type=="Ready")].message`
type JobCache struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// spec lists the items and says how they are served.
	// +required
	Spec JobCacheSpec `json:"spec"`
	// status shows what the sources hold, and which jobs and nodes use it.
	// +optional
	Status JobCacheStatus `json:"status,omitzero"`
}

// JobCacheSpec is what a user asks for.
//
// +kubebuilder:validation:XValidation:rule="(has(self.files) ? size(self.files) : 0) + (has(self.archives) ? size(self.archives) : 0) > 0",message="list at least one item, under files or archives"
// +kubebuilder:validation:XValidation:rule="(has(self.files) ? size(self.files) : 0) + (has(self.archives) ? size(self.archives) : 0) <= 128",message="a JobCache has at most 128 items; a directory or an archive counts as one"
type JobCacheSpec struct {
	// files are served as they are. A URI that names a directory is served as a directory.
	// +kubebuilder:validation:MaxItems=128
	// +listType=atomic
	// +optional
	Files []File `json:"files,omitempty"`

	// archives are served unpacked, each as a directory. The format is detected from the content. It may be
	// zip, jar or tar, plain or compressed with gzip, zstd, xz or bzip2.
	// +kubebuilder:validation:MaxItems=128
	// +listType=atomic
	// +optional
	Archives []Archive `json:"archives,omitempty"`

	// baseURI is the base for each URI that has no scheme, for example "hdfs://namenode:8020/".
	// The default is the chart's sources.baseURI.
	// +kubebuilder:validation:MaxLength=2048
	// +optional
	BaseURI string `json:"baseURI,omitempty"`

	// mountPath is where labelled pods see the items.
	// +kubebuilder:default="/jobcache"
	// +kubebuilder:validation:MaxLength=256
	// +kubebuilder:validation:XValidation:rule="self.matches('^(/+[^/:,[:cntrl:]]+)+/*$') && !self.matches('/[.][.]?(/|$)')",message="must be an absolute path below /, with no colon, comma, . or .. in it"
	// +optional
	MountPath string `json:"mountPath,omitempty"`

	// workingDirLinks makes each item also appear in the workingDir of a labelled pod's containers, beside
	// the image's own files. A pod is refused if none of its containers sets a workingDir.
	// +optional
	WorkingDirLinks bool `json:"workingDirLinks,omitempty"`

	// hubCache lets Hugging Face's libraries find the hf:// files by their repository's id, with no network.
	// It sets HF_HUB_CACHE in a labelled pod, and HF_HUB_OFFLINE=1 unless the container's env sets that.
	// +optional
	HubCache bool `json:"hubCache,omitempty"`

	// maxAge is how old a check of the sources may be when a new job starts.
	// With 10m, a new job reuses a check from the last ten minutes.
	// With 0s, the default, every new job sees the current files.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="self.matches('^(0|([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h)){1,4})$')",message="must be a duration such as 90s, 10m or 168h"
	// +optional
	MaxAge *metav1.Duration `json:"maxAge,omitempty"`

	// staleIfError lets new jobs start on an item's last known version while its source is unreachable.
	// They may do so until maxAge plus this time has passed since the version was last seen. With 0s they wait.
	// The default is the chart's sources.staleIfError.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="self.matches('^(0|([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h)){1,4})$')",message="must be a duration such as 90s, 10m or 168h"
	// +optional
	StaleIfError *metav1.Duration `json:"staleIfError,omitempty"`

	// retention is how long entries stay on a node after the last job there has used them. If several JobCaches share
	// an entry, the longest retention counts. An entry can be evicted earlier if the node needs space.
	// The default is the chart's cache.retention. A longer time than its cache.maxRetention counts as that.
	// +kubebuilder:validation:Type=string
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="self.matches('^(0|([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h)){1,4})$')",message="must be a duration such as 90s, 10m or 168h"
	// +optional
	Retention *metav1.Duration `json:"retention,omitempty"`

	// placement says how labelled pods are steered towards the nodes that have their data.
	// +kubebuilder:default={}
	// +optional
	Placement Placement `json:"placement,omitzero"`

	// prefetch downloads the items to nodes before any pod needs them, and keeps them there.
	// An empty prefetch chooses all nodes, including those that join later.
	// The sources are then checked every 5 minutes, or every maxAge if that is longer.
	// +optional
	Prefetch *Prefetch `json:"prefetch,omitempty"`

	// shareWith lets the pods of other namespaces use this JobCache, with its credentials, which they never see.
	// +optional
	ShareWith *ShareWith `json:"shareWith,omitempty"`
}

// Item is what files and archives have in common.
type Item struct {
	// uri says where the item is. Its scheme is http, https, hdfs, webhdfs, swebhdfs, s3, s3a, gs, az, abfs, abfss,
	// wasb, wasbs, hf or oci.
	// A #fragment sets the item's name, or gives a digest to verify, as in #sha256=HEX.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=4096
	// +required
	URI string `json:"uri"`

	// name is the item's name in the volume. The default is the URI's #fragment, or else its
	// last path element with the extension. Names must differ in more than letter case.
	// +kubebuilder:validation:MaxLength=255
	// +optional
	Name string `json:"name,omitempty"`

	// mountPath is another path at which labelled pods see this item, such as /mnt/models.
	// Its parent directory keeps the image's files.
	// +kubebuilder:validation:MaxLength=256
	// +kubebuilder:validation:XValidation:rule="self.matches('^(/+[^/:,[:cntrl:]]+)+/*$') && !self.matches('/[.][.]?(/|$)')",message="must be an absolute path below /, with no colon, comma, . or .. in it"
	// +optional
	MountPath string `json:"mountPath,omitempty"`

	// sha256 is the digest of the bytes as published, in hex. Bytes that do not match are never mounted.
	// It cannot be used for a directory or with OnDemand.
	// +kubebuilder:validation:MaxLength=80
	// +kubebuilder:validation:Pattern=`^\s*(sha256:)?[0-9a-fA-F]{64}\s*$`
	// +optional
	SHA256 string `json:"sha256,omitempty"`

	// secretRef names a Secret in this namespace that holds the source's credentials.
	// The Secret is read again for each attempt, and when the source rejects credentials during a download.
	// +optional
	SecretRef *SecretReference `json:"secretRef,omitempty"`

	// serviceAccountName names a ServiceAccount in this namespace, whose AWS, Google or Azure identity reaches the source.
	// The chart's workloadIdentity must enable that cloud. The item is private.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$`
	// +optional
	ServiceAccountName string `json:"serviceAccountName,omitempty"`

	// classpath puts the file, or the archive's directory, on a labelled pod's Java class path.
	// A directory of jars is added as dir/*.
	// +optional
	Classpath bool `json:"classpath,omitempty"`
}

// SecretReference names a Secret in the JobCache's namespace.
type SecretReference struct {
	// name of the Secret.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$`
	// +required
	Name string `json:"name"`
}

// File is a file or a directory, served as it is.
type File struct {
	Item `json:",inline"`

	// include takes only those files of a directory that match these gitignore patterns.
	// The default is all files.
	// +kubebuilder:validation:MaxItems=64
	// +kubebuilder:validation:items:MaxLength=256
	// +listType=atomic
	// +optional
	Include []string `json:"include,omitempty"`

	// exclude leaves out the files of a directory that match these gitignore patterns, even if include matches them.
	// +kubebuilder:validation:MaxItems=64
	// +kubebuilder:validation:items:MaxLength=256
	// +listType=atomic
	// +optional
	Exclude []string `json:"exclude,omitempty"`

	// fetchPolicy says when the item is downloaded. With Eager, the default, a pod starts once the node has all of it.
	// With Streaming, the pod starts at once while all of it is downloaded, and a read waits for its bytes.
	// With OnDemand, the pod starts at once, and only the pages that it reads are downloaded and cached.
	// OnDemand cannot be used with sha256.
	// +optional
	FetchPolicy FetchPolicy `json:"fetchPolicy,omitempty"`
}

// FetchPolicy says when an item's bytes are fetched.
// +kubebuilder:validation:Enum=Eager;Streaming;OnDemand
type FetchPolicy string

const (
	// Eager fetches all of an item before a pod starts.
	Eager FetchPolicy = "Eager"
	// Streaming fetches all of an item while its pods run.
	Streaming FetchPolicy = "Streaming"
	// OnDemand fetches the pages that pods read.
	OnDemand FetchPolicy = "OnDemand"
)

// Archive is a file that is served unpacked.
type Archive struct {
	Item `json:",inline"`

	// stripComponents drops this many leading directories from each path, as in tar.
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:Maximum=255
	// +optional
	StripComponents int32 `json:"stripComponents,omitempty"`

	// fetchPolicy can only be Eager, as an archive must be unpacked.
	// +kubebuilder:validation:MaxLength=16
	// +kubebuilder:validation:XValidation:rule="self != 'OnDemand' && self != 'Streaming'",message="an archive must be fetched whole to be unpacked; remove fetchPolicy, or list it under files to read it packed"
	// +optional
	FetchPolicy FetchPolicy `json:"fetchPolicy,omitempty"`
}

// JobCacheStatus is what the controller has found.
type JobCacheStatus struct {
	// observedGeneration is the generation of the spec that was last checked.
	// +optional
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`

	// revision identifies the spec together with each item's version, as of the last check.
	// While a source is unreachable, it stays the last one that was found.
	// +optional
	Revision string `json:"revision,omitempty"`

	// lastCheckTime is when the check that gave this status began.
	// +optional
	LastCheckTime *metav1.Time `json:"lastCheckTime,omitempty"`

	// items lists the revision's files, and then its archives.
	// +listType=atomic
	// +optional
	Items []ItemStatus `json:"items,omitempty"`

	// size is that of the items together, as published, for people to read. A + means that some item's is unknown.
	// +optional
	Size string `json:"size,omitempty"`

	// jobCount is the number of jobs that were pinned to some revision and still have a pod.
	// +optional
	JobCount int32 `json:"jobCount"`

	// jobs lists the newest 32 of those jobs.
	// +kubebuilder:validation:MaxItems=32
	// +listType=atomic
	// +optional
	Jobs []JobStatus `json:"jobs,omitempty"`

	// usedBy lists the other namespaces that have some of those jobs, by name. It has at most 256.
	// +kubebuilder:validation:MaxItems=256
	// +listType=atomic
	// +optional
	UsedBy []NamespaceJobs `json:"usedBy,omitempty"`

	// revisions lists the revisions that those jobs are pinned to, newest first. It has at most 64.
	// +kubebuilder:validation:MaxItems=64
	// +listType=atomic
	// +optional
	Revisions []RevisionStatus `json:"revisions,omitempty"`

	// nodeCounts counts the nodes that have the revision, are fetching it, or have failed to get it.
	// +optional
	NodeCounts NodeCounts `json:"nodeCounts"`

	// conditions has up to three conditions. Resolved is true if each item's version has been found.
	// Ready is true if, in addition, the content is not known to be bad.
	// With spec.prefetch, Prefetched is true if every chosen node has the revision.
	// +listType=map
	// +listMapKey=type
	// +optional
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// ItemStatus is one item of a revision.
type ItemStatus struct {
	// name is the item's name in the volume.
	Name string `json:"name"`
	// version is how the source identifies the content: an ETag, a version id, an mtime and length, a commit
	// or a digest. It is empty if the source has no versions.
	// +optional
	Version string `json:"version,omitempty"`
	// lastSeenTime is when the source last showed this version. It is absent if that was at lastCheckTime.
	// +optional
	LastSeenTime *metav1.Time `json:"lastSeenTime,omitempty"`
	// sizeBytes is the size as published, before any unpacking. It is absent if the source does not state it.
	// +optional
	SizeBytes *int64 `json:"sizeBytes,omitempty"`
	// visibility is Public if all namespaces share a node's copy, and Private if only this one and those that it is shared with use it.
	Visibility Visibility `json:"visibility"`
	// keys identifies the item's CacheEntries: each has one of these as its key or its digestKey.
	// +kubebuilder:validation:MaxItems=2
	// +listType=atomic
	// +optional
	Keys []string `json:"keys,omitempty"`
}

// JobStatus is a set of pods that all see the same bytes.
type JobStatus struct {
	// id is the value of the label jobcache.dev/job-id on the job's pods.
	ID string `json:"id"`
	// namespace is that of the job's pods, if it is not the JobCache's.
	// +optional
	Namespace string `json:"namespace,omitempty"`
	// kind is the kind of the pods' launcher or owner. It is Pod for a pod with no owner,
	// and Label for pods that share a jobcache.dev/job label.
	Kind string `json:"kind"`
	// name is the owner's or the pod's name, or the label's value.
	Name string `json:"name"`
	// revision is the one that the job is pinned to.
	Revision string `json:"revision"`
}

// RevisionStatus is a revision that jobs use.
type RevisionStatus struct {
	// id is the value of the label jobcache.dev/revision on the pods that have it.
	ID string `json:"id"`
	// jobCount is the number of jobs that are pinned to it.
	JobCount int32 `json:"jobCount"`
	// items lists the revision's items. It is absent if the revision's record is lost,
	// or if the items of newer revisions already take 256 KiB.
	// +listType=atomic
	// +optional
	Items []ItemVersion `json:"items,omitempty"`
}

// ItemVersion is the version of one item in a revision.
type ItemVersion struct {
	// name is the item's name in the volume.
	Name string `json:"name"`
	// version is how the source identifies the content. It is empty if the source has no versions.
	// +optional
	Version string `json:"version,omitempty"`
}

// NodeCounts counts nodes by their state.
type NodeCounts struct {
	// ready nodes hold every item.
	// +optional
	Ready int32 `json:"ready"`
	// fetching nodes are downloading or unpacking an item.
	// +optional
	Fetching int32 `json:"fetching"`
	// failed nodes could not get an item.
	// +optional
	Failed int32 `json:"failed"`
}

// JobCacheList is a list of JobCaches.
//
// +kubebuilder:object:root=true
type JobCacheList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []JobCache `json:"items"`
}
