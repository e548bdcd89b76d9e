package peercert

import (
	"crypto/ed25519"
	"crypto/x509"
	"fmt"
	"slices"
	"sync"

	"github.com/jobcache/jobcache/internal/content"
)

// Permit proves that the controller has sent a node to an entry's origin. Other nodes trust only the hashes that such a
// node has signed. It consists of the node's public key, followed by the authority's signature over that key and the
// entry's key.
type Permit []byte

const permitSize = ed25519.PublicKeySize + ed25519.SignatureSize

// permitText returns what the authority signs. It and signedText have different prefixes, so that neither signature can
// be mistaken for the other, or for one in a TLS handshake.
func permitText(entry content.Key, node []byte) []byte {
	return fmt.Appendf(nil, "jobcache permit %s %x", entry, node)
}

func signedText(entry content.Key, statement []byte) []byte {
	return fmt.Appendf(nil, "jobcache piece %s %s", entry, statement)
}

// Permit returns a permit for an entry, for the node with the given public key.
func (a *Authority) Permit(entry content.Key, node ed25519.PublicKey) Permit {
	return slices.Concat([]byte(node), ed25519.Sign(a.key, permitText(entry, node)))
}

// Sign returns a signature that includes the permit, so that any node can verify it.
func (p Permit) Sign(key ed25519.PrivateKey, entry content.Key, statement []byte) []byte {
	return slices.Concat([]byte(p), ed25519.Sign(key, signedText(entry, statement)))
}

// Verifier checks the signatures of one entry. It is safe for concurrent use.
type Verifier struct {
	// valid caches the permits that have been verified, since nearly all of an entry's signatures carry the same one.
	valid sync.Map
}

// Verify reports whether a node that has the authority's permit for the entry has signed the statement.
func (v *Verifier) Verify(authority *x509.Certificate, entry content.Key, statement, signature []byte) bool {
	authorityKey, ok := authority.PublicKey.(ed25519.PublicKey)
	if !ok || len(signature) != permitSize+ed25519.SignatureSize {
		return false
	}
	permit, node := signature[:permitSize], signature[:ed25519.PublicKeySize]
	if _, known := v.valid.Load(string(permit)); !known {
		if !ed25519.Verify(authorityKey, permitText(entry, node), permit[len(node):]) {
			return false
		}
		v.valid.Store(string(permit), nil)
	}
	return ed25519.Verify(node, signedText(entry, statement), signature[permitSize:])
}
