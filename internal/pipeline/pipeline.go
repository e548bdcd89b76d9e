// Package pipeline chooses the nodes from which a node takes an entry. docs/peers.md draws the result.
//
// A choice depends only on the nodes that hold the entry and those that joined the line earlier,
// so it can be made as a node joins, and nodes never wait for each other in a circle.
package pipeline

import (
	"cmp"
	"slices"
)

// Stripes is how many parts an entry's pieces are dealt into. Each flows down a tree of its own.
const Stripes = 6

const (
	// slots is how many stripes a node uploads at most: one more than it downloads, which is what keeps the depth logarithmic.
	slots = Stripes + 1
	// trunk is how many nodes it takes for those spare slots to add up to what the branches need to start.
	trunk = Stripes * (Stripes - 1) / 2
)

// Peer is a node's agent.
type Peer struct {
	Node string `json:"node"`
	// Address is a host and a port.
	Address string `json:"address"`
}

// Member is a node that holds the entry, or is fetching it.
type Member struct {
	Peer
	Zone string
	// Ticket orders those that are fetching. It is 0 for one that holds the whole entry.
	Ticket uint64
}

// Parent is the peer that a stripe comes from.
type Parent struct {
	Peer
	// Upstream is where that one gets the stripe, if that is in the same tree. It shows which of the two holds a fetch up.
	Upstream *Peer `json:"upstream,omitempty"`
}

// Choice is where a node takes each stripe from.
type Choice struct {
	// Parents has a peer for each stripe, or none for the node that goes to the origin.
	Parents []Parent `json:"parents,omitempty"`
	// Depth is the most hops from a node that needs no peer.
	Depth int `json:"depth,omitempty"`
}

// Choose returns the parents of me, which is fetching. The others may be in any order.
func Choose(me Member, others []Member) Choice {
	var holders, line []Member
	for _, other := range others {
		switch {
		case other.Node == me.Node:
		case other.Ticket == 0:
			holders = append(holders, other)
		case other.Ticket < me.Ticket:
			line = append(line, other)
		}
	}
	slices.SortFunc(holders, func(a, b Member) int { return cmp.Compare(a.Node, b.Node) })
	slices.SortFunc(line, func(a, b Member) int { return cmp.Compare(a.Ticket, b.Ticket) })

	near := func(all []Member) []Member {
		return slices.DeleteFunc(slices.Clone(all), func(other Member) bool { return other.Zone != me.Zone })
	}
	nearHolders, nearLine := near(holders), append(near(line), me)
	if len(nearHolders) > 0 {
		return among(nearHolders, nearLine)
	}
	// A zone that lacks the entry gets it once, through its first node.
	across := among(holders, firstOfEachZone(holders, line, nearLine[0]))
	if len(nearLine) == 1 {
		return across
	}
	within := among(nil, nearLine)
	within.Depth += across.Depth
	return within
}

// firstOfEachZone returns the first in line of each zone with no holder, up to last.
func firstOfEachZone(holders, line []Member, last Member) (firsts []Member) {
	served := map[string]bool{}
	for _, holder := range holders {
		served[holder.Zone] = true
	}
	for _, member := range line {
		if member.Ticket < last.Ticket && !served[member.Zone] {
			served[member.Zone], firsts = true, append(firsts, member)
		}
	}
	return append(firsts, last)
}

// among chooses for the last in line. The line is dealt out to one tree for each holder. With none, its first is the root.
func among(holders, line []Member) (choice Choice) {
	// Nodes that come one at a time start at different holders.
	turn := int(line[0].Ticket * 0x9e3779b97f4a7c15 >> 33)
	if len(holders) == 0 {
		holders, line = line[:1], line[1:]
	}
	if len(line) == 0 {
		return Choice{}
	}
	trees := len(holders)
	tree, position := (len(line)-1)%trees, (len(line)-1)/trees+1
	for stripe := range Stripes {
		peerAt := func(position int) Peer {
			if position == 0 {
				return holders[(turn+tree+stripe)%trees].Peer
			}
			return line[(position-1)*trees+tree].Peer
		}
		above := parentOf(position, stripe)
		parent := Parent{Peer: peerAt(above)}
		if above > 0 {
			parent.Upstream = new(peerAt(parentOf(above, stripe)))
		}
		choice.Parents = append(choice.Parents, parent)
		depth := 0
		for at := position; at > 0; at = parentOf(at, stripe) {
			depth++
		}
		choice.Depth = max(choice.Depth, depth)
	}
	return choice
}

// parentOf returns the earlier position from which a position takes a stripe. The root's is 0.
//
// The first nodes, the trunk, take the free slots in order. Each later one passes on a single stripe:
// to two more of its kind, as in a binary heap, and to the nodes in between.
func parentOf(position, stripe int) int {
	branch := position - trunk
	switch {
	case branch < 0:
		return ((position-1)*Stripes + stripe) / slots
	case branch <= stripe: // No branch passes this stripe on yet.
		taken := (trunk-1)*Stripes + branch*Stripes - branch*(branch+1)/2
		return (taken + stripe) / slots
	case branch%Stripes == stripe:
		return trunk + (branch/Stripes-1)/2*Stripes + stripe
	}
	return position - (branch-stripe)%Stripes
}
