package brokerapi

import (
	"crypto/ed25519"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// The paths of the calls about peers.
const (
	// PathIdentity takes an IdentityRequest and returns an Identity.
	PathIdentity = "/broker/v1/identity"
	// PathPeers takes a PeersRequest and returns a Peers.
	PathPeers = "/broker/v1/peers"
)

// IdentityRequest asks for the certificate with which an agent serves its peers.
type IdentityRequest struct {
	PublicKey ed25519.PublicKey `json:"publicKey"`
}

// Identity holds the caller's server certificate, and the certificate of the authority that signs all server and client
// certificates. Both are in DER.
type Identity struct {
	Certificate []byte `json:"certificate"`
	Authority   []byte `json:"authority"`
}

// Want says what a node wants from its peers.
type Want uint8

// Published asks for the entry's blobs as the source published them.
const Published Want = 0

const (
	// Unpacked asks for nodes that have the complete entry, whether or not they still have its original archives. The
	// caller gets no ticket, so no other node is told to download from it.
	Unpacked Want = 1 << iota
	// NoPeers says that the caller will download from the origin.
	NoPeers
	// Pages asks for the other nodes that read an on-demand entry. The request must be for Reading.
	Pages
)

// MaxReaders is the most nodes in Peers.Readers.
const MaxReaders = 16

// PeersRequest asks from which nodes to download one entry of a claim's revision.
type PeersRequest struct {
	AccessRequest
	IdentityRequest
	Want Want `json:"want,omitempty"`
	// Ticket is 0 in a fill's first request. Later requests repeat the ticket that the first one got.
	Ticket uint64 `json:"ticket,omitempty"`
	// Avoid names the nodes that have failed during this fill.
	Avoid []string `json:"avoid,omitempty"`
}

// Peers says where a node downloads an entry from.
type Peers struct {
	Identity
	pipeline.Choice
	// Readers is the answer to Pages.
	Readers []pipeline.Peer `json:"readers,omitempty"`
	// Ticket is the node's place in the order in which nodes began to fetch the entry.
	Ticket uint64 `json:"ticket"`
	// Behind means that this controller replica has not yet seen all earlier tickets, so Choice is empty. The agent
	// should ask again with the same ticket.
	Behind bool `json:"behind,omitempty"`
	// ClientCert is the certificate, in DER, with which the caller can download this entry from any node.
	ClientCert []byte `json:"grant"`
	// Permit is set if the node is sent to the origin. It lets the node sign the hashes of what it gets there.
	Permit peercert.Permit `json:"permit,omitempty"`
	// ManifestDigest is the digest of the entry's trusted manifest, if there is one.
	ManifestDigest string `json:"manifestDigest,omitempty"`
	// Blob is set for an entry with a single blob. For a directory ListingDigest is set instead, so that the agent can
	// get the listing from a peer and verify it.
	Blob          *content.Blob `json:"blob,omitempty"`
	ListingDigest string        `json:"listingDigest,omitempty"`
}
