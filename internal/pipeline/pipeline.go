// Package pipeline chooses the nodes from which a node takes an entry. docs/peers.md describes the result.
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
	// Ticket is when it joined the line. It may be 0 for one that is Whole.
	Ticket uint64
	Whole  bool
	// Away says that its agent is not serving, as during a restart.
	Away bool
}

// Parent is the peer that a stripe comes from.
type Parent struct {
	Peer
	// Upstream is where that one gets the stripe or, if that is the origin, the standby. It shows whether the parent holds a fetch up.
	Upstream *Peer `json:"upstream,omitempty"`
}

// Choice is where a node takes each stripe from.
type Choice struct {
	// Parents has a peer for each stripe, or none for the node that goes to the origin.
	Parents []Parent `json:"parents,omitempty"`
	// Depth is the most hops from a node that needs no peer.
	Depth int `json:"depth,omitempty"`
	// Standby is set for the second in line, which goes to the origin itself if the first crawls.
	Standby bool `json:"standby,omitempty"`
	// Away names one of the nodes that hold the entry but cannot serve it now, if there is any.
	Away string `json:"away,omitempty"`
}

// Choose returns the parents of me, which is fetching. The others may be in any order.
//
// A node keeps its place once it is whole. Were the line dealt out anew as nodes finish, some would be chosen again and again.
func Choose(me Member, others []Member) Choice {
	line := make([]Member, 0, len(others))
	var away string
	for _, other := range others {
		if other.Whole && other.Ticket >= me.Ticket {
			other.Ticket = 0
		}
		switch {
		case other.Node == me.Node || other.Ticket >= me.Ticket:
		case !other.Away:
			line = append(line, other)
		case other.Whole:
			away = max(away, other.Node)
		}
	}
	slices.SortFunc(line, func(a, b Member) int {
		if a.Ticket != b.Ticket {
			return cmp.Compare(a.Ticket, b.Ticket)
		}
		return cmp.Compare(a.Node, b.Node)
	})

	choice := after(line, me)
	choice.Away, choice.Standby = away, len(line) == 1 && !line[0].Whole
	for i, parent := range choice.Parents {
		if len(line) > 1 && parent.Peer == line[0].Peer && !line[0].Whole {
			choice.Parents[i].Upstream = &line[1].Peer
		}
	}
	return choice
}

// after chooses for the node that follows a line.
// The first node of each zone is the root of its tree. Those form a tree too, so a zone gets the entry once.
func after(line []Member, me Member) Choice {
	var near, firsts []Member
	entered := map[string]bool{}
	for _, member := range append(line, me) {
		if len(near) == 0 && !entered[member.Zone] {
			entered[member.Zone], firsts = true, append(firsts, member)
		}
		if member.Zone == me.Zone {
			near = append(near, member)
		}
	}
	across := lastIn(firsts, 0)
	if len(near) == 1 {
		return across
	}
	within := lastIn(near, across.Depth)
	for stripe := range across.Parents {
		if within.Parents[stripe].Peer == near[0].Peer && !near[0].Whole {
			within.Parents[stripe].Upstream = &across.Parents[stripe].Peer
		}
	}
	return within
}

// lastIn chooses for the last in a line, whose first is at rootDepth.
func lastIn(line []Member, rootDepth int) (choice Choice) {
	last := len(line) - 1
	for stripe := 0; stripe < Stripes && last > 0; stripe++ {
		above := parentOf(last, stripe)
		parent := Parent{Peer: line[above].Peer}
		if above > 0 && !line[above].Whole {
			parent.Upstream = &line[parentOf(above, stripe)].Peer
		}
		choice.Parents = append(choice.Parents, parent)
		depth, at := 0, last
		for ; at > 0 && !line[at].Whole; at = parentOf(at, stripe) {
			depth++
		}
		if !line[at].Whole {
			depth += rootDepth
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
