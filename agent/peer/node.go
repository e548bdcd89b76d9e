// Package peer passes entries between agents, piece by piece as they arrive. docs/peers.md describes it.
package peer

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/download"
)

// Broker signs certificates and names peers.
type Broker interface {
	Identity(context.Context, brokerapi.IdentityRequest) (brokerapi.Identity, error)
	Peers(context.Context, brokerapi.PeersRequest) (brokerapi.Peers, error)
}

// Node is this agent among its peers.
type Node struct {
	// Beat is the unit of all patience with peers. It is a second, unless a test is in a hurry.
	Beat time.Duration

	broker Broker
	store  *store.Store
	sent   func(bytes int64)
	// key never leaves the process.
	key      ed25519.PrivateKey
	identity atomic.Pointer[identity]
	// received counts the work of all peers for this node, in bytes.
	received atomic.Int64

	mu     sync.Mutex
	offers map[content.Key]*Offer
	// borrowers counts the admitted connections, by entry and in all.
	borrowers    map[content.Key]int
	allBorrowers int
}

// identity is what the broker has signed.
type identity struct {
	certificate tls.Certificate
	authority   *x509.CertPool
}

// New returns a node that lends from cache, and tells sent of each upload.
func New(broker Broker, cache *store.Store, sent func(bytes int64)) *Node {
	_, key, _ := ed25519.GenerateKey(nil) // The system's random source never fails.
	return &Node{Beat: time.Second, broker: broker, store: cache, sent: sent, key: key, offers: map[content.Key]*Offer{}, borrowers: map[content.Key]int{}}
}

func (n *Node) identityRequest() brokerapi.IdentityRequest {
	return brokerapi.IdentityRequest{PublicKey: n.key.Public().(ed25519.PublicKey)}
}

func (n *Node) adopt(signed brokerapi.Identity) error {
	authority, err := x509.ParseCertificate(signed.Authority)
	if err != nil {
		return err
	}
	next := &identity{certificate: *n.certificate(signed.Certificate), authority: x509.NewCertPool()}
	next.authority.AddCert(authority)
	n.identity.Store(next)
	return nil
}

func (n *Node) certificate(der []byte) *tls.Certificate {
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: n.key}
}

// keepIdentity renews the identity long before it ends, so that a new authority is soon known too.
func (n *Node) keepIdentity(ctx context.Context) {
	const renewal, firstRetry, lastRetry = 10 * time.Minute, 100 * time.Millisecond, 3 * time.Second
	for retry := firstRetry; ; {
		signed, err := n.broker.Identity(ctx, n.identityRequest())
		if err == nil {
			err = n.adopt(signed)
		}
		pause := renewal
		if err != nil {
			log.FromContext(ctx).V(1).Info("The certificate for peers is not renewed yet", "error", err)
			pause, retry = retry, min(2*retry, lastRetry)
		}
		if download.Sleep(ctx, pause) != nil {
			return
		}
	}
}

// serverTLS admits only the holder of a grant.
func (n *Node) serverTLS(*tls.ClientHelloInfo) (*tls.Config, error) {
	own := n.identity.Load()
	if own == nil {
		return nil, errors.New("the controller has not signed this agent's certificate yet")
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{"h2"}, SessionTicketsDisabled: true,
		Certificates: []tls.Certificate{own.certificate}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: own.authority,
	}, nil
}
