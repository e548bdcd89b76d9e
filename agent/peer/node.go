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

	"golang.org/x/time/rate"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/clock"
	"github.com/jobcache/jobcache/internal/content"
)

// Broker signs certificates and names peers.
type Broker interface {
	Identity(context.Context, brokerapi.IdentityRequest) (brokerapi.Identity, error)
	Peers(context.Context, brokerapi.PeersRequest) (brokerapi.Peers, error)
}

// Node is this agent among its peers.
type Node struct {
	Timeouts Timeouts
	// Pages, if set, has the on-demand pages that this node serves.
	Pages PageSource

	broker Broker
	store  *store.Store
	budget *budget.Budget
	sent   func(bytes int64)
	// key never leaves the process.
	key      ed25519.PrivateKey
	identity atomic.Pointer[identity]
	// refresh limits how often a caller can make this node ask for its identity.
	refresh rate.Sometimes
	// received is the sum of what all links have received.
	received atomic.Int64
	// pageClients has the key of each *PageClient.
	pageClients sync.Map

	mu     sync.Mutex
	offers map[content.Key]*Offer
	// receivers has the nodes that are admitted, by entry and then by name.
	receivers map[content.Key]map[string]*receiver
	// allReceivers and allConnections are sums over those.
	allReceivers, allConnections int
}

// identity is what the broker has signed.
type identity struct {
	certificate tls.Certificate
	authority   *x509.Certificate
	roots       *x509.CertPool
}

// New returns a node that serves the store's entries, and tells sent of the bytes that it uploads.
func New(broker Broker, cache *store.Store, shared *budget.Budget, sent func(bytes int64)) *Node {
	_, key, _ := ed25519.GenerateKey(nil) // The system's random source never fails.
	return &Node{
		Timeouts: DefaultTimeouts(), broker: broker, store: cache, budget: shared, sent: sent, key: key,
		refresh: rate.Sometimes{Interval: 3 * time.Second},
		offers:  map[content.Key]*Offer{}, receivers: map[content.Key]map[string]*receiver{},
	}
}

func (n *Node) identityRequest() brokerapi.IdentityRequest {
	return brokerapi.IdentityRequest{PublicKey: n.key.Public().(ed25519.PublicKey)}
}

func (n *Node) certificate(der []byte) *tls.Certificate {
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: n.key}
}

func (n *Node) setIdentity(signed brokerapi.Identity) error {
	authority, err := x509.ParseCertificate(signed.Authority)
	if err != nil {
		return err
	}
	next := &identity{certificate: *n.certificate(signed.Certificate), authority: authority, roots: x509.NewCertPool()}
	next.roots.AddCert(authority)
	n.identity.Store(next)
	return nil
}

func (n *Node) renewIdentity(ctx context.Context) error {
	signed, err := n.broker.Identity(ctx, n.identityRequest())
	if err != nil {
		return err
	}
	return n.setIdentity(signed)
}

// keepIdentityFresh renews the identity long before it expires.
func (n *Node) keepIdentityFresh(ctx context.Context) {
	for pause := time.Duration(0); clock.Sleep(ctx, pause) == nil; {
		pause = 10 * time.Minute
		if err := n.renewIdentity(ctx); err != nil {
			log.FromContext(ctx).V(1).Info("Could not renew the certificate for peers", "error", err)
			pause = 3 * time.Second
		}
	}
}

// serverTLS admits only callers whose client certificate the controller has signed.
func (n *Node) serverTLS(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	// The caller's certificate may be from a new authority: the controller makes one when its Secret has been lost.
	n.refresh.Do(func() {
		ctx, cancel := context.WithTimeout(hello.Context(), 500*time.Millisecond)
		defer cancel()
		_ = n.renewIdentity(ctx) // The identity that we have goes on serving.
	})
	own := n.identity.Load()
	if own == nil {
		return nil, errors.New("the controller has not signed this agent's certificate yet")
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{protocol}, SessionTicketsDisabled: true,
		DynamicRecordSizingDisabled: true,
		Certificates:                []tls.Certificate{own.certificate}, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: own.roots,
	}, nil
}
