package placement

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/jobcache/jobcache/internal/content"
)

// section is a fixed-size byte range of one file. Pods whose splits start in the same section prefer the same nodes.
type section struct {
	// file is the path in the volume, and index counts from 0. Both are used only in the pod's event.
	file  string
	index int64
	// hash selects the section's nodes. It must stay the same across releases, or every section would move to nodes
	// that have not cached it.
	hash uint64
}

// sectionHash ignores the item's name and version, so that all JobCaches and revisions agree on a section's nodes.
func sectionHash(origin content.Key, path string, firstByte int64) uint64 {
	return xxhash.Sum64String(string(content.KeyOf(string(origin), path, strconv.FormatInt(firstByte, 10))))
}

// rendezvousScore is a node's score for a key in rendezvous hashing. It does not depend on the other nodes, so a node
// that joins or leaves moves only its own share of the sections.
func rendezvousScore(key uint64, n *node) uint64 {
	x := key ^ n.hash // The rest is SplitMix64's finalizer.
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// rendezvous returns the count nodes with the highest scores for key, highest first.
func rendezvous(key uint64, nodes []*node, count int) []*node {
	return topN(nodes, count, func(a, b *node) int {
		return cmp.Compare(rendezvousScore(key, b), rendezvousScore(key, a))
	})
}

// topN returns the first count elements in the given order, without sorting all of them.
func topN[T any](all []T, count int, order func(a, b T) int) []T {
	top := make([]T, 0, count+1)
	for _, element := range all {
		if len(top) < count || order(element, top[count-1]) < 0 {
			at, _ := slices.BinarySearchFunc(top, element, order)
			top = slices.Insert(top, at, element)[:min(len(top)+1, count)]
		}
	}
	return top
}
