package placement

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/jobcache/jobcache/internal/content"
)

// section is one stretch of one file.
type section struct {
	// file is the path in the volume, and index counts from 0. They are only for showing.
	file  string
	index int64
	// hash decides the section's nodes. A release that changes it moves every section to cold ones.
	hash uint64
}

// sectionHash leaves out the item's name and version, so that all JobCaches and revisions agree on a section's nodes.
func sectionHash(origin content.Key, path string, firstByte int64) uint64 {
	return xxhash.Sum64String(string(content.KeyOf(string(origin), path, strconv.FormatInt(firstByte, 10))))
}

// draw is a node's score in rendezvous hashing. It depends on no other node, so one that joins or leaves moves only its own share.
func draw(key uint64, n *node) uint64 {
	x := key ^ n.hash // then SplitMix64's finalizer
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// rendezvous returns the count nodes that draw highest for key, highest first.
func rendezvous(key uint64, nodes []*node, count int) []*node {
	return best(nodes, count, func(a, b *node) int { return cmp.Compare(draw(key, b), draw(key, a)) })
}

// best returns the count elements that would come first if all were sorted, in one pass.
func best[T any](all []T, count int, order func(a, b T) int) []T {
	top := make([]T, 0, count+1)
	for _, element := range all {
		if len(top) < count || order(element, top[count-1]) < 0 {
			at, _ := slices.BinarySearchFunc(top, element, order)
			top = slices.Insert(top, at, element)[:min(len(top)+1, count)]
		}
	}
	return top
}
