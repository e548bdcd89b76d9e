package ondemand

import (
	"slices"
	"strings"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
)

// tree is an item's files and directories. Node ids and page numbers follow from the listing alone,
// so that every agent gives the same: kernels remember the former, and disks the latter.
type tree struct {
	// nodes has the root first. A node's id is its index plus one.
	nodes []node
	bytes int64
}

type node struct {
	name   string
	parent int32
	// children are sorted by name. subdirectories is how many of them are directories.
	children       []int32
	subdirectories uint32
	// blob is nil for a directory.
	blob *content.Blob
	// firstPage is the number, within the entry, of a file's first page.
	firstPage int64
}

func pagesIn(size int64) int64 { return (size + store.PageSize - 1) / store.PageSize }

func newTree(blobs []content.Blob, isDir bool) *tree {
	t := &tree{nodes: make([]node, 1, len(blobs)+1)}
	if !isDir {
		t.nodes[0].blob, t.bytes = &blobs[0], blobs[0].Size
		return t
	}
	directories := map[string]int32{"": 0}
	var add func(path string, n node) int32
	add = func(path string, n node) int32 {
		slash := strings.LastIndexByte(path, '/')
		dir := path[:max(slash, 0)]
		parent, known := directories[dir]
		if !known {
			parent = add(dir, node{})
			directories[dir] = parent
		}
		index := int32(len(t.nodes))
		n.name, n.parent = path[slash+1:], parent
		t.nodes = append(t.nodes, n)
		t.nodes[parent].children = append(t.nodes[parent].children, index)
		if n.blob == nil {
			t.nodes[parent].subdirectories++
		}
		return index
	}
	var pages int64
	for i := range blobs {
		add(blobs[i].Path, node{blob: &blobs[i], firstPage: pages})
		pages += pagesIn(blobs[i].Size)
		t.bytes += blobs[i].Size
	}
	for _, index := range directories {
		slices.SortFunc(t.nodes[index].children, func(a, b int32) int { return strings.Compare(t.nodes[a].name, t.nodes[b].name) })
	}
	return t
}

func (t *tree) child(dir *node, name string) (index int32, found bool) {
	at, found := slices.BinarySearchFunc(dir.children, name, func(child int32, name string) int {
		return strings.Compare(t.nodes[child].name, name)
	})
	if !found {
		return 0, false
	}
	return dir.children[at], true
}

// pageLength is the length of a file's page, counted from its first.
func (n *node) pageLength(page int64) int64 {
	return min(store.PageSize, n.blob.Size-page*store.PageSize)
}
