package v1alpha1

// The inline CSI volume.
const (
	// DriverName is the name of the CSI driver.
	DriverName = "jobcache.dev"
	// AttributeJobCache is the volume attribute that names the JobCache: NAME, or OWNER/NAME for a shared one.
	AttributeJobCache = "jobCache"
	// ManifestName is the file in each volume that describes it.
	ManifestName = ".jobcache.json"
	// HubCacheName is the directory in a volume that Hugging Face's libraries use as their cache, with spec.hubCache.
	HubCacheName = ".huggingface"
	// DefaultMountPath is where labelled pods see the items, unless spec.mountPath says otherwise.
	DefaultMountPath = "/jobcache"
)

// Labels that users put on pods.
const (
	// LabelUse names the JobCache whose items the pod gets.
	LabelUse = "jobcache.dev/use"
	// LabelJob makes one job of all the pods in a namespace that share its value.
	LabelJob = "jobcache.dev/job"
)

// Annotations that users put on labelled pods.
const (
	// AnnotationNamespace names the namespace of the JobCache in LabelUse, if that is a shared one.
	AnnotationNamespace = "jobcache.dev/namespace"
	// AnnotationAlsoUse lists more JobCaches with commas, as NAME or OWNER/NAME. Each is mounted at its own mountPath.
	AnnotationAlsoUse = "jobcache.dev/also-use"
	// AnnotationContainers lists with commas the only containers that get the items.
	AnnotationContainers = "jobcache.dev/containers"
)

// AnnotationQuota is the most of one node's cache that the annotated Namespace may hold, such as 200Gi or 25%.
const AnnotationQuota = "jobcache.dev/quota"

// What jobcache itself writes on pods.
const (
	// LabelJobID holds the id of the pod's job, as in JobCache.status.jobs.
	LabelJobID = "jobcache.dev/job-id"
	// LabelRevision holds the revision that the pod has of the JobCache that LabelUse names. It is set before the pod starts.
	LabelRevision = "jobcache.dev/revision"
	// AnnotationPinPrefix, followed by a JobCache's name, holds a copy of the pin through which the pod has that JobCache.
	// For a shared JobCache, a hash stands for the name.
	AnnotationPinPrefix = "pin.jobcache.dev/"
	// AnnotationJobName holds the job's "Kind/name".
	AnnotationJobName = "jobcache.dev/job-name"
	// AnnotationFiles holds the value of JOBCACHE_FILES.
	AnnotationFiles = "jobcache.dev/files"
	// AnnotationArchives holds the value of JOBCACHE_ARCHIVES.
	AnnotationArchives = "jobcache.dev/archives"
	// AnnotationClasspath holds the value of JOBCACHE_CLASSPATH, on a pod that has that variable.
	AnnotationClasspath = "jobcache.dev/classpath"
	// AnnotationLinks holds the paths of the items that also appear in the working directory.
	AnnotationLinks = "jobcache.dev/links"
	// AnnotationMounts holds "PATH:MOUNTPATH" for each item that has a mountPath.
	AnnotationMounts = "jobcache.dev/mounts"
	// AnnotationHubCache holds the value of HF_HUB_CACHE, on a pod whose JobCache has hubCache.
	AnnotationHubCache = "jobcache.dev/hub-cache"
	// AnnotationEnvironmentChanged holds the time when those values were corrected on a pod that already had a node.
	AnnotationEnvironmentChanged = "jobcache.dev/environment-changed"
	// AnnotationAwaited lists the JobCaches that did not exist when the pod was created, so that its mounts are a guess.
	AnnotationAwaited = "jobcache.dev/awaited"
)

// GateJobCache is the scheduling gate that holds a pod until the JobCaches in AnnotationAwaited exist.
const GateJobCache = "jobcache.dev/wait-for-jobcache"

// TaintAgentNotReady keeps pods off a new node. The agent removes it once kubelet knows the driver.
const TaintAgentNotReady = "jobcache.dev/agent-not-ready"

// TaintAgentNotReadyForAutoscaler is the same taint under a key that cluster-autoscaler knows to be temporary.
const TaintAgentNotReadyForAutoscaler = "startup-taint.cluster-autoscaler.kubernetes.io/jobcache"

// Condition types.
const (
	// ConditionResolved is true while a JobCache's sources are pinned.
	ConditionResolved = "Resolved"
	// ConditionReady is true while a JobCache is resolved and its content is not known to be bad,
	// and while a CacheEntry is whole on its node's disk.
	ConditionReady = "Ready"
)

// Reasons of conditions and events, other than why an item cannot be had: docs/troubleshooting.md lists those.
const (
	// ReasonResolved says that the sources were checked and pinned.
	ReasonResolved = "Resolved"
	// ReasonCached says that an entry is whole on disk.
	ReasonCached = "Cached"
	// ReasonFetching says that an entry is being downloaded or unpacked.
	ReasonFetching = "Fetching"
	// ReasonNewRevision says that the spec or a source has changed.
	ReasonNewRevision = "NewRevision"
	// ReasonUnversioned warns that a source cannot tell one version from the next, so each job fetches it anew.
	ReasonUnversioned = "Unversioned"
	// ReasonNotStreamed warns that a Streaming item acts as Eager, because of its source.
	ReasonNotStreamed = "NotStreamed"
	// ReasonNoBytecode warns that an item is a Python environment that must be compiled at each start.
	ReasonNoBytecode = "NoBytecode"
	// ReasonDiskUnavailable warns, on a Node, that a cache disk is full, read-only, failing or missing.
	ReasonDiskUnavailable = "CacheDiskUnavailable"
	// ReasonDiskAvailable says that such a disk has recovered.
	ReasonDiskAvailable = "CacheDiskAvailable"
	// ReasonCacheDamaged warns a pod that bytes in its volume have changed on the node's disk.
	ReasonCacheDamaged = "CacheDamaged"
	// ReasonCacheRepaired says that the pod has the right bytes again.
	ReasonCacheRepaired = "CacheRepaired"
)

// Visibility says who may share a cached copy.
// +kubebuilder:validation:Enum=Public;Private
type Visibility string

const (
	// Public entries are shared by every namespace on a node.
	Public Visibility = "Public"
	// Private entries are shared only within one namespace.
	Private Visibility = "Private"
)
