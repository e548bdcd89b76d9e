package peers

import (
	"context"
	"math"
	"net"
	"slices"
	"strconv"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// Service names the headless Service whose EndpointSlices give each agent's address, zone and health.
const Service = "jobcache-peers"

// firstProbe is how long a node that has joined counts as alive, though its endpoint does not say so yet.
const firstProbe = 20 * time.Second

// Choose returns a node's parents among those that it does not avoid, and the digest of the entry's trusted manifest.
// Call CatchUp first.
func (l *Lines) Choose(ctx context.Context, node string, request brokerapi.PeersRequest) (pipeline.Choice, string, error) {
	members := l.lineOf(request.Key)
	trusted := members.trustedManifest()
	agents, err := l.agents(ctx)
	if err != nil || request.Want&brokerapi.NoPeers != 0 {
		return pipeline.Choice{}, trusted, err
	}
	me := pipeline.Member{Peer: pipeline.Peer{Node: node}, Zone: agents[node].zone, Ticket: request.Ticket}
	unpacked := request.Want&brokerapi.Unpacked != 0
	if unpacked {
		me.Ticket = math.MaxUint64
	}
	var others []pipeline.Member
	for name, m := range members {
		useful := m.whole && unpacked || !unpacked && (!m.whole || m.packed)
		if !useful || m.differsFrom(trusted) || slices.Contains(request.Avoid, name) {
			continue
		}
		agent, known := agents[name]
		alive := known && !agent.terminating && (agent.serving || time.Since(m.joined) < firstProbe)
		others = append(others, pipeline.Member{
			Peer: pipeline.Peer{Node: name, Address: agent.address}, Zone: agent.zone, Ticket: m.ticket, Whole: m.whole,
			// A whole entry with no manifest is an earlier release's. Its agent is about to be replaced, or to make one.
			Away: !alive || m.whole && m.manifest == "",
		})
	}
	return pipeline.Choose(me, others), trusted, nil
}

// differsFrom reports whether the member's copy is known not to be the trusted one.
func (m member) differsFrom(trusted string) bool {
	return m.manifest != "" && trusted != "" && m.manifest != trusted
}

// Has reports whether a node that is serving its peers has all of an entry.
func (l *Lines) Has(ctx context.Context, key content.Key) bool {
	members := l.lineOf(key)
	trusted := members.trustedManifest()
	agents, _ := l.agents(ctx) // Reading the cache fails only while shutting down.
	for node, m := range members {
		if m.whole && !m.differsFrom(trusted) && agents[node].serving {
			return true
		}
	}
	return false
}

// agent is what the Service's endpoints say of a node's agent.
type agent struct {
	address, zone        string
	serving, terminating bool
}

// agents returns them by node.
func (l *Lines) agents(ctx context.Context) (map[string]agent, error) {
	var list discoveryv1.EndpointSliceList
	if err := l.client.List(ctx, &list, client.UnsafeDisableDeepCopy); err != nil {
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
				address: net.JoinHostPort(endpoint.Addresses[0], port), zone: ptr.Deref(endpoint.Zone, ""),
				serving: ptr.Deref(endpoint.Conditions.Serving, true), terminating: ptr.Deref(endpoint.Conditions.Terminating, false),
			}
		}
	}
	return agents, nil
}
