// Package peercert issues the certificates with which agents authenticate each other. An identity is a server
// certificate that names a node. A client certificate names a node and the one entry that it may download. Neither is
// of any use without the agent's private key.
package peercert

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"math/big"
	"strconv"
	"time"

	"github.com/jobcache/jobcache/internal/content"
)

const (
	identityLifetime = 24 * time.Hour
	clientLifetime   = time.Hour
	// clockSkew is how far a node's clock may be behind the controller's.
	clockSkew = time.Hour
)

// Authority signs identities, client certificates and permits.
type Authority struct {
	Certificate *x509.Certificate
	key         ed25519.PrivateKey
}

// NewAuthority derives an authority from a seed, so that all replicas with the same seed have the same authority.
func NewAuthority(seed [ed25519.SeedSize]byte) (*Authority, error) {
	key := ed25519.NewKeyFromSeed(seed[:])
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "jobcache peers"},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(der)
	return &Authority{Certificate: certificate, key: key}, err
}

// ServerName is the name in a node's identity.
func ServerName(node string) string { return string(content.KeyOf(node)) + ".peer.jobcache.dev" }

// Identity returns a node's server certificate, in DER.
func (a *Authority) Identity(node string, key ed25519.PublicKey) ([]byte, error) {
	template := &x509.Certificate{DNSNames: []string{ServerName(node)}}
	return a.sign(template, x509.ExtKeyUsageServerAuth, key, identityLifetime)
}

// Client is a node that may download an entry from its peers.
type Client struct {
	Node string
	Key  content.Key
	// Ticket is the node's place in the order in which nodes began to fetch the entry.
	Ticket uint64
}

// ClientCert returns a client certificate, in DER.
func (a *Authority) ClientCert(client Client, key ed25519.PublicKey) ([]byte, error) {
	subject := pkix.Name{
		CommonName: client.Node, OrganizationalUnit: []string{string(client.Key)},
		SerialNumber: strconv.FormatUint(client.Ticket, 10),
	}
	return a.sign(&x509.Certificate{Subject: subject}, x509.ExtKeyUsageClientAuth, key, clientLifetime)
}

// ClientOf returns the client that a certificate names. TLS must already have verified the certificate.
func ClientOf(certificate *x509.Certificate) (Client, error) {
	subject := certificate.Subject
	ticket, err := strconv.ParseUint(subject.SerialNumber, 10, 64)
	if err != nil || len(subject.OrganizationalUnit) != 1 {
		return Client{}, errors.New("the certificate names no entry")
	}
	return Client{Node: subject.CommonName, Key: content.Key(subject.OrganizationalUnit[0]), Ticket: ticket}, nil
}

func (a *Authority) sign(
	template *x509.Certificate, usage x509.ExtKeyUsage, key ed25519.PublicKey, lifetime time.Duration,
) ([]byte, error) {
	if len(key) != ed25519.PublicKeySize {
		return nil, fmt.Errorf("the public key has %d bytes, not the %d of Ed25519", len(key), ed25519.PublicKeySize)
	}
	template.NotBefore = time.Now().Add(-clockSkew)
	template.NotAfter = time.Now().Add(lifetime)
	template.KeyUsage = x509.KeyUsageDigitalSignature
	template.ExtKeyUsage = []x509.ExtKeyUsage{usage}
	return x509.CreateCertificate(rand.Reader, template, a.Certificate, key, a.key)
}
