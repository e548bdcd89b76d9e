package store

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

var modelSeeds = flag.Int("seeds", 4, "how many seeds TestModel runs")

// model is what a user of the store may rely on.
type model struct {
	*node
	random *rand.Rand
	items  []content.Item
	// holds has every hold, and leases the granted ones.
	holds  map[string]Hold
	leases map[string]*Lease
	// kept has the keys between Prefetch and CancelPrefetch.
	kept set[content.Key]
	// damaged has the paths of the entries that the test has cut short.
	damaged set[string]
	// fuse counts down the writes until a crash, if it is positive.
	fuse    atomic.Int64
	crashed atomic.Bool
	crash   chan struct{}
	seen    map[string]int
}

func TestModel(t *testing.T) {
	seen := map[string]int{}
	for seed := range *modelSeeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := newModel(t, uint64(seed))
			for range 200 {
				m.step()
				m.check()
			}
			m.drain()
			seen["seeds"]++
			for what, count := range m.seen {
				seen[what] += count
			}
		})
	}
	t.Log(seen)
	if seen["seeds"] == *modelSeeds {
		for _, what := range []string{"granted", "NoSpace", "QuotaExceeded", "SourceUnavailable", "crash", "damage", "evicted", "kept", "displaced"} {
			require.Positive(t, seen[what], "no run reached %s", what)
		}
	}
}

func newModel(t *testing.T, seed uint64) *model {
	m := &model{
		random: rand.New(rand.NewPCG(seed, 0)), holds: map[string]Hold{}, leases: map[string]*Lease{},
		kept: set[content.Key]{}, damaged: set[string]{}, crash: make(chan struct{}), seen: map[string]int{},
	}
	for i := range 14 {
		item := itemOf([]content.Kind{content.File, content.Archive, content.Directory}[i%3], fmt.Sprint(i), (10+m.random.Int64N(120))*kib)
		if item.Kind == content.Directory {
			item.Lineage = content.KeyOf("lineage")
		}
		if i == 0 || i == 3 {
			item.DigestKey, item.Size = content.KeyOf("digest"), 50*kib
		}
		m.items = append(m.items, item)
	}
	m.node = openNode(t, Config{
		Disks:       []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(450 * kib)}, {Path: t.TempDir(), Capacity: amount.Bytes(300 * kib)}},
		beforeWrite: m.mayCrash,
	})
	m.setQuotas()
	return m
}

// modelQuotas leaves "tenant 0" with none. The prefetches are those of "default".
var modelQuotas = map[string]int64{"tenant 1": 300 * kib, "default": 400 * kib}

func (m *model) setQuotas() {
	for namespace, bytes := range modelQuotas {
		m.SetQuota(namespace, amount.Quota(fmt.Sprint(bytes)))
	}
}

// checkQuotas adds up the snapshots, and so does not rely on the store's own sums.
func (m *model) checkQuotas() {
	held := map[string]int64{}
	for _, key := range m.Keys() {
		shot, _ := m.Snapshot(key)
		for _, namespace := range shot.Holders {
			held[namespace] += shot.DiskBytes
		}
	}
	for namespace, quota := range modelQuotas {
		counted := m.tenant(namespace)
		require.LessOrEqual(m.t, held[namespace], counted.Pods+counted.Prefetches)
		require.LessOrEqual(m.t, counted.Pods, quota, namespace)
		require.LessOrEqual(m.t, counted.Prefetches, quota, namespace)
	}
}

// mayCrash ends every goroutine that is about to write, from the crash on. That leaves the disks as SIGKILL would.
func (m *model) mayCrash(string) {
	if m.fuse.Add(-1) == 0 {
		m.crashed.Store(true)
		close(m.crash)
	}
	if m.crashed.Load() {
		runtime.Goexit()
	}
}

func (m *model) step() {
	id := fmt.Sprint("volume ", m.random.IntN(6))
	prefetched, forPod := m.prefetched(), false
	switch roll := m.random.IntN(115); {
	case roll >= 110:
		key := m.someItem().Key
		m.CancelPrefetch(key)
		delete(m.kept, key)
	case roll >= 100:
		m.prefetch(m.someItem())
	case roll < 40:
		forPod = m.acquire(m.someHold(id))
		if !forPod {
			prefetched = nil // what it had for a while is unused now
		}
	case roll < 62:
		require.NoError(m.t, m.Release(id))
		m.forget(id)
	case roll < 68:
		m.Purge(m.someItem().Key)
	case roll < 75:
		m.pass(time.Duration(m.random.Int64N(int64(3 * time.Minute))))
	case roll < 82:
		m.damage(id)
	case roll < 85:
		m.reopen("")
	default:
		m.crashDuring(id)
		prefetched = nil
	}
	m.settle()
	m.checkDisplaced(prefetched, forPod)
}

func (m *model) prefetch(item content.Item) {
	m.kept[item.Key] = true
	if err := m.node.prefetch(item, m.someFill()); err != nil {
		require.NotEqual(m.t, fault.Internal, fault.ReasonOf(err), "%v", err)
		return
	}
	m.seen["kept"]++
	require.Equal(m.t, Ready, m.shot(item).State)
}

// prefetched gives the disk of each kept entry that is whole.
func (m *model) prefetched() map[content.Key]string {
	disks := map[content.Key]string{}
	for key := range m.kept {
		if shot, _ := m.Snapshot(key); shot.State == Ready && !shot.OverQuota && !m.isDamaged(Leased{Path: m.entries.byKey[key].ready.readyPath(dataName)}) {
			disks[key] = shot.Disk
		}
	}
	return disks
}

func (m *model) checkDisplaced(before map[content.Key]string, forPod bool) {
	for key, disk := range before {
		if shot, _ := m.Snapshot(key); shot.State == Ready {
			continue
		}
		m.seen["displaced"]++
		require.True(m.t, forPod, "a kept entry goes only for a pod")
		for _, other := range m.Keys() {
			shot, _ := m.Snapshot(other)
			own := m.entries.byKey[other].tenant == m.entries.byKey[key].tenant
			require.False(m.t, own && shot.Disk == disk && !shot.Held, "a kept entry goes after its tenant's unused ones")
		}
	}
}

func (m *model) someItem() content.Item { return m.items[m.random.IntN(len(m.items))] }

func (m *model) someHold(id string) Hold {
	if h, ok := m.holds[id]; ok && m.random.IntN(4) > 0 {
		return h
	}
	h := holdOf(fmt.Sprint("job ", m.random.IntN(2)))
	h.ID, h.Job.Namespace = id, fmt.Sprint("tenant ", m.random.IntN(2))
	h.Revision.ID, h.Revision.Retention = fmt.Sprint(m.random.Int()), time.Duration(m.random.IntN(10))*time.Minute
	for range 1 + m.random.IntN(3) {
		h.Revision.Items = append(h.Revision.Items, m.someItem())
	}
	return h
}

// someFill fails for about one item in five, leaving half of its data.
func (m *model) someFill() writer {
	reasons := map[content.Key]fault.Reason{}
	for range 3 {
		reasons[m.someItem().Key] = []fault.Reason{fault.SourceUnavailable, fault.AccessDenied, fault.ChecksumMismatch}[m.random.IntN(3)]
	}
	return func(ctx context.Context, e content.Entry, staging *Staging) error {
		staging.Predecessor()
		half := e
		half.Size /= 2
		if err := m.write(ctx, half, staging); err != nil {
			return err
		}
		m.mayCrash("fill")
		if reason := reasons[e.Key]; reason != "" {
			return fault.New(reason, "injected")
		}
		return m.write(ctx, e, staging)
	}
}

func (m *model) forget(id string) {
	delete(m.holds, id)
	delete(m.leases, id)
}

func (m *model) acquire(h Hold) (granted bool) {
	if !m.holds[h.ID].sameRevision(h) {
		m.forget(h.ID)
	}
	m.holds[h.ID] = h
	before := m.leases[h.ID]
	lease, err := m.try(h, m.someFill())
	_, itemFailed := errors.AsType[*EntryError](err)
	switch reason := fault.ReasonOf(err); {
	case err == nil:
		m.seen["granted"]++
		m.leases[h.ID] = lease
		for _, e := range lease.Entries {
			require.NotContains(m.t, m.damaged, e.Path)
		}
		if before != nil && !slices.ContainsFunc(before.Entries, m.isDamaged) {
			require.Equal(m.t, before, lease)
		}
	case reason.Is(fault.LacksRoom):
		m.seen[string(reason)]++
		if before == nil {
			m.forget(h.ID)
		}
	default:
		m.seen[string(reason)]++
		require.True(m.t, itemFailed && reason != fault.Internal, "%v", err)
	}
	return err == nil
}

func (m *model) isDamaged(e Leased) bool {
	return m.damaged[e.Path]
}

// damage takes one byte off a granted file, which leaves its blocks as they are.
func (m *model) damage(id string) {
	if lease := m.leases[id]; lease != nil && m.holds[id].Revision.Items[0].Kind == content.File {
		m.seen["damage"]++
		m.damaged[lease.Entries[0].Path] = true
		require.NoError(m.t, os.Truncate(lease.Entries[0].Path, lease.Entries[0].Size-1))
	}
}

func (m *model) crashDuring(id string) {
	h, fill, release := m.someHold(id), m.someFill(), m.random.IntN(3) == 0
	m.fuse.Store(1 + m.random.Int64N(16))
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if release {
			_ = m.Release(id)
			m.pass(5 * time.Minute)
		} else {
			_, _ = m.try(h, fill)
		}
	}()
	select {
	case <-ended:
	case <-m.crash:
	}
	require.NoError(m.t, m.Close())
	<-ended
	if m.crashed.Load() {
		m.seen["crash"]++
	}
	m.fuse.Store(0)
	m.crashed.Store(false)
	m.crash = make(chan struct{})
	m.reopen(id)
	// The call may or may not have taken effect. Either way a hold that is there can be had again, and released.
	if survivor, ok := m.Held(id); ok {
		require.Contains(m.t, []Hold{h, m.holds[id]}, survivor)
		if _, err := m.try(survivor, m.write); err != nil {
			require.Equal(m.t, fault.NoSpace, fault.ReasonOf(err), "%v", err)
		}
		require.NoError(m.t, m.Release(id))
	}
	m.forget(id)
}

// reopen restarts the store, which forgets the pending holds, but for the one in doubt.
func (m *model) reopen(inDoubt string) {
	if m.Stats().EvictedBytes > 0 {
		m.seen["evicted"]++
	}
	m.restart()
	m.setQuotas()
	m.sweep()
	// The mark of a prefetch lasts only on an entry that is ready.
	maps.DeleteFunc(m.kept, func(key content.Key, _ bool) bool {
		shot, _ := m.Snapshot(key)
		return shot.State != Ready || inDoubt != "" && !shot.Prefetched
	})
	maps.DeleteFunc(m.holds, func(id string, _ Hold) bool { return m.leases[id] == nil && id != inDoubt })
}

func (m *model) check() {
	m.requireAccounted()
	m.checkQuotas()
	for i, stats := range m.Stats().Disks {
		require.LessOrEqual(m.t, stats.UsedBytes, m.disks[i].capacity, "capacity is kept")
	}
	require.ElementsMatch(m.t, slices.Collect(maps.Values(m.holds)), m.Holds(), "no hold is lost or leaked")
	require.Len(m.t, uniqueNames(m.list(holdsDir)), len(m.leases), "each granted hold has a record")

	for id, lease := range m.leases {
		require.DirExists(m.t, lease.ViewDir)
		for i, e := range lease.Entries {
			if m.isDamaged(e) {
				require.FileExists(m.t, e.Path, "a damaged entry stays under its hold")
				continue
			}
			requireWhole(m.t, m.holds[id].Revision.Items[i].Entry, e.Path)
			shot, _ := m.Snapshot(e.Key)
			require.Contains(m.t, shot.Jobs, m.holds[id].Job)
		}
	}
	for _, key := range m.Keys() {
		shot, _ := m.Snapshot(key)
		require.Equal(m.t, shot.Held, shot.EvictionTime.IsZero())
		_, kept := m.kept[key]
		require.Equal(m.t, kept, shot.Prefetched, "no prefetch is lost or leaked")
		require.Equal(m.t, shot.Held, len(shot.Jobs) > 0 || kept)
		for _, job := range shot.Jobs {
			require.True(m.t, m.wants(job, shot.Entry), "%v has a reference that no hold explains", job)
		}
		if shot.State == Ready {
			if path := m.entries.byKey[key].ready.readyPath(dataName); !m.isDamaged(Leased{Path: path}) {
				requireWhole(m.t, shot.Entry, path)
			}
		}
	}
}

func (m *model) wants(job content.Job, e content.Entry) bool {
	for _, h := range m.holds {
		for _, item := range h.Revision.Items {
			if h.Job == job && (item.Key == e.Key || item.DigestKey != "" && item.DigestKey == e.DigestKey) {
				return true
			}
		}
	}
	return false
}

func uniqueNames(paths []string) set[string] {
	names := set[string]{}
	for _, path := range paths {
		names[path[len(path)-len(holdName("")+recordSuffix):]] = true
	}
	return names
}

// drain checks that nothing outlasts its holds and their retention.
func (m *model) drain() {
	for id := range m.holds {
		require.NoError(m.t, m.Release(id))
	}
	for key := range m.kept {
		m.CancelPrefetch(key)
	}
	m.pass(time.Hour)
	for _, item := range m.items { // What fits a quota starts once the other pods have ended.
		m.get(inNamespace("tenant 1", holdOf("last", item)))
		require.NoError(m.t, m.Release("last"))
	}
	m.pass(2 * time.Hour)
	m.settle()
	require.Empty(m.t, m.accounts.sums)
	for _, area := range topDirs {
		require.Empty(m.t, m.list(area))
	}
	require.Empty(m.t, m.entries.byKey, "no failure or demand is remembered either")
	require.Empty(m.t, m.Store.holds.pins)
	for _, d := range m.disks {
		require.Empty(m.t, d.queues)
	}
}
