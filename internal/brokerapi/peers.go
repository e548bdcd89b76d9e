package brokerapi

import (
	"crypto/ed25519"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// The calls about peers.
const (
	// PathIdentity takes an IdentityRequest and gives an Identity.
	PathIdentity = "/broker/v1/identity"
	// PathPeers takes a PeersRequest and gives a Peers.
	PathPeers = "/broker/v1/peers"
)

// IdentityRequest asks for the certificate with which an agent serves its peers.
type IdentityRequest struct {
	PublicKey ed25519.PublicKey `json:"publicKey"`
}

// Identity holds two certificates, in DER: the caller's node's, and that of the authority behind all node and client certificates.
type Identity struct {
	Certificate []byte `json:"certificate"`
	Authority   []byte `json:"authority"`
}

// Want says what a node wants of its peers.
type Want uint8

// Published asks for the entry's blobs as the source published them.
const Published Want = 0

const (
	// Unpacked asks for nodes that have the whole entry, whether or not they still have its archives as published.
	// The caller does not join the line.
	Unpacked Want = 1 << iota
	// NoPeers says that the caller is going to the origin.
	NoPeers
)

// PeersRequest asks which nodes to take one entry of a claim's revision from.
type PeersRequest struct {
	AccessRequest
	IdentityRequest
	Want Want `json:"want,omitempty"`
	// Ticket is 0 in a fill's first request, which puts the node in line.
	Ticket uint64 `json:"ticket,omitempty"`
	// Avoid names the nodes that have failed this fill.
	Avoid []string `json:"avoid,omitempty"`
}

// Peers says where a node takes an entry from.
type Peers struct {
	Identity
	pipeline.Choice
	// Ticket is the node's place in line.
	Ticket uint64 `json:"ticket"`
	// Behind means that the replica cannot see the whole line yet, so there is no Choice: ask again, with the ticket.
	Behind bool `json:"behind,omitempty"`
	// ClientCert is the certificate, in DER, that opens this entry on any node.
	ClientCert []byte `json:"grant"`
	// Permit is set if the node is sent to the origin. It lets the node sign the hashes of what it gets there.
	Permit peercert.Permit `json:"permit,omitempty"`
	// ManifestDigest is that of the entry's recorded manifest, if there is one.
	ManifestDigest string `json:"manifestDigest,omitempty"`
	// Blob is the entry's, if it has only one. A directory has the digest of its listing, which a peer can then be asked for.
	Blob          *content.Blob `json:"blob,omitempty"`
	ListingDigest string        `json:"listingDigest,omitempty"`
}
