package placement

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"
	"github.com/dustin/go-humanize"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

const (
	// maxNamedForRoom limits the nodes that a room term names, because it makes each later write of the pod larger.
	maxNamedForRoom = 64
	maxRoomTerms    = 5
)

// room is what a node's agent has last reported.
type room struct {
	capacity, total, largest int64
	// podBytes has what each namespace's pods hold. The rest of a namespace's quota can be freed for a new pod.
	podBytes map[string]int64
}

func roomOf(report *v1alpha1.NodeCache) *room {
	status := &report.Status
	r := &room{status.CapacityBytes, status.RoomBytes, status.LargestRoomBytes, map[string]int64{}}
	for _, usage := range status.Namespaces {
		r.podBytes[usage.Name] = usage.PodBytes
	}
	return r
}

// roomFilter sorts the nodes by whether they can make room for one pod's items.
type roomFilter struct {
	with, without []*node
	// overQuota counts those of without that have room, but not within the namespace's quota.
	overQuota int
}

// filterByRoom takes a node that has not reported for one with room.
func filterByRoom(namespace string, data podData, nodes []*node) (f roomFilter) {
	f.with = make([]*node, 0, len(nodes))
	capacity, quota := int64(-1), int64(0)
	for _, n := range nodes {
		need := data.cachedBytes.needOn(n.name)
		if n.room != nil && n.room.capacity != capacity { // Most nodes have the same.
			capacity, quota = n.room.capacity, data.quota.Of(n.room.capacity)
		}
		switch {
		case n.room == nil || need.inQuota == 0:
			f.with = append(f.with, n)
		case need.largest > 0 && (need.total > n.room.total || need.largest > n.room.largest):
			f.without = append(f.without, n)
		case n.room.podBytes[namespace]+need.inQuota > quota:
			f.without, f.overQuota = append(f.without, n), f.overQuota+1
		default:
			f.with = append(f.with, n)
		}
	}
	return f
}

// warning explains a filter that has left no node.
func (f roomFilter) warning(data podData) string {
	const waits = " The pod is scheduled all the same, and waits on its node until there is room."
	text := fmt.Sprintf("No node that the pod can run on can make room for its %s of items now.",
		humanize.IBytes(uint64(data.cachedBytes.needOn("").total)))
	if f.overQuota > 0 {
		text += fmt.Sprintf(" On %d of %d nodes they would exceed the namespace's quota of %s.",
			f.overQuota, len(f.without), data.quota)
	}
	return text + waits
}

// terms returns affinity terms that prefer the nodes with room. They name the nodes without, if those are few, so that
// nodes which join later count as having room. A pod cannot start on a full node, so there are enough copies of the
// term to outweigh the pod's own node preferences.
func (f roomFilter) terms(pod *corev1.Pod, chosen choice, favourites []*node) []corev1.PreferredSchedulingTerm {
	named, operator, weight := f.without, corev1.NodeSelectorOpNotIn, int32(firstWeight)
	if len(chosen.nodes) > 0 {
		weight = fallbackWeight
	}
	if len(named) > maxNamedForRoom {
		// The list must not favour other nodes over those that have the data, or that the pod itself prefers.
		names := namesOf(chosen.nodes)
		named, operator = slices.DeleteFunc(slices.Clone(favourites), func(n *node) bool { return !slices.Contains(names, n.name) }), corev1.NodeSelectorOpIn
		for _, more := range [][]*node{favourites, f.with} {
			more = slices.DeleteFunc(slices.Clone(more), func(n *node) bool { return !n.hasDriver })
			for _, n := range rendezvous(podHash(pod), more, maxNamedForRoom) {
				if len(named) < maxNamedForRoom && !slices.Contains(named, n) {
					named = append(named, n)
				}
			}
		}
	}
	hostnames := make([]string, len(named))
	for i, n := range named {
		hostnames[i] = cmp.Or(n.object.Labels[corev1.LabelHostname], n.name[:min(len(n.name), 63)])
	}
	slices.Sort(hostnames)
	var own int32
	for _, term := range preferredTerms(pod) {
		own += term.Weight
	}
	term := corev1.PreferredSchedulingTerm{Weight: weight, Preference: corev1.NodeSelectorTerm{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: operator, Values: hostnames}},
	}}
	return slices.Repeat([]corev1.PreferredSchedulingTerm{term}, int(min(1+(2*own+weight-1)/weight, maxRoomTerms)))
}

func isRoomTerm(term corev1.PreferredSchedulingTerm) bool {
	expressions := term.Preference.MatchExpressions
	return len(expressions) == 1 && expressions[0].Key == corev1.LabelHostname
}

// podHash breaks ties differently for each pod.
func podHash(pod *corev1.Pod) uint64 { return xxhash.Sum64String(string(pod.UID)) }
