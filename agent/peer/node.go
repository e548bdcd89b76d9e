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
	// refreshing guards refreshed, which is when a caller last made this node ask for its identity.
	refreshing sync.Mutex
	refreshed  time.Time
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

func (n *Node) renewIdentity(ctx context.Context) error {
	signed, err := n.broker.Identity(ctx, n.identityRequest())
	if err != nil {
		return err
	}
	return n.adopt(signed)
}

// refreshIdentity runs before a handshake, since the caller's grant may be from a new authority:
// the controller makes one when its Secret has been lost.
func (n *Node) refreshIdentity(ctx context.Context) {
	const interval, timeout = 3 * time.Second, 500 * time.Millisecond
	n.refreshing.Lock()
	defer n.refreshing.Unlock()
	if time.Since(n.refreshed) < interval {
		return
	}
	n.refreshed = time.Now()
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_ = n.renewIdentity(ctx) // The present identity serves on, and keepIdentity logs a lasting failure.
}

// keepIdentity renews the identity long before it ends.
func (n *Node) keepIdentity(ctx context.Context) {
	const renewal, firstRetry, lastRetry = 10 * time.Minute, 100 * time.Millisecond, 3 * time.Second
	for retry := firstRetry; ; {
		err := n.renewIdentity(ctx)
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
func (n *Node) serverTLS(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	n.refreshIdentity(hello.Context())
	own := n.identity.Load()
	if own == nil {
		return nil, errors.New("the controller has not signed this agent's certificate yet")
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{"h2"}, SessionTicketsDisabled: true,
		Certificates: []tls.Certificate{own.certificate}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: own.authority,
	}, nil
}
