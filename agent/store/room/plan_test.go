package room

import (
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// diskOf has a vast filesystem of its own, and holds only the candidates.
func diskOf(name string, capacity int64, candidates ...Candidate) Disk {
	vast := Space{Unlimited, Unlimited}
	d := Disk{Name: name, Device: uint64(name[0]), Capacity: capacity, Size: vast, Free: vast}
	for _, c := range candidates {
		d.Used += c.Size.Bytes
	}
	d.Queues = append(d.Queues, slices.Values(slices.SortedFunc(slices.Values(candidates), Compare)))
	return d
}

func candidate(id string, rank Rank, lastUse, bytes int64) Candidate {
	return Candidate{ID: id, Rank: rank, LastUse: time.Unix(lastUse, 0), Size: Space{Bytes: bytes}}
}

func requests(sizes ...int64) (all []Request) {
	for _, size := range sizes {
		all = append(all, Request{Size: Space{Bytes: size}})
	}
	return all
}

func ids(victims []Candidate) (names []string) {
	for _, c := range victims {
		names = append(names, c.ID.(string))
	}
	return names
}

func TestEvictionOrderAndWhoMayEvictWhat(t *testing.T) {
	order := []string{"packed", "partial", "older", "newer", "linked", "retry", "half prefetched", "prefetched"}
	uses := []Use{
		{Packed: true, Prefetched: true}, {Partial: true}, {}, {}, {LinkedFrom: true},
		{AwaitingRetry: true, Partial: true}, {Prefetched: true, Partial: true}, {Prefetched: true, AwaitingRetry: true},
	}
	var all []Candidate
	for i, lastUse := range []int64{9, 8, 6, 7, 5, 4, 3, 2} {
		all = append(all, candidate(order[i], uses[i].Rank(), lastUse, 10))
	}
	full := Snapshot{Disks: []Disk{diskOf("a", 80, all...)}}
	for purpose, reach := range map[Purpose]int64{ForOptional: 4, ForPrefetch: 5, ForRetry: 5, ForPod: 8} {
		for count := int64(1); count <= reach; count++ {
			plan := full.Plan(requests(10*count), purpose)
			assert.Equal(t, order[:count], ids(plan.Victims))
			assert.Equal(t, count > 5, plan.Cost == EvictsWanted)
		}
		assert.Equal(t, Plan{Cost: NoRoom}, full.Plan(requests(10*reach+1), purpose))
	}
}

func TestPlacement(t *testing.T) {
	previous := candidate("previous", Unused, 1, 40)
	previous.Lineage = "model"
	for name, c := range map[string]struct {
		disks       []Disk
		requests    []Request
		on, victims []string
	}{
		"the most room": {disks: []Disk{diskOf("a", 50), diskOf("b", 60)}, requests: requests(10), on: []string{"b"}},
		"backtracks": {
			disks: []Disk{diskOf("a", 6), diskOf("b", 6)}, requests: requests(3, 3, 2, 2, 2),
			on: []string{"a", "a", "b", "b", "b"},
		},
		"the disk with the oldest entry": {
			disks:    []Disk{diskOf("a", 10, candidate("new", Unused, 2, 10)), diskOf("b", 10, candidate("old", Unused, 1, 10))},
			requests: requests(10), on: []string{"b"}, victims: []string{"old"},
		},
		"beside its staging": {
			disks:    []Disk{diskOf("a", 5), diskOf("b", 60)},
			requests: []Request{{Size: Space{Bytes: 20}, Staged: Space{Bytes: 15}, StagedOn: "a"}}, on: []string{"a"},
		},
		"not where it ran out": {
			disks:    []Disk{diskOf("a", 60), diskOf("b", 20)},
			requests: []Request{{Size: Space{Bytes: 20}, Avoid: "a"}}, on: []string{"b"},
		},
		"fixed to a full disk": {
			disks:    []Disk{diskOf("a", 5), diskOf("b", 60)},
			requests: []Request{{Size: Space{Bytes: 20}, StagedOn: "a", Fixed: true}},
		},
		"beside an earlier version, which stays": {
			disks:    []Disk{diskOf("a", 80, previous, candidate("other", Unused, 2, 40)), diskOf("b", 100)},
			requests: []Request{{Size: Space{Bytes: 40}, Lineage: "model", LineageOn: []string{"a"}}},
			on:       []string{"a"}, victims: []string{"other"},
		},
		"elsewhere rather than evict a prefetch": {
			disks:    []Disk{diskOf("a", 40, candidate("prefetched", Prefetched, 1, 40)), diskOf("b", 40)},
			requests: []Request{{Size: Space{Bytes: 40}, LineageOn: []string{"a"}}}, on: []string{"b"},
		},
	} {
		plan := Snapshot{Disks: c.disks}.Plan(c.requests, ForPod)
		assert.Equal(t, c.on, plan.Disks, name)
		assert.Equal(t, c.victims, ids(plan.Victims), name)
	}
}

// shared returns two disks on one filesystem of 10,000 bytes with a minFree of 1,600.
func shared(free int64, candidates ...Candidate) Snapshot {
	s := Snapshot{Disks: []Disk{diskOf("a", 9000), diskOf("b", 9000, candidates...)}}
	for i := range s.Disks {
		d := &s.Disks[i]
		d.Device, d.Size, d.Free, d.MinFree = 1, Space{10_000, 1000}, Space{free, 1000}, 1600
	}
	return s
}

func TestLimitsOfAFilesystem(t *testing.T) {
	s := shared(3000)
	s.Disks[0].Unwritten.Bytes, s.Disks[1].Unwritten.Bytes = 100, 300
	assert.Equal(t, Space{1000, 900}, s.Available("a", ForPod))
	assert.Equal(t, Space{800, 888}, s.Available("b", ForPrefetch))
	assert.Equal(t, NoRoom, s.Plan(requests(600, 600), ForPod).Cost)
	assert.Equal(t, NoRoom, s.Plan([]Request{{Size: Space{Inodes: 901}}}, ForPod).Cost)
	assert.ErrorContains(t, s.Shortage([]Request{{Size: Space{Inodes: 901}}}, ForPod), "of which 100 must stay free")
	assert.NoError(t, s.NeverFits(requests(8400), ForPod))
	assert.ErrorContains(t, s.NeverFits(requests(8401), ForPod), "can never fit")

	listing := Request{Size: Space{Bytes: 60}, Listing: true}
	assert.Equal(t, Free, shared(1600).Plan([]Request{listing}, ForPod).Cost)
	assert.Equal(t, NoRoom, shared(1600).Plan([]Request{listing, listing}, ForPod).Cost)
}

func TestSurplus(t *testing.T) {
	all := []Candidate{
		candidate("unused", Unused, 1, 50), candidate("retry", AwaitingRetry, 1, 50), candidate("prefetched", Prefetched, 1, 50),
	}
	assert.Empty(t, shared(1800, all...).Surplus())
	assert.Equal(t, []string{"unused"}, ids(shared(1790, all...).Surplus()))
	assert.Equal(t, []string{"unused", "prefetched"}, ids(shared(1600, all...).Surplus()))
	assert.Equal(t, []string{"unused", "retry"}, ids(shared(1500, all...).Surplus()))
}

func TestAQueueIsReadOnlyAsFarAsNeeded(t *testing.T) {
	d, read := diskOf("a", 1000), int64(0)
	d.Used = 1000
	d.Queues = []iter.Seq[Candidate]{func(yield func(Candidate) bool) {
		for read < 1000 && yield(candidate("", Unused, read, 1)) {
			read++
		}
	}}
	assert.Len(t, Snapshot{Disks: []Disk{d}}.Plan(requests(5), ForPod).Victims, 5)
	assert.LessOrEqual(t, read, int64(5))
}

// A plan keeps every capacity and needs its last victim, and one request is refused only if no disk could take it.
func TestRandomPlans(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var s Snapshot
		var largest int64
		for _, name := range []string{"a", "b", "c"} {
			var candidates []Candidate
			for range random.IntN(6) {
				rank := Rank(random.IntN(len(evictedFor)))
				candidates = append(candidates, candidate(name, rank, random.Int64N(100), 1+random.Int64N(30)))
			}
			d := diskOf(name, 0, candidates...)
			d.Capacity = d.Used + random.Int64N(20)
			s.Disks, largest = append(s.Disks, d), max(largest, d.Capacity)
		}
		asked := requests(1+random.Int64N(60), 1+random.Int64N(30), 1+random.Int64N(30))[:1+random.IntN(3)]
		plan := s.Plan(asked, ForPod)
		if len(asked) == 1 {
			require.Equal(t, asked[0].Size.Bytes > largest, plan.Cost == NoRoom)
		}
		for _, d := range s.Disks {
			left, last := d.Capacity-d.Used, int64(0)
			for i, name := range plan.Disks {
				if name == d.Name {
					left -= asked[i].Size.Bytes
				}
			}
			for _, victim := range plan.Victims {
				if victim.ID == d.Name {
					left, last = left+victim.Size.Bytes, victim.Size.Bytes
				}
			}
			require.True(t, left >= 0 && (last == 0 || left < last), fmt.Sprint(plan))
		}
	}
}
