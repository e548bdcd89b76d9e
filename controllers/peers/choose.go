package peers

import (
	"cmp"
	"context"
	"math"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/zeebo/xxh3"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// Service names the headless Service whose EndpointSlices give each agent's address, zone and health.
const Service = "jobcache-peers"

// firstProbeGrace is how long a node that has just joined counts as serving, although its endpoint does not say so yet.
const firstProbeGrace = 20 * time.Second

// Choose returns the peers that a node should download from, and the digest of the entry's trusted manifest. It leaves
// out the nodes that the request avoids. Call CatchUp first.
func (t *Tracker) Choose(
	ctx context.Context, node string, request brokerapi.PeersRequest,
) (pipeline.Choice, string, error) {
	members := t.membersOf(request.Key)
	trusted := members.trustedManifest()
	agents, err := t.agents(ctx)
	if err != nil || request.Want&brokerapi.NoPeers != 0 {
		return pipeline.Choice{}, trusted, err
	}
	self := pipeline.Member{Peer: pipeline.Peer{Node: node}, Zone: agents[node].zone, Ticket: request.Ticket}
	unpacked := request.Want&brokerapi.Unpacked != 0
	if unpacked {
		self.Ticket = math.MaxUint64
	}
	var others []pipeline.Member
	for name, m := range members {
		useful := m.complete && unpacked || !unpacked && (!m.complete || m.packed)
		if !useful || m.differsFrom(trusted) || slices.Contains(request.Avoid, name) {
			continue
		}
		agent, known := agents[name]
		alive := known && !agent.terminating && (agent.serving || time.Since(m.joined) < firstProbeGrace)
		others = append(others, pipeline.Member{
			Peer: pipeline.Peer{Node: name, Address: agent.address}, Zone: agent.zone,
			Ticket: m.ticket, Complete: m.complete,
			// A complete entry with no manifest was cached by an earlier release. Its agent is about to be replaced, or
			// to write a manifest.
			Away: !alive || m.complete && m.manifest == "",
		})
	}
	return pipeline.Choose(self, others), trusted, nil
}

// Readers returns the other nodes in a node's zone that have pages of an on-demand entry, or may get some.
// If they are many, all nodes are given the same few.
func (t *Tracker) Readers(ctx context.Context, node string, key content.Key) (readers []pipeline.Peer, err error) {
	agents, err := t.agents(ctx)
	for name := range t.membersOf(key) {
		if agent := agents[name]; name != node && agent.serving && !agent.terminating && agent.zone == agents[node].zone {
			readers = append(readers, pipeline.Peer{Node: name, Address: agent.address})
		}
	}
	rank := func(reader pipeline.Peer) uint64 { return xxh3.HashString(reader.Node + string(key)) }
	slices.SortFunc(readers, func(a, b pipeline.Peer) int { return cmp.Compare(rank(a), rank(b)) })
	return readers[:min(len(readers), brokerapi.MaxReaders)], err
}

// differsFrom reports whether the member's copy is known not to be the trusted one.
func (m member) differsFrom(trusted string) bool {
	return m.manifest != "" && trusted != "" && m.manifest != trusted
}

// Has reports whether some node has the complete entry and is serving its peers.
func (t *Tracker) Has(ctx context.Context, key content.Key) bool {
	members := t.membersOf(key)
	trusted := members.trustedManifest()
	agents, _ := t.agents(ctx) // Reading the cache fails only while shutting down.
	for node, m := range members {
		if m.complete && !m.differsFrom(trusted) && agents[node].serving {
			return true
		}
	}
	return false
}

// agent is the state of a node's agent, according to the Service's endpoints.
type agent struct {
	address, zone        string
	serving, terminating bool
}

// agents returns the state of every agent by node name.
func (t *Tracker) agents(ctx context.Context) (map[string]agent, error) {
	var list discoveryv1.EndpointSliceList
	if err := t.client.List(ctx, &list, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	agents := map[string]agent{}
	for _, slice := range list.Items {
		if len(slice.Ports) == 0 {
			continue
		}
		port := strconv.Itoa(int(ptr.Deref(slice.Ports[0].Port, 0)))
		for _, endpoint := range slice.Endpoints {
			node := ptr.Deref(endpoint.NodeName, "")
			if other := agents[node]; other.serving && !other.terminating {
				continue // A node has two endpoints while its agent is replaced.
			}
			agents[node] = agent{
				address:     net.JoinHostPort(endpoint.Addresses[0], port),
				zone:        ptr.Deref(endpoint.Zone, ""),
				serving:     ptr.Deref(endpoint.Conditions.Serving, true),
				terminating: ptr.Deref(endpoint.Conditions.Terminating, false),
			}
		}
	}
	return agents, nil
}
