// Package brokerapi defines the protocol in which an agent asks the controller about its node's volumes. It is JSON
// over HTTPS, authenticated with the agent's service account token. During an upgrade the two sides run different
// releases, so fields may be added, but paths and JSON keys must keep their spelling and their meaning.
package brokerapi

import (
	"time"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Audience is the audience of the token that agents present.
const Audience = "jobcache.dev/broker"

// WebhookConfiguration names the MutatingWebhookConfiguration whose CA bundle agents use to verify the broker.
const WebhookConfiguration = "jobcache"

// MaxWait is the longest time that the broker keeps a caller waiting for a source before it answers Pending.
const MaxWait = 5 * time.Second

// ListingTimeout limits how long the transfer of one listing may take.
const ListingTimeout = 10 * time.Minute

// The paths of the broker's calls. Each call is a POST.
const (
	// PathWanted takes a Claim, and fails with ClaimEnded if the claim's pod no longer needs the volume.
	PathWanted = "/broker/v1/wanted"
	// PathAssign takes an AssignmentRequest and returns an Assignment.
	PathAssign = "/broker/v1/grant"
	// PathCommitPin takes a CommitPinRequest.
	PathCommitPin = "/broker/v1/settle"
	// PathAccess takes an AccessRequest and returns an Access.
	PathAccess = "/broker/v1/access"
	// PathListing takes an AccessRequest and returns a directory's packed listing as raw bytes, not as JSON.
	PathListing = "/broker/v1/listing"
	// PathPrefetch takes an AccessRequest whose claim has no pod and returns a Prefetch.
	PathPrefetch = "/broker/v1/prefetch"
	// PathReadFailed takes a ReadFailure.
	PathReadFailed = "/broker/v1/read-failed"
	// PathQuotas takes a list of namespaces and returns a map from each to its amount.Quota.
	PathQuotas = "/broker/v1/quotas"
	// PathDamaged takes a Damage.
	PathDamaged = "/broker/v1/damaged"
)

// Reasons that only the broker gives.
const (
	// Pending means that a source is still being checked. The agent should call again at once.
	Pending fault.Reason = "Pending"
	// ClaimEnded means that the claim's pod has ended, is being deleted, or was never on the caller's node.
	ClaimEnded fault.Reason = "ClaimEnded"
	// Superseded means that the job's pin has moved since the agent got its assignment.
	Superseded fault.Reason = "Superseded"
)

// Withdrawn reports whether an error means that the claim no longer needs the entry. Other claims may still need it.
func Withdrawn(err error) bool {
	reason := fault.ReasonOf(err)
	return reason == ClaimEnded || reason == Superseded
}

// Claim identifies one pod's use of one JobCache. A claim with no pod identifies that JobCache's prefetch.
type Claim struct {
	Namespace string `json:"namespace"`
	// JobCache is NAME, or OWNER/NAME for one that another namespace shares.
	JobCache string `json:"jobCache"`
	Pod      string `json:"pod"`
	PodUID   string `json:"podUID"`
}

// AssignmentRequest asks which revision a claim gets.
type AssignmentRequest struct {
	Claim Claim `json:"claim"`
	// Failure is set if the node could not get an earlier assignment's items.
	Failure *Failure `json:"failure,omitempty"`
	// Waited is how long the node has been asking for the volume.
	Waited time.Duration `json:"waited,omitempty"`
	// HubCache says that the agent can lay out a Hugging Face cache. Agents of earlier releases would leave it out.
	HubCache bool `json:"hubCache,omitempty"`
}

// Failure says why a node could not get an assignment's items.
type Failure struct {
	Serial string       `json:"serial"`
	Reason fault.Reason `json:"reason"`
}

// Assignment is the revision that a claim's job is pinned to.
type Assignment struct {
	// Serial changes whenever the job's pin moves.
	Serial   string           `json:"serial"`
	Job      content.Job      `json:"job"`
	Revision content.Revision `json:"revision"`
	// MustCommit says that the agent may not mount before a CommitPin call has succeeded.
	MustCommit bool `json:"mustSettle,omitempty"`
	// Committed says that the pin is committed, so a pod of the job may already have seen these bytes.
	Committed bool `json:"settled,omitempty"`
	// Remedy is advice for the user, which the agent adds to its error if the revision's bytes are gone.
	Remedy string `json:"remedy,omitempty"`
	// Delay is how long the mount must wait for kubelet to pick up the pod's corrected environment.
	Delay time.Duration `json:"delay,omitempty"`
	// Quota is that of the pod's namespace.
	Quota amount.Quota `json:"quota,omitempty"`
	// UserNamespace says that the pod has hostUsers: false.
	UserNamespace bool `json:"userNamespace,omitempty"`
	// Alongside has the sizes of the entries of the pod's other volumes, if there is a quota.
	Alongside map[content.Key]int64 `json:"alongside,omitempty"`
}

// CommitPinRequest says that the node has an assignment's items, and is about to mount them in a pod.
type CommitPinRequest struct {
	Claim  Claim  `json:"claim"`
	Serial string `json:"serial"`
	// Digests has the digest of what the node fetched for each item. For an item with no version, this is how the
	// broker checks that all of the job's nodes got the same bytes.
	Digests map[content.Key]string `json:"digests,omitempty"`
}

// AccessRequest asks how to fetch one entry of a claim's assignment.
type AccessRequest struct {
	Claim Claim       `json:"claim"`
	Key   content.Key `json:"key"`
	// Reading is set when the agent reads pages of a mounted on-demand item. The pod may then be terminating, and the
	// response has no listing.
	Reading bool `json:"reading,omitempty"`
	// Streams says that the agent can fetch a long listing from PathListing. Agents of earlier releases cannot.
	Streams bool `json:"streams,omitempty"`
}

// Prefetch is an entry that a JobCache asks a node to keep.
type Prefetch struct {
	Entry content.Entry `json:"entry"`
	// Retention is how long the entry stays cached once nothing asks for it.
	Retention time.Duration `json:"retention"`
	// Quota is that of the JobCache's namespace.
	Quota amount.Quota `json:"quota,omitempty"`
}

// Access has what an agent needs to fetch an entry. It holds credentials, so never log or store it.
type Access struct {
	URI    string            `json:"uri"`
	Secret map[string][]byte `json:"secret"`
	// Tenant says how names are resolved and which addresses may be dialled.
	Tenant *source.Tenant `json:"tenant,omitempty"`
	// Expected is what the item's spec says of its file. It is not set for Reading.
	Expected source.Expected `json:"expected,omitzero"`
	// Listing lists the entry's blobs, in the packed format of package listing.
	Listing []byte `json:"listing"`
	// ListingDigest is set instead of Listing if the listing is long. The agent then fetches it from PathListing.
	ListingDigest string `json:"listingDigest,omitempty"`
}

// ReadFailure says that an OnDemand or Streaming item of a claim's pod could not be read, so that the pod gets an event.
type ReadFailure struct {
	Claim   Claim        `json:"claim"`
	Key     content.Key  `json:"key"`
	Reason  fault.Reason `json:"reason"`
	Message string       `json:"message"`
}

// Damage says that a pod's files were damaged on the node's disk, or have been repaired, so that the pod gets an event.
type Damage struct {
	Claim    Claim  `json:"claim"`
	Repaired bool   `json:"repaired,omitempty"`
	Message  string `json:"message"`
}

// Error is the body of every response whose status is not 200.
type Error struct {
	Reason  fault.Reason `json:"reason"`
	Message string       `json:"message"`
}
