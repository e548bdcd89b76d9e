package placement

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"
	corev1 "k8s.io/api/core/v1"
)

const (
	// maxPreferred limits the affinity terms on a pod, because they make each later write of the pod more expensive.
	maxPreferred = 8
	// The pod is counted on its first node, so that node's weight is well above the others'.
	firstWeight    = 100
	fallbackWeight = 50
)

// What a choice is based on. These are the values of the metric's label "basis".
const (
	basisSection = "section"
	basisBytes   = "bytes"
	basisRoom    = "room"
	basisNone    = "none"
)

// choice is the nodes that a pod should prefer, and why.
type choice struct {
	// nodes has the best first.
	nodes []preferred
	// nominee, if set, is the node to nominate.
	nominee string
	// roomTerms prefer the nodes that can make room for the pod's items. noRoom is a warning that none can.
	roomTerms   []corev1.PreferredSchedulingTerm
	noRoom      string
	basis       string
	explanation string
}

func (c choice) steers() bool { return len(c.nodes)+len(c.roomTerms) > 0 }

type preferred struct {
	name   string
	weight int32
}

func namesOf(nodes []preferred) []string {
	names := make([]string, len(nodes))
	for i, n := range nodes {
		names[i] = n.name
	}
	return names
}

func noPreference(explanation string) choice {
	return choice{basis: basisNone, explanation: explanation}
}

// choose picks a pod's preferred nodes. Its time is linear in the number of nodes.
func choose(pod *corev1.Pod, data podData, nodes map[string]*node) choice {
	feasible := feasibleNodes(pod, nodes)
	rooms := filterByRoom(pod.Namespace, data, feasible)
	avoids := len(rooms.without) > 0 && slices.ContainsFunc(rooms.with, func(n *node) bool { return n.hasDriver })
	if avoids {
		feasible = rooms.with
	}
	favourites := ownFavourites(pod, feasible)
	chosen := byData(pod, data, slices.Clone(favourites))
	if len(chosen.nodes) > 0 {
		chosen.nominee = chosen.nodes[0].name
	}
	switch {
	case avoids && len(chosen.nodes) > 0:
		chosen.roomTerms = rooms.terms(pod, chosen, favourites)
	case avoids:
		chosen.roomTerms, chosen.basis = rooms.terms(pod, chosen, favourites), basisRoom
		withDriver := slices.DeleteFunc(slices.Clone(rooms.with), func(n *node) bool { return !n.hasDriver })
		if len(withDriver) <= maxPreferred && !hasSoftPodConstraints(pod) { // The scheduler's sample may miss so few.
			chosen.nominee = rendezvous(podHash(pod), withDriver, 1)[0].name
		}
	case len(rooms.without) > 0:
		chosen.noRoom = rooms.warning(data)
	}
	if avoids {
		chosen.explanation += fmt.Sprintf("; nodes avoided for lack of room or quota: %d", len(rooms.without))
	}
	if !needsNomination(pod, len(nodes)) {
		chosen.nominee = ""
	}
	return chosen
}

func byData(pod *corev1.Pod, data podData, candidates []*node) choice {
	if hasSoftPodConstraints(pod) {
		return noPreference("the pod's own soft spread or pod affinity comes first")
	}
	feasible := len(candidates)
	candidates = slices.DeleteFunc(candidates, func(n *node) bool { return !n.hasDriver })
	switch {
	case len(candidates) == 0:
		return noPreference("no node that the pod can run on has a jobcache agent")
	case data.section != nil:
		return bySection(pod, data, candidates)
	}
	return byBytes(pod, data, candidates, feasible)
}

func (d podData) busy(n *node) bool {
	return n.pods >= d.settings.MaxPodsPerNode || n.pending >= d.settings.MaxPendingPodsPerNode
}

func (d podData) limits() string {
	return fmt.Sprintf("maxPodsPerNode %d, maxPendingPodsPerNode %d",
		d.settings.MaxPodsPerNode, d.settings.MaxPendingPodsPerNode)
}

// bySection prefers the nodes that the pod's section hashes to, so that the same nodes always read that section.
func bySection(pod *corev1.Pod, data podData, candidates []*node) choice {
	s, count := data.section, int(data.settings.NodesPerSection)
	explanation := fmt.Sprintf("the pod's split starts in section %d of %s", s.index, s.file)
	nodes := slices.DeleteFunc(rendezvous(s.hash, candidates, count), data.busy)
	if len(nodes) == 0 {
		// Hash over the nodes that are not busy, so that the same substitutes are chosen each time and their copy is
		// reused.
		nodes = rendezvous(s.hash, slices.DeleteFunc(candidates, data.busy), count)
		explanation += fmt.Sprintf(", whose own nodes are busy (%s)", data.limits())
	}
	if len(nodes) == 0 {
		return noPreference(fmt.Sprintf("every node that the pod can run on is busy (%s)", data.limits()))
	}
	service := serviceOf(pod)
	slices.SortStableFunc(nodes, func(a, b *node) int {
		return cmp.Compare(a.replicas[service], b.replicas[service])
	})
	return choice{nodes: withWeights(nodes, func(*node) float64 { return 1 }), basis: basisSection, explanation: explanation}
}

// byBytes prefers the nodes that have the most of the pod's data. feasible is the number of nodes that the pod can run
// on, including those without an agent.
func byBytes(pod *corev1.Pod, data podData, candidates []*node, feasible int) choice {
	type scoredNode struct {
		*node
		score float64
	}
	service := serviceOf(pod)
	var available []scoredNode
	var busy, withReplica int
	for _, n := range candidates {
		switch score := data.cachedBytes.nodes[n.name].score(); {
		case score == 0:
		case data.busy(n):
			busy++
		case n.replicas[service] > 0:
			withReplica++
		default:
			available = append(available, scoredNode{n, score})
		}
	}
	switch {
	case len(available) == feasible &&
		!slices.ContainsFunc(available, func(w scoredNode) bool { return w.score != available[0].score }):
		return noPreference("every node that the pod can run on has the same amount of its data")
	case len(available) > 0:
	case withReplica > 0:
		return noPreference("each node with the pod's data has one of its replicas already, or is busy")
	case busy > 0:
		return noPreference(fmt.Sprintf("each node with the pod's data is busy (%s)", data.limits()))
	default:
		return noPreference("no node that the pod can run on has any of its data")
	}

	count := maxPreferred
	if service != "" {
		count = 1 // If replicas had fallback nodes, they could all end up on the same one.
	}
	// Break ties differently for each pod, so that a node that is full of other workloads is not every pod's first
	// choice.
	hash := podHash(pod)
	var nodes []*node
	order := func(a, b scoredNode) int {
		return cmp.Or(
			cmp.Compare(b.score, a.score),
			cmp.Compare(a.pods, b.pods),
			cmp.Compare(rendezvousScore(hash, a.node), rendezvousScore(hash, b.node)),
		)
	}
	for _, w := range topN(available, count, order) {
		nodes = append(nodes, w.node)
	}
	first := data.cachedBytes.nodes[nodes[0].name]
	explanation := fmt.Sprintf("%s holds %s of the pod's %s", nodes[0].name,
		humanize.IBytes(uint64(first.ready)), humanize.IBytes(uint64(data.cachedBytes.total)))
	if first.fetching > 0 {
		explanation += " and is fetching " + humanize.IBytes(uint64(first.fetching))
	}
	if busy > 0 {
		explanation += fmt.Sprintf("; busy nodes skipped: %d", busy)
	}
	share := func(n *node) float64 { return data.cachedBytes.nodes[n.name].score() / first.score() }
	return choice{nodes: withWeights(nodes, share), basis: basisBytes, explanation: explanation}
}

// withWeights gives the first node the top weight. share returns another node's score as a fraction of the first's.
func withWeights(nodes []*node, share func(*node) float64) []preferred {
	weighed := []preferred{{nodes[0].name, firstWeight}}
	for _, n := range nodes[1:] {
		weighed = append(weighed, preferred{n.name, max(1, int32(fallbackWeight*share(n)))})
	}
	return weighed
}
