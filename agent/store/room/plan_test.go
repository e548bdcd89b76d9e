package room

import (
	"errors"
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
	ranks := []Rank{Packed, Partial, Unused, Unused, LinkedFrom, AwaitingRetry, PrefetchedPartial, Prefetched}
	var all []Candidate
	for i, lastUse := range []int64{9, 8, 6, 7, 5, 4, 3, 2} {
		all = append(all, candidate(order[i], ranks[i], lastUse, 10))
	}
	full := Snapshot{diskOf("a", 80, all...)}
	for purpose, reach := range map[Purpose]int64{ForOptional: 4, ForPrefetch: 5, ForRetry: 5, ForPod: 8} {
		for count := int64(1); count <= reach; count++ {
			plan := full.Plan(requests(10*count), purpose, nil)
			assert.Equal(t, order[:count], ids(plan.Victims))
			assert.Equal(t, count > 5, plan.Cost == EvictsWanted)
		}
		assert.Equal(t, Plan{Cost: NoRoom}, full.Plan(requests(10*reach+1), purpose, nil))
	}
}

func TestPlacement(t *testing.T) {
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
			requests: []Request{{Size: Space{Bytes: 20}, Staged: Space{Bytes: 15}, Affinity: Prefers}}, on: []string{"a"},
		},
		"not where it ran out": {
			disks:    []Disk{diskOf("a", 60), diskOf("b", 20)},
			requests: []Request{{Size: Space{Bytes: 20}, Affinity: Avoids}}, on: []string{"b"},
		},
		"fixed to a full disk": {
			disks:    []Disk{diskOf("a", 5), diskOf("b", 60)},
			requests: []Request{{Size: Space{Bytes: 20}, Affinity: Requires}},
		},
		"on its preferred disk, though that evicts": {
			disks:    []Disk{diskOf("a", 40, candidate("other", Unused, 2, 40)), diskOf("b", 100)},
			requests: []Request{{Size: Space{Bytes: 40}, Affinity: Prefers}},
			on:       []string{"a"}, victims: []string{"other"},
		},
		"not on an offline disk": {
			disks:    []Disk{{Name: "a", Offline: errors.New("missing")}, diskOf("b", 40)},
			requests: []Request{{Size: Space{Bytes: 1}, Affinity: Prefers, Listing: true}}, on: []string{"b"},
		},
		"elsewhere rather than evict a prefetch": {
			disks:    []Disk{diskOf("a", 40, candidate("prefetched", Prefetched, 1, 40)), diskOf("b", 40)},
			requests: []Request{{Size: Space{Bytes: 40}, Affinity: Prefers}}, on: []string{"b"},
		},
	} {
		plan := Snapshot(c.disks).Plan(c.requests, ForPod, nil)
		var on []string
		for _, disk := range plan.Disks {
			on = append(on, c.disks[disk].Name)
		}
		assert.Equal(t, c.on, on, name)
		assert.Equal(t, c.victims, ids(plan.Victims), name)
	}
}

// shared returns two disks on one filesystem of 10,000 bytes with a minFree of 1,600.
func shared(free int64, candidates ...Candidate) Snapshot {
	s := Snapshot{diskOf("a", 9000), diskOf("b", 9000, candidates...)}
	for i := range s {
		d := &s[i]
		d.Device, d.Size, d.Free, d.MinFree = 1, Space{10_000, 1000}, Space{free, 1000}, 1600
	}
	return s
}

func TestLimitsOfAFilesystem(t *testing.T) {
	s := shared(3000)
	s[0].Unwritten.Bytes, s[1].Unwritten.Bytes = 100, 300
	assert.Equal(t, Space{1000, 900}, s.Unreserved(0, ForPod))
	assert.Equal(t, Space{800, 888}, s.Unreserved(1, ForPrefetch))
	assert.Equal(t, NoRoom, s.Plan(requests(600, 600), ForPod, nil).Cost)
	assert.Equal(t, NoRoom, s.Plan([]Request{{Size: Space{Inodes: 901}}}, ForPod, nil).Cost)
	assert.ErrorContains(t, s.Shortage([]Request{{Size: Space{Inodes: 901}}}, ForPod, nil), "of which 100 must stay free")

	listing := Request{Size: Space{Bytes: 60}, Listing: true}
	assert.Equal(t, Free, shared(1600).Plan([]Request{listing}, ForPod, nil).Cost)
	s = shared(1600)
	s[1].Listings.Bytes = 60
	assert.Equal(t, NoRoom, s.Plan([]Request{listing}, ForPod, nil).Cost)
}

func TestSurplus(t *testing.T) {
	all := []Candidate{
		candidate("unused", Unused, 1, 50), candidate("retry", AwaitingRetry, 1, 50), candidate("prefetched", Prefetched, 1, 50),
	}
	assert.Empty(t, shared(1800, all...).Surplus(nil))
	assert.Equal(t, []string{"unused"}, ids(shared(1790, all...).Surplus(nil)))
	assert.Equal(t, []string{"unused", "prefetched"}, ids(shared(1600, all...).Surplus(nil)))
	assert.Equal(t, []string{"unused", "retry"}, ids(shared(1500, all...).Surplus(nil)))
}

func TestAQueueIsReadOnlyAsFarAsNeeded(t *testing.T) {
	d, read := diskOf("a", 1000), int64(0)
	d.Used = 1000
	d.Queues = []iter.Seq[Candidate]{func(yield func(Candidate) bool) {
		for read < 1000 && yield(candidate("", Unused, read, 1)) {
			read++
		}
	}}
	assert.Len(t, Snapshot{d}.Plan(requests(5), ForPod, nil).Victims, 5)
	assert.LessOrEqual(t, read, int64(5))

	read = 0
	d.Queues[0] = func(yield func(Candidate) bool) {
		for read < 1000 && yield(candidate("", Prefetched, read, 1)) {
			read++
		}
	}
	assert.Equal(t, NoRoom, Snapshot{d}.Plan(requests(5), ForOptional, nil).Cost)
	assert.Zero(t, read, "a page looks at nothing that it may not evict")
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
				rank := Rank(random.IntN(int(Prefetched) + 1))
				candidates = append(candidates, candidate(name, rank, random.Int64N(100), 1+random.Int64N(30)))
			}
			d := diskOf(name, 0, candidates...)
			d.Capacity = d.Used + random.Int64N(20)
			s, largest = append(s, d), max(largest, d.Capacity)
		}
		asked := requests(1+random.Int64N(60), 1+random.Int64N(30), 1+random.Int64N(30))[:1+random.IntN(3)]
		plan := s.Plan(asked, ForPod, nil)
		if len(asked) == 1 {
			require.Equal(t, asked[0].Size.Bytes > largest, plan.Cost == NoRoom)
		}
		for _, d := range s {
			left, last := d.Capacity-d.Used, int64(0)
			for i, disk := range plan.Disks {
				if s[disk].Name == d.Name {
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
