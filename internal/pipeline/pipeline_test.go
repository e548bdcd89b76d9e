package pipeline

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func member(i int, zone string) Member {
	return Member{Peer: Peer{Node: strconv.Itoa(i)}, Zone: zone, Ticket: uint64(i + 1)}
}

func number(peer Peer) int {
	i, _ := strconv.Atoi(peer.Node)
	return i
}

func TestTreesAreShallowAndLoadsEven(t *testing.T) {
	const nodes = 10_000
	loads, depths := make([]int, nodes), make([][Stripes]int, nodes)
	for position := 1; position < nodes; position++ {
		for stripe := range Stripes {
			parent := parentOf(position, stripe)
			require.Less(t, parent, position)
			loads[parent]++
			depths[position][stripe] = depths[parent][stripe] + 1
			require.LessOrEqual(t, float64(depths[position][stripe]), math.Log2(float64(position))+27)
		}
	}
	assert.Equal(t, slots, slices.Max(loads))
}

func TestOneNodeGoesToTheOriginAndOneCopyEntersEachZone(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 50 {
		holders, zones := random.IntN(3), 1+random.IntN(4)
		all, lacking := make([]Member, holders+1+random.IntN(60)), map[string]bool{}
		for i := range all {
			all[i] = member(i, strconv.Itoa(random.IntN(zones)))
			lacking[all[i].Zone] = true
		}
		for i := range holders {
			all[i].Ticket, all[i].Complete = 0, true
			delete(lacking, all[i].Zone)
		}
		heads, crossings := 0, 0
		for _, me := range all[holders:] {
			// What a replica has seen of later nodes, and in which order, makes no difference.
			seen := slices.Clone(all)
			random.Shuffle(len(seen), func(i, j int) { seen[i], seen[j] = seen[j], seen[i] })
			choice := Choose(me, seen)
			require.Equal(t, Choose(me, all[:number(me.Peer)]), choice)
			if len(choice.Parents) == 0 {
				heads++
			}
			for _, parent := range choice.Parents {
				require.Less(t, number(parent.Peer), number(me.Peer))
				if all[number(parent.Peer)].Zone != me.Zone {
					crossings++
				}
			}
		}
		require.Equal(t, 1-min(holders, 1), heads)
		require.Equal(t, (len(lacking)-heads)*Stripes, crossings)
	}
}

func TestLoadStaysEvenWhileNodesJoinAndFinish(t *testing.T) {
	const nodes, fetchingAtOnce = 300, 40
	var all []Member
	loads := make([]int, nodes)
	for i := range nodes {
		if i >= fetchingAtOnce {
			all[i-fetchingAtOnce].Complete = true
		}
		all = append(all, member(i, ""))
		for _, parent := range Choose(all[i], all).Parents {
			loads[number(parent.Peer)]++
		}
	}
	assert.Equal(t, slots, slices.Max(loads))
}

func TestANodeAloneTakesEvenlyFromThoseThatAreWhole(t *testing.T) {
	whole := []Member{member(0, ""), member(1, ""), member(2, "")}
	for i := range whole {
		whole[i].Complete = true
	}
	assert.True(t, Choose(member(3, ""), whole).FromWhole())
	stripes := map[int]int{}
	for _, parent := range Choose(member(3, ""), whole).Parents {
		stripes[number(parent.Peer)]++
	}
	assert.Equal(t, map[int]int{0: Stripes / 3, 1: Stripes / 3, 2: Stripes / 3}, stripes)
}

func TestLaterNodeIsTakenOnceItIsWhole(t *testing.T) {
	first, later := member(0, ""), member(1, "")
	assert.Empty(t, Choose(first, []Member{later}).Parents)
	later.Complete = true
	assert.Equal(t, Choice{Parents: slices.Repeat([]Parent{{Peer: later.Peer}}, Stripes), Depth: 1}, Choose(first, []Member{later}))
}

func TestUpstreamIsTheParentsParentOrTheStandby(t *testing.T) {
	var all []Member
	var choices []Choice
	for i := range 120 {
		all = append(all, member(i, strconv.Itoa(i/2%3)))
		choices = append(choices, Choose(all[i], all))
		assert.Equal(t, i == 1, choices[i].Standby)
		assert.False(t, choices[i].FromWhole())
		for stripe, parent := range choices[i].Parents {
			switch above := choices[number(parent.Peer)].Parents; {
			case above != nil:
				assert.Equal(t, &above[stripe].Peer, parent.Upstream)
			case choices[i].Standby:
				assert.Nil(t, parent.Upstream)
			default:
				assert.Equal(t, &all[1].Peer, parent.Upstream)
			}
		}
	}
}

func TestNodeThatIsAwayIsNoParentAndIsNamedIfItIsWhole(t *testing.T) {
	away, me := member(0, ""), member(1, "")
	away.Away = true
	assert.Equal(t, Choice{}, Choose(me, []Member{away}))
	away.Complete = true
	assert.Equal(t, Choice{Away: away.Node}, Choose(me, []Member{away}))
}
