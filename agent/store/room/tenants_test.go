package room

import (
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// of returns a candidate of the tenant whose name is the id's first letter.
func of(id string, rank Rank, lastUse, bytes int64) Candidate {
	c := candidate(id, rank, lastUse, bytes)
	c.Tenant = id[:1]
	return c
}

// cacheOf returns a disk of 100 bytes with a queue for each tenant.
func cacheOf(candidates ...Candidate) (Snapshot, Tenants) {
	d, tenants, queues := diskOf("disk", 100, candidates...), Tenants{}, map[string][]Candidate{}
	for _, c := range candidates {
		tenants[c.Tenant] = Tenant{Quota: Unlimited, Stored: tenants[c.Tenant].Stored + c.Size.Bytes}
		queues[c.Tenant] = append(queues[c.Tenant], c)
	}
	d.Queues = nil
	for _, tenant := range slices.Sorted(maps.Keys(queues)) {
		d.Queues = append(d.Queues, slices.Values(slices.SortedFunc(slices.Values(queues[tenant]), Compare)))
	}
	return Snapshot{d}, tenants
}

func asks(tenant string, bytes int64) []Request {
	return []Request{{Size: Space{Bytes: bytes}, Tenant: tenant}}
}

func TestEvictionTakesFromWhoeverIsMostBeyondAFairShare(t *testing.T) {
	s, tenants := cacheOf(of("m-model", Unused, 1, 40), of("s1", Unused, 2, 20), of("s2", Unused, 3, 20), of("s3", Unused, 4, 20))
	assert.Equal(t, []string{"s1"}, ids(s.Plan(asks("s", 20), ForPod, tenants).Victims), "a scan evicts its own")
	assert.Equal(t, []string{"s1", "m-model"}, ids(s.Plan(asks("x", 30), ForPod, tenants).Victims), "then the two are level")
	assert.Equal(t, []string{"s1", "s2", "s3", "m-model"}, ids(s.Plan(asks("s", 90), ForPod, tenants).Victims), "a pod is not stranded")
	assert.Equal(t, NoRoom, s.Plan(asks("s", 90), ForPrefetch, tenants).Cost)
	assert.ErrorContains(t, s.Shortage(asks("s", 90), ForPrefetch, tenants), "has 40 B in use")

	tenants["m"] = Tenant{Quota: 30, Stored: 40}
	assert.Equal(t, []string{"m-model"}, ids(s.Plan(asks("s", 20), ForPod, tenants).Victims), "beyond its quota")

	s, tenants = cacheOf(of("m-model", Unused, 1, 20), of("h1", Prefetched, 2, 35), of("h2", Prefetched, 3, 35), of("s1", Unused, 4, 10))
	plan := s.Plan(asks("s", 15), ForPod, tenants)
	assert.Equal(t, []string{"s1", "h1"}, ids(plan.Victims), "prefetches beyond a share go before what a third has within its")
	assert.Equal(t, EvictsWanted, plan.Cost)

	s, tenants = cacheOf(of("h1", AwaitingRetry, 1, 50), of("h2", AwaitingRetry, 2, 50))
	assert.Equal(t, []string{"h1"}, ids(s.Plan(asks("m", 50), ForPrefetch, tenants).Victims), "what deleted pods have left")
	assert.Equal(t, NoRoom, s.Plan(asks("m", 51), ForPrefetch, tenants).Cost, "but not within their share")

	s, tenants = cacheOf(candidate("from before tenants were recorded", Unused, 1, 40), of("m1", Unused, 2, 10))
	assert.Equal(t, EvictsUnused, s.Plan(asks("m", 95), ForPrefetch, tenants).Cost)
}

// simulation is a node whose pods, prefetches and pages come and go, with every decision taken from this package.
type simulation struct {
	*testing.T
	quotas  map[string]int64
	objects []*object
	clock   int64
}

type object struct {
	tenant  string
	purpose Purpose
	bytes   int64
	lastUse int64
	// released is true once its pod or prefetch has ended.
	released bool
}

const simulatedCapacity = 1000

func (s *simulation) tenants() Tenants {
	all := Tenants{}
	for name, quota := range s.quotas {
		t := Tenant{Quota: quota}
		for _, o := range s.objects {
			if o.tenant != name {
				continue
			}
			if t.Stored += o.bytes; !o.released {
				*map[Purpose]*int64{ForPod: &t.Pods, ForPrefetch: &t.Prefetches, ForOptional: &t.Pages}[o.purpose] += o.bytes
			}
		}
		all[name] = t
	}
	return all
}

func (s *simulation) queue(keep func(*object) bool) iter.Seq[Candidate] {
	var queue []Candidate
	for _, o := range s.objects {
		if keep(o) {
			c := of(o.tenant, Unused, o.lastUse, o.bytes)
			if c.ID = o; o.purpose == ForPrefetch && !o.released {
				c.Rank = Prefetched
			}
			queue = append(queue, c)
		}
	}
	return slices.Values(slices.SortedFunc(slices.Values(queue), Compare))
}

func (s *simulation) evict(victims []Candidate) {
	for _, victim := range victims {
		o := victim.ID.(*object)
		require.False(s, o.purpose == ForPod && !o.released, "a held entry was evicted")
		s.objects = slices.DeleteFunc(s.objects, func(other *object) bool { return other == o })
	}
}

func (s *simulation) ask(tenant string, bytes int64, purpose Purpose) (granted bool) {
	release, ok := s.tenants()[tenant].Admit(bytes, purpose)
	if !ok {
		return false
	}
	own := func(kind Purpose) []iter.Seq[Candidate] {
		return []iter.Seq[Candidate]{s.queue(func(o *object) bool { return o.tenant == tenant && o.purpose == kind && !o.released })}
	}
	s.evict(Oldest(own(ForOptional), release.Pages))
	for _, c := range Oldest(own(ForPrefetch), release.Prefetches) {
		c.ID.(*object).released = true
	}
	d := diskOf("disk", simulatedCapacity)
	for _, o := range s.objects {
		d.Used += o.bytes
	}
	for _, name := range slices.Sorted(maps.Keys(s.quotas)) {
		d.Queues = append(d.Queues, s.queue(func(o *object) bool { return o.tenant == name && (o.released || o.purpose != ForPod) }))
	}
	plan := Snapshot{d}.Plan(asks(tenant, bytes), purpose, s.tenants())
	if plan.Cost == NoRoom {
		return false
	}
	s.evict(plan.Victims)
	s.clock++
	s.objects = append(s.objects, &object{tenant: tenant, purpose: purpose, bytes: bytes, lastUse: s.clock})
	return true
}

func TestRandomTenants(t *testing.T) {
	outcomes := map[string]int{}
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 3))
		s := &simulation{T: t, quotas: map[string]int64{"a": 100 + random.Int64N(300), "b": random.Int64N(900), "c": Unlimited}}
		for range 300 {
			tenant, bytes := []string{"a", "b", "c"}[random.IntN(3)], 1+random.Int64N(200)
			purpose := []Purpose{ForPod, ForPod, ForPrefetch, ForOptional}[random.IntN(4)]
			before := s.tenants()
			withinQuota := before[tenant].Pods+bytes <= s.quotas[tenant]
			onDisk := before["a"].Pods+before["b"].Pods+before["c"].Pods+bytes <= simulatedCapacity
			granted := s.ask(tenant, bytes, purpose)
			if purpose == ForPod {
				// Nothing but other pods can keep a pod waiting, so it starts at the latest when those have ended.
				require.Equal(t, withinQuota && onDisk, granted, "seed %d", seed)
				outcomes[fmt.Sprint(withinQuota, onDisk)]++
			}
			var stored int64
			for name, now := range s.tenants() {
				require.LessOrEqual(t, now.Pods+now.Prefetches+now.Pages, now.Quota, "seed %d: %s", seed, name)
				stored += now.Stored
			}
			require.LessOrEqual(t, stored, int64(simulatedCapacity))
			if len(s.objects) > 0 && random.IntN(3) > 0 {
				if o := s.objects[random.IntN(len(s.objects))]; o.purpose != ForOptional {
					o.released = true
				}
			}
		}
	}
	assert.Len(t, outcomes, 4, "each limit has refused pods, alone and with the other")
}

func TestObtainableCountsASharedFilesystemOnce(t *testing.T) {
	total, largest := shared(3000).Obtainable([]int64{100, 200})
	assert.Equal(t, [2]int64{1700, 1700}, [2]int64{total, largest})
	total, largest = Snapshot{diskOf("a", 50), diskOf("b", 60), {Name: "offline"}}.Obtainable([]int64{0, 0, 0})
	assert.Equal(t, [2]int64{110, 60}, [2]int64{total, largest})
}
