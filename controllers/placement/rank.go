package placement

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"
	"github.com/dustin/go-humanize"
	corev1 "k8s.io/api/core/v1"
)

const (
	// maxPreferred bounds the terms of a pod with no section, which the API server pays for at each later write.
	maxPreferred = 8
	// The first node is the one that the pod is counted on, so it stands well clear of the others.
	firstWeight    = 100
	fallbackWeight = 50
)

// What a choice rests on.
const (
	basisSection = "section"
	basisBytes   = "bytes"
	basisNone    = "none"
)

// choice is where a pod had best go.
type choice struct {
	// nodes has the best first.
	nodes    []preferred
	nominate bool
	basis    string
	why      string
}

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

func noPreference(why string) choice { return choice{basis: basisNone, why: why} }

// choose takes time in proportion to the number of nodes.
func choose(pod *corev1.Pod, wanted demand, nodes map[string]*node) (chosen choice) {
	if weighsOtherPods(pod) {
		return noPreference("the pod's own soft spread or pod affinity comes first")
	}
	candidates := suitable(pod, nodes)
	suited := len(candidates)
	candidates = slices.DeleteFunc(candidates, func(n *node) bool { return !n.hasDriver })
	switch {
	case len(candidates) == 0:
		return noPreference("no node that suits the pod has a jobcache agent")
	case wanted.section != nil:
		chosen = bySection(pod, wanted, candidates)
	default:
		chosen = byBytes(pod, wanted, candidates, suited)
	}
	chosen.nominate = len(chosen.nodes) > 0 && needsNomination(pod, len(nodes))
	return chosen
}

func (d demand) busy(n *node) bool {
	return n.pods >= d.settings.MaxPodsPerNode || n.pending >= d.settings.MaxPendingPodsPerNode
}

func (d demand) limits() string {
	return fmt.Sprintf("maxPodsPerNode %d, maxPendingPodsPerNode %d", d.settings.MaxPodsPerNode, d.settings.MaxPendingPodsPerNode)
}

func bySection(pod *corev1.Pod, wanted demand, candidates []*node) choice {
	s, count := wanted.section, int(wanted.settings.NodesPerSection)
	why := fmt.Sprintf("the pod's split starts in section %d of %s", s.index, s.file)
	nodes := slices.DeleteFunc(rendezvous(s.hash, candidates, count), wanted.busy)
	if len(nodes) == 0 {
		// The same stand-ins each time, so that what they fetch is of use again.
		nodes = rendezvous(s.hash, slices.DeleteFunc(candidates, wanted.busy), count)
		why += fmt.Sprintf(", whose own nodes are busy (%s)", wanted.limits())
	}
	if len(nodes) == 0 {
		return noPreference(fmt.Sprintf("every node that suits the pod is busy (%s)", wanted.limits()))
	}
	service := serviceOf(pod)
	slices.SortStableFunc(nodes, func(a, b *node) int { return cmp.Compare(a.replicas[service], b.replicas[service]) })
	return choice{nodes: weigh(nodes, func(*node) float64 { return 1 }), basis: basisSection, why: why}
}

// byBytes is told how many nodes suit the pod, with an agent or without.
func byBytes(pod *corev1.Pod, wanted demand, candidates []*node, suited int) choice {
	type warm struct {
		*node
		worth float64
	}
	service := serviceOf(pod)
	var open []warm
	var busy, taken int
	for _, n := range candidates {
		switch worth := wanted.warmth.nodes[n.name].worth(); {
		case worth == 0:
		case wanted.busy(n):
			busy++
		case n.replicas[service] > 0:
			taken++
		default:
			open = append(open, warm{n, worth})
		}
	}
	switch {
	case len(open) == suited && !slices.ContainsFunc(open, func(w warm) bool { return w.worth != open[0].worth }):
		return noPreference("every node that suits the pod has as much of its data")
	case len(open) > 0:
	case taken > 0:
		return noPreference("each node with the pod's data has one of its replicas already, or is busy")
	case busy > 0:
		return noPreference(fmt.Sprintf("each node with the pod's data is busy (%s)", wanted.limits()))
	default:
		return noPreference("no node that suits the pod has any of its data")
	}

	count := maxPreferred
	if service != "" {
		count = 1 // replicas that shared a second choice could all end up there
	}
	// Each pod breaks ties its own way, so that a node that is full of other workloads is not everybody's first.
	luck := xxhash.Sum64String(string(pod.UID))
	var nodes []*node
	for _, w := range best(open, count, func(a, b warm) int {
		return cmp.Or(cmp.Compare(b.worth, a.worth), cmp.Compare(a.pods, b.pods), cmp.Compare(draw(luck, a.node), draw(luck, b.node)))
	}) {
		nodes = append(nodes, w.node)
	}
	first := wanted.warmth.nodes[nodes[0].name]
	why := fmt.Sprintf("%s holds %s of the pod's %s", nodes[0].name, humanize.IBytes(uint64(first.ready)), humanize.IBytes(uint64(wanted.warmth.total)))
	if first.fetching > 0 {
		why += " and is fetching " + humanize.IBytes(uint64(first.fetching))
	}
	if busy > 0 {
		why += fmt.Sprintf("; busy nodes skipped: %d", busy)
	}
	share := func(n *node) float64 { return wanted.warmth.nodes[n.name].worth() / first.worth() }
	return choice{nodes: weigh(nodes, share), basis: basisBytes, why: why}
}

// weigh is given each node's use to the pod as a share of the first's.
func weigh(nodes []*node, share func(*node) float64) []preferred {
	weighed := []preferred{{nodes[0].name, firstWeight}}
	for _, n := range nodes[1:] {
		weighed = append(weighed, preferred{n.name, max(1, int32(fallbackWeight*share(n)))})
	}
	return weighed
}
