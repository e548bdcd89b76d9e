package peers

import (
	"context"
	"maps"
	"net"
	"strconv"
	"time"

	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pipeline"
)

// Service names the headless Service whose EndpointSlices give each agent's address, zone and health.
const Service = "jobcache-peers"

// firstProbe is how long a node that has joined counts as alive, though its endpoint does not say so yet.
const firstProbe = 20 * time.Second

// Choose returns a node's parents among those that it does not avoid. Call CatchUp first.
func (l *Lines) Choose(ctx context.Context, node string, key content.Key, ticket uint64, avoid []string) (pipeline.Choice, error) {
	l.mu.Lock()
	places := maps.Clone(l.places[string(key)])
	l.mu.Unlock()
	for _, avoided := range avoid {
		delete(places, avoided)
	}
	var slices discoveryv1.EndpointSliceList
	if err := l.client.List(ctx, &slices, client.UnsafeDisableDeepCopy); err != nil {
		return pipeline.Choice{}, err
	}
	me := pipeline.Member{Peer: pipeline.Peer{Node: node}, Ticket: ticket}
	var others []pipeline.Member
	for _, slice := range slices.Items {
		if len(slice.Ports) == 0 {
			continue
		}
		port := strconv.Itoa(int(ptr.Deref(slice.Ports[0].Port, 0)))
		for _, endpoint := range slice.Endpoints {
			name, zone := ptr.Deref(endpoint.NodeName, ""), ptr.Deref(endpoint.Zone, "")
			if name == node {
				me.Zone = zone
			}
			theirs, member := places[name]
			alive := time.Since(theirs.joined) < firstProbe || ptr.Deref(endpoint.Conditions.Serving, true)
			if member && alive && !ptr.Deref(endpoint.Conditions.Terminating, false) {
				delete(places, name) // An endpoint can be in two slices.
				peer := pipeline.Peer{Node: name, Address: net.JoinHostPort(endpoint.Addresses[0], port)}
				others = append(others, pipeline.Member{Peer: peer, Zone: zone, Ticket: theirs.ticket, Whole: theirs.whole})
			}
		}
	}
	for name, theirs := range places {
		others = append(others, pipeline.Member{Peer: pipeline.Peer{Node: name}, Ticket: theirs.ticket, Whole: theirs.whole, Away: true})
	}
	return pipeline.Choose(me, others), nil
}
