package brokerapi

import (
	"crypto/ed25519"

	"github.com/jobcache/jobcache/internal/content"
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

// Identity holds two certificates, in DER: the caller's node's, and that of the authority behind all nodes and grants.
type Identity struct {
	Certificate []byte `json:"certificate"`
	Authority   []byte `json:"authority"`
}

// PeersRequest asks which nodes to take one entry of a claim's grant from.
type PeersRequest struct {
	AccessRequest
	IdentityRequest
	// Ticket is 0 in a fetch's first request, which puts the node in line.
	Ticket uint64 `json:"ticket,omitempty"`
	// Avoid names the nodes that have failed this fetch.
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
	// Grant is the client certificate, in DER, that opens this entry on any node.
	Grant []byte `json:"grant"`
	// Blob is the entry's, if it has only one. A directory has the digest of its listing, which a peer can then be asked for.
	Blob          *content.Blob `json:"blob,omitempty"`
	ListingDigest string        `json:"listingDigest,omitempty"`
}
