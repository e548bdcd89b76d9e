// Package pipeline chooses the nodes from which a node downloads an entry. docs/peers.md describes the result.
//
// A choice depends only on the nodes that have the entry and on those with an earlier ticket. It can therefore be made
// as soon as a node asks, and nodes never wait for each other in a cycle.
package pipeline

import (
	"cmp"
	"slices"
)

// Stripes is the number of groups that an entry's pieces are divided into. Each stripe flows down a tree of its own.
const Stripes = 12

const (
	// slots is the most stripes that a node uploads. It is one more than the node downloads, and that spare slot keeps
	// the depth of the trees logarithmic.
	slots = Stripes + 1
	// trunk is the number of nodes whose spare slots add up to enough to start a tree for each stripe.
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
	// Ticket orders the members by when they began to fetch. It may be 0 for a member that is Complete.
	Ticket   uint64
	Complete bool
	// Away says that its agent is not serving, as during a restart.
	Away bool
}

// Parent is the peer that a stripe comes from.
type Parent struct {
	Peer
	// Upstream is where the parent gets the stripe from. If the parent downloads from the origin, it is the standby. A
	// node asks it in order to find out whether the parent is what slows a download.
	Upstream *Peer `json:"upstream,omitempty"`
}

// Choice says where a node downloads each stripe from.
type Choice struct {
	// Parents has one peer for each stripe. It is empty for the node that downloads from the origin.
	Parents []Parent `json:"parents,omitempty"`
	// Depth is the largest number of hops, over all stripes, from a node that needs no peer.
	Depth int `json:"depth,omitempty"`
	// Standby is set for the second node, which downloads from the origin itself if the first node is too slow.
	Standby bool `json:"standby,omitempty"`
	// Away names one of the nodes that hold the entry but cannot serve it now, if there is any.
	Away string `json:"away,omitempty"`
}

// FromWhole reports whether there are parents, and all have the whole entry.
func (c Choice) FromWhole() bool {
	return len(c.Parents) > 0 && !c.Standby && !slices.ContainsFunc(c.Parents, func(p Parent) bool { return p.Upstream != nil })
}

// Choose returns the parents of self, a node that is fetching the entry. The other members may be in any order.
//
// A node keeps its position after it has finished. If positions were assigned again as nodes finish, a few nodes would
// be chosen over and over.
func Choose(self Member, others []Member) Choice {
	ordered := make([]Member, 0, len(others))
	var away string
	for _, other := range others {
		if other.Complete && other.Ticket >= self.Ticket {
			other.Ticket = 0
		}
		switch {
		case other.Node == self.Node || other.Ticket >= self.Ticket:
		case !other.Away:
			ordered = append(ordered, other)
		case other.Complete:
			away = max(away, other.Node)
		}
	}
	slices.SortFunc(ordered, func(a, b Member) int {
		if a.Ticket != b.Ticket {
			return cmp.Compare(a.Ticket, b.Ticket)
		}
		return cmp.Compare(a.Node, b.Node)
	})

	choice := chooseByZone(ordered, self)
	choice.Away = away
	choice.Standby = len(ordered) == 1 && !ordered[0].Complete
	for i, parent := range choice.Parents {
		if len(ordered) > 1 && parent.Peer == ordered[0].Peer && !ordered[0].Complete {
			choice.Parents[i].Upstream = &ordered[1].Peer
		}
	}
	return choice
}

// chooseByZone chooses parents for a node that comes after the given ones. The first node of each zone is the root of
// that zone's trees. The roots form trees among themselves, so that the entry enters each zone only once.
func chooseByZone(ordered []Member, self Member) Choice {
	var sameZone, zoneRoots []Member
	hasRoot := map[string]bool{}
	for _, member := range append(ordered, self) {
		if len(sameZone) == 0 && !hasRoot[member.Zone] {
			hasRoot[member.Zone] = true
			zoneRoots = append(zoneRoots, member)
		}
		if member.Zone == self.Zone {
			sameZone = append(sameZone, member)
		}
	}
	across := chooseForLast(zoneRoots, 0)
	if len(sameZone) == 1 {
		return across
	}
	within := chooseForLast(sameZone, across.Depth)
	for stripe := range across.Parents {
		if within.Parents[stripe].Peer == sameZone[0].Peer && !sameZone[0].Complete {
			within.Parents[stripe].Upstream = &across.Parents[stripe].Peer
		}
	}
	return within
}

// chooseForLast chooses parents for the last of the ordered members. The first one is at depth rootDepth.
func chooseForLast(ordered []Member, rootDepth int) (choice Choice) {
	last := len(ordered) - 1
	// If all the others are whole, the trees have no use, and the stripes are spread evenly over the latest of them.
	alone := !slices.ContainsFunc(ordered[:last], func(m Member) bool { return !m.Complete })
	for stripe := 0; stripe < Stripes && last > 0; stripe++ {
		parentIndex := parentOf(last, stripe)
		if alone {
			parentIndex = last - 1 - stripe%last
		}
		parent := Parent{Peer: ordered[parentIndex].Peer}
		if parentIndex > 0 && !ordered[parentIndex].Complete {
			parent.Upstream = &ordered[parentOf(parentIndex, stripe)].Peer
		}
		choice.Parents = append(choice.Parents, parent)
		depth, at := 0, last
		for ; at > 0 && !ordered[at].Complete; at = parentOf(at, stripe) {
			depth++
		}
		if !ordered[at].Complete {
			depth += rootDepth
		}
		choice.Depth = max(choice.Depth, depth)
	}
	return choice
}

// parentOf returns the earlier position from which a position downloads a stripe. The root has position 0.
//
// The first nodes, which form the trunk, take the free upload slots in order. Each later node uploads a single stripe.
// It sends that stripe to two more nodes that upload the same one, as in a binary heap, and to the next few nodes,
// which upload other stripes.
func parentOf(position, stripe int) int {
	branch := position - trunk
	switch {
	case branch < 0:
		return ((position-1)*Stripes + stripe) / slots
	case branch <= stripe: // No node after the trunk uploads this stripe yet.
		taken := (trunk-1)*Stripes + branch*Stripes - branch*(branch+1)/2
		return (taken + stripe) / slots
	case branch%Stripes == stripe:
		return trunk + (branch/Stripes-1)/2*Stripes + stripe
	}
	return position - (branch-stripe)%Stripes
}
