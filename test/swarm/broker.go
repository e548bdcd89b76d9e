// Package swarm runs the agent's own store, fill and peer code with no cluster, for tests and benchmarks.
package swarm

import (
	"bytes"
	"context"
	"io"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

// Broker replaces the controller. It chooses peers and signs with the controller's code, but keeps its state in memory.
type Broker struct {
	Authority *peercert.Authority
	// Changing Authority takes both signing and mu, so either lock is enough to read it.
	signing sync.RWMutex

	mu      sync.Mutex
	items   map[content.Key]*item
	tickets uint64
	away    map[string]bool
	damage  []brokerapi.Damage
}

type item struct {
	access  brokerapi.Access
	refusal error
	pinned  brokerapi.Peers
	members map[string]pipeline.Member
	// sentToOrigin has the nodes that were sent to the origin. The first of them to finish sets the trusted manifest.
	sentToOrigin map[string]bool
}

// SetAuthority replaces the authority while agents run.
func (b *Broker) SetAuthority(authority *peercert.Authority) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.signing.Lock()
	defer b.signing.Unlock()
	b.Authority = authority
}

// NewBroker returns a broker whose authority depends on seed.
func NewBroker(seed byte) (*Broker, error) {
	authority, err := peercert.NewAuthority([32]byte{seed})
	return &Broker{Authority: authority, items: map[content.Key]*item{}, away: map[string]bool{}}, err
}

// Pin resolves a URI, and returns entry with the key and the size of the version that it found.
func (b *Broker) Pin(ctx context.Context, entry content.Entry, uri string, secret source.Secret) (content.Entry, error) {
	parsed, _, err := source.ParseURI(uri, "")
	if err != nil {
		return entry, err
	}
	network, err := source.NewNetwork(source.Policy{})
	if err != nil {
		return entry, err
	}
	from, err := schemes.New(source.Config{URI: parsed, Secret: secret, Network: network})
	if err != nil {
		return entry, err
	}
	defer from.Close()
	found, err := sourcetest.Resolve(ctx, from, sourcetest.KeepAll)
	if err != nil {
		return entry, err
	}
	it := &item{
		access:  brokerapi.Access{URI: uri, Secret: secret},
		members: map[string]pipeline.Member{}, sentToOrigin: map[string]bool{},
	}
	if it.access.Listing, it.pinned.ListingDigest, err = listing.Pack(found.Blobs); err != nil {
		return entry, err
	}
	if !found.Directory {
		it.pinned.Blob = &found.Blobs[0]
	}
	for _, blob := range found.Blobs {
		entry.Size += blob.Size
	}
	entry.Key, entry.URI = content.KeyOf(uri, it.pinned.ListingDigest, entry.SHA256), uri
	b.mu.Lock()
	defer b.mu.Unlock()
	b.items[entry.Key] = it
	return entry, nil
}

// Refuse makes Access fail for an entry.
func (b *Broker) Refuse(key content.Key, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.items[key].refusal = err
}

// SetAway simulates a change in the health of a node's endpoint.
func (b *Broker) SetAway(node string, away bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.away[node] = away
}

// Members returns the nodes that have an entry or are fetching it.
func (b *Broker) Members(key content.Key) []pipeline.Member {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Values(b.items[key].members))
}

// SetSecret replaces the credentials that Access gives for an entry.
func (b *Broker) SetSecret(key content.Key, secret source.Secret) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.items[key].access.Secret = secret
}

// Damaged records a report that the real broker would turn into an event.
func (b *Broker) Damaged(_ context.Context, damage brokerapi.Damage) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.damage = append(b.damage, damage)
	return nil
}

// Damage returns all that Damaged was given.
func (b *Broker) Damage() []brokerapi.Damage {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.damage)
}

// Controller is a Broker as one agent sees it.
type Controller interface {
	Access(context.Context, brokerapi.AccessRequest) (brokerapi.Access, error)
	Listing(context.Context, brokerapi.AccessRequest) (io.ReadCloser, error)
	Identity(context.Context, brokerapi.IdentityRequest) (brokerapi.Identity, error)
	Peers(context.Context, brokerapi.PeersRequest) (brokerapi.Peers, error)
	Damaged(context.Context, brokerapi.Damage) error
	// Report simulates the write of a CacheEntry's status.
	Report(context.Context, Status) (struct{}, error)
}

// Status is how a fetch has ended.
type Status struct {
	Key            content.Key
	Ready          bool
	ManifestDigest string
}

// For returns the broker as a node sees it.
func (b *Broker) For(node pipeline.Peer) Controller { return &view{b, node} }

type view struct {
	*Broker
	node pipeline.Peer
}

func (v *view) Access(_ context.Context, request brokerapi.AccessRequest) (brokerapi.Access, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if it := v.items[request.Key]; it.refusal == nil {
		return it.access, nil
	}
	return brokerapi.Access{}, v.items[request.Key].refusal
}

func (v *view) Listing(ctx context.Context, request brokerapi.AccessRequest) (io.ReadCloser, error) {
	access, err := v.Access(ctx, request)
	return io.NopCloser(bytes.NewReader(access.Listing)), err
}

func (v *view) Identity(_ context.Context, request brokerapi.IdentityRequest) (brokerapi.Identity, error) {
	v.signing.RLock()
	defer v.signing.RUnlock()
	certificate, err := v.Authority.Identity(v.node.Node, request.PublicKey)
	return brokerapi.Identity{Certificate: certificate, Authority: v.Authority.Certificate.Raw}, err
}

func (v *view) Peers(ctx context.Context, request brokerapi.PeersRequest) (answer brokerapi.Peers, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	it, self := v.items[request.Key], pipeline.Member{Peer: v.node, Ticket: request.Ticket}
	unpacked := request.Want&brokerapi.Unpacked != 0
	if unpacked {
		self.Ticket = math.MaxUint64
	} else if self.Ticket == 0 {
		v.tickets++
		self.Ticket = v.tickets
		it.members[self.Node] = self
	}
	others := slices.DeleteFunc(slices.Collect(maps.Values(it.members)), func(m pipeline.Member) bool {
		return slices.Contains(request.Avoid, m.Node) || request.Want&brokerapi.NoPeers != 0 || unpacked && !m.Complete
	})
	for i := range others {
		others[i].Away = v.away[others[i].Node]
	}
	answer = it.pinned
	answer.Ticket, answer.Choice = self.Ticket, pipeline.Choose(self, others)
	if len(answer.Parents) == 0 && !unpacked {
		it.sentToOrigin[self.Node] = true
		answer.Permit = v.Authority.Permit(request.Key, request.PublicKey)
	}
	if answer.Identity, err = v.Identity(ctx, request.IdentityRequest); err == nil {
		client := peercert.Client{Node: self.Node, Key: request.Key, Ticket: self.Ticket}
		answer.ClientCert, err = v.Authority.ClientCert(client, request.PublicKey)
	}
	return answer, err
}

func (v *view) Report(_ context.Context, status Status) (none struct{}, _ error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	it := v.items[status.Key]
	members := it.members
	if it.sentToOrigin[v.node.Node] && it.pinned.ManifestDigest == "" {
		it.pinned.ManifestDigest = status.ManifestDigest
	}
	if status.Ready {
		members[v.node.Node] = pipeline.Member{Peer: v.node, Ticket: members[v.node.Node].Ticket, Complete: true}
	} else {
		delete(members, v.node.Node)
	}
	return none, nil
}
