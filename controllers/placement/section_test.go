package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

const (
	sections    = 5000
	sectionSize = 256 << 20
)

// numbered returns nodes whose names differ as little as real ones do.
func numbered(prefix string, count int) []*node {
	nodes := make([]*node, count)
	for i := range nodes {
		nodes[i] = newNode(fmt.Sprintf("%s-%d", prefix, i))
	}
	return nodes
}

func pairsOf(file content.Key, nodes []*node) [][]*node {
	pairs := make([][]*node, sections)
	for i := range pairs {
		pairs[i] = rendezvous(sectionHash(file, "", int64(i)*sectionSize), nodes, 2)
	}
	return pairs
}

// forClusters gives check seeded clusters of several sizes, each with a file.
func forClusters(t *testing.T, check func(t *testing.T, random *rand.Rand, file content.Key, nodes []*node)) {
	for seed, size := range []int{3, 4, 10, 50, 200} {
		t.Run(fmt.Sprint(size, " nodes"), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			check(t, random, content.KeyOf(fmt.Sprint(random.Int())), numbered(fmt.Sprint("pool-", random.IntN(1000)), size))
		})
	}
}

// assertShare allows five standard deviations around the count that a uniform random choice would give.
func assertShare(t *testing.T, share float64, count int, what string) {
	t.Helper()
	deviation := float64(count) - share*sections
	assert.LessOrEqual(t, deviation*deviation, 25*sections*share*(1-share), "%s: %d of %d, and a fair share is %.0f",
		what, count, sections, share*sections)
}

func TestOneNodeJoiningOrLeavingMovesOnlyItsShareOfPairs(t *testing.T) {
	forClusters(t, func(t *testing.T, random *rand.Rand, file content.Key, nodes []*node) {
		with := pairsOf(file, nodes)
		random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
		leaver, moved := nodes[0], 0
		for i, without := range pairsOf(file, nodes[1:]) {
			remaining := slices.DeleteFunc(slices.Clone(with[i]), func(n *node) bool { return n == leaver })
			require.True(t, slices.Equal(remaining, without[:len(remaining)]), "section %d lost a node that stayed", i)
			if !slices.Equal(with[i], without) {
				moved++
			}
		}
		assertShare(t, 2/float64(len(nodes)), moved, "pairs moved")
	})
}

func TestSectionsSpreadEvenly(t *testing.T) {
	forClusters(t, func(t *testing.T, _ *rand.Rand, file content.Key, nodes []*node) {
		first, second := map[*node]int{}, map[*node]int{}
		for _, pair := range pairsOf(file, nodes) {
			require.NotSame(t, pair[0], pair[1])
			first[pair[0]]++
			second[pair[1]]++
		}
		for _, n := range nodes {
			assertShare(t, 1/float64(len(nodes)), first[n], n.name+" first")
			assertShare(t, 1/float64(len(nodes)), second[n], n.name+" second")
		}
	})
}

func TestASectionKeepsItsNodesAcrossReleases(t *testing.T) {
	var names []string
	for _, n := range rendezvous(sectionHash("origin", "part-0", sectionSize), numbered("node", 1000), 2) {
		names = append(names, n.name)
	}
	assert.Equal(t, []string{"node-370", "node-295"}, names)
}

func TestADirectoryIsItsFilesEndToEnd(t *testing.T) {
	d, err := newDirectory(nil, listing.Of([]content.Blob{
		{Path: "_SUCCESS"}, {Path: "a", Size: 10}, {Path: "day.txt", Size: 5},
		{Path: "day/1", Size: 20}, {Path: "day/2"}, {Path: "day/3", Size: 30}, {Path: "day0", Size: 7},
	}...))
	require.NoError(t, err)
	type place struct {
		path   string
		offset int64
	}
	for split, want := range map[place]place{
		{"", 0}: {"a", 0}, {"", 9}: {"a", 9}, {"", 10}: {"day.txt", 0}, {"", 35}: {"day/3", 0}, {"", 100}: {"day0", 35},
		{"day", 0}: {"day/1", 0}, {"day", 25}: {"day/3", 5}, {"day", 51}: {"day/3", 31},
		{"day/3", 5}: {"day/3", 5}, {"unlisted", 5}: {"unlisted", 5},
	} {
		path, offset, err := d.locate(split.path, split.offset)
		require.NoError(t, err)
		assert.Equal(t, want, place{path, offset}, "%v", split)
	}
	d, err = newDirectory(nil, listing.Of())
	require.NoError(t, err)
	path, _, err := d.locate("", 5)
	require.NoError(t, err)
	assert.Empty(t, path)
}
