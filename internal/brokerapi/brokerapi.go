// Package brokerapi is the protocol in which an agent asks the controller about its node's volumes:
// JSON over HTTPS, with the agent's service account token. During an upgrade the two sides
// are of different releases, so add fields, and never change what one means.
package brokerapi

import (
	"time"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Audience is the audience of the token that agents present.
const Audience = "jobcache.dev/broker"

// WebhookConfiguration names the MutatingWebhookConfiguration whose CA bundle vouches for the broker too.
const WebhookConfiguration = "jobcache"

// Patience is the longest that the broker keeps a caller waiting for a source before it answers Pending.
const Patience = 5 * time.Second

// ListingTimeout bounds the transfer of one listing.
const ListingTimeout = 10 * time.Minute

// The calls. Each is a POST.
const (
	// PathWanted takes a Claim, and fails with ClaimEnded if nothing waits for it any more.
	PathWanted = "/broker/v1/wanted"
	// PathAssign takes an AssignmentRequest and gives an Assignment.
	PathAssign = "/broker/v1/grant"
	// PathCommitPin takes a CommitPinRequest.
	PathCommitPin = "/broker/v1/settle"
	// PathAccess takes an AccessRequest and gives an Access.
	PathAccess = "/broker/v1/access"
	// PathListing takes an AccessRequest, and gives a directory's packed listing as it is, not in JSON.
	PathListing = "/broker/v1/listing"
	// PathPrefetch takes an AccessRequest whose claim has no pod, and gives a Prefetch.
	PathPrefetch = "/broker/v1/prefetch"
	// PathReadFailed takes a ReadFailure.
	PathReadFailed = "/broker/v1/read-failed"
	// PathDamaged takes a Damage.
	PathDamaged = "/broker/v1/damaged"
)

// Reasons that only the broker gives.
const (
	// Pending means that a source is still being asked: call again at once.
	Pending fault.Reason = "Pending"
	// ClaimEnded means that the claim's pod is gone or going, or was never the caller's.
	ClaimEnded fault.Reason = "ClaimEnded"
	// Superseded means that the job has moved to another assignment.
	Superseded fault.Reason = "Superseded"
)

// Withdrawn reports whether an error means that the claim no longer needs the entry. Another claim may.
func Withdrawn(err error) bool {
	reason := fault.ReasonOf(err)
	return reason == ClaimEnded || reason == Superseded
}

// Claim is one pod's need for one JobCache or, with no pod, that JobCache's prefetch.
type Claim struct {
	Namespace string `json:"namespace"`
	JobCache  string `json:"jobCache"`
	Pod       string `json:"pod"`
	PodUID    string `json:"podUID"`
}

// AssignmentRequest asks which revision a claim gets.
type AssignmentRequest struct {
	Claim Claim `json:"claim"`
	// Failure is set if the node could not get an earlier assignment's items.
	Failure *Failure `json:"failure,omitempty"`
	// Waited is how long the node has been asking for the volume.
	Waited time.Duration `json:"waited,omitempty"`
}

// Failure says why an assignment could not be served.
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
	// Committed says that a pod of the job has had these bytes.
	Committed bool `json:"settled,omitempty"`
	// Remedy is what to add to the message if the revision's bytes turn out to be gone.
	Remedy string `json:"remedy,omitempty"`
	// Delay is how long the mount must wait for kubelet to pick up the pod's corrected environment.
	Delay time.Duration `json:"delay,omitempty"`
}

// CommitPinRequest says that the node holds an assignment's items, and is about to show them to a pod.
type CommitPinRequest struct {
	Claim  Claim  `json:"claim"`
	Serial string `json:"serial"`
	// Digests holds a digest of what the node fetched for each item, so that nodes can agree on one with no version.
	Digests map[content.Key]string `json:"digests,omitempty"`
}

// AccessRequest asks how to fetch one entry of a claim's assignment.
type AccessRequest struct {
	Claim Claim       `json:"claim"`
	Key   content.Key `json:"key"`
	// Reading is set for the pages of a mounted on-demand item. Its pod may be terminating, and the answer has no listing.
	Reading bool `json:"reading,omitempty"`
	// Streams says that the agent knows PathListing.
	Streams bool `json:"streams,omitempty"`
}

// Prefetch is an entry that a JobCache asks a node to keep.
type Prefetch struct {
	Entry content.Entry `json:"entry"`
	// Retention is how long it stays once nothing asks for it.
	Retention time.Duration `json:"retention"`
}

// Access is what it takes to fetch an entry. It holds credentials: never log or store it.
type Access struct {
	URI    string            `json:"uri"`
	Secret map[string][]byte `json:"secret"`
	// Tenant says how names are resolved and which addresses may be dialled.
	Tenant *source.Tenant `json:"tenant,omitempty"`
	// Expected is what the item's spec says of its file. It is not set for Reading.
	Expected source.Expected `json:"expected,omitzero"`
	// Listing is the entry's blobs, as package listing packs them.
	Listing []byte `json:"listing"`
	// ListingDigest is set in place of a long Listing, which PathListing gives.
	ListingDigest string `json:"listingDigest,omitempty"`
}

// ReadFailure says that an on-demand item of a claim's pod could not be read, so that the pod gets an event.
type ReadFailure struct {
	Claim   Claim        `json:"claim"`
	Key     content.Key  `json:"key"`
	Reason  fault.Reason `json:"reason"`
	Message string       `json:"message"`
}

// Damage says that a pod's files have changed on the node's disk, or are right again, so that the pod gets an event.
type Damage struct {
	Claim    Claim  `json:"claim"`
	Repaired bool   `json:"repaired,omitempty"`
	Message  string `json:"message"`
}

// Error is the body of every answer but 200.
type Error struct {
	Reason  fault.Reason `json:"reason"`
	Message string       `json:"message"`
}
