package ondemand

import (
	"fmt"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// A kernel remembers node ids and a disk page numbers across upgrades, so this states both rules again.
func TestATreeOnDiskNumbersNodesAndPagesInListingOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var blobs []content.Blob
	for i := range 20_000 {
		name := ""
		for range random.IntN(5) {
			name += []string{"a/", "a-b/", "a.f1/", "a0/", "b/"}[random.IntN(5)]
		}
		name += fmt.Sprintf("%s.f%d.txt", []string{"a", "a-b", "b"}[random.IntN(3)], i)
		blobs = append(blobs, content.Blob{Path: name, Version: fmt.Sprint(i), Size: random.Int64N(3 * pages.Size)})
	}
	slices.SortFunc(blobs, func(a, b content.Blob) int { return strings.Compare(a.Path, b.Path) })
	built, err := newTree(spill.Unnamed(t.TempDir()), listing.Of(blobs...), true)
	require.NoError(t, err)
	defer built.close()
	require.Zero(t, built.nodes.Memory()+built.data.Memory())

	root, err := built.node(0)
	require.NoError(t, err)
	nodes, children := map[string]*node{".": root}, map[string][]string{}
	var find func(name string) *node
	find = func(name string) *node {
		if nodes[name] == nil {
			parent := find(path.Dir(name))
			found, err := built.child(parent, path.Base(name))
			require.NoError(t, err)
			require.NotNil(t, found, name)
			require.EqualValues(t, len(nodes), found.index)
			require.Equal(t, parent.index, found.parent)
			nodes[name], children[path.Dir(name)] = found, append(children[path.Dir(name)], found.name)
		}
		return nodes[name]
	}
	var pages int64
	for _, blob := range blobs {
		require.Equal(t, blob, *find(blob.Path).blob)
		require.Equal(t, pages, find(blob.Path).firstPage)
		pages += pagesIn(blob.Size)
	}
	require.EqualValues(t, len(nodes), built.count())
	for dir, names := range children {
		require.EqualValues(t, len(names), nodes[dir].children)
		for position, name := range slices.Sorted(slices.Values(names)) {
			child, err := built.childAt(nodes[dir], int64(position))
			require.NoError(t, err)
			require.Equal(t, name, child.name)
		}
		absent, err := built.child(nodes[dir], "a.")
		require.NoError(t, err)
		require.Nil(t, absent)
	}
}
