package store

import (
	"context"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// beginPrefetch leaves a prefetch running, and gives its result later.
func (n *node) beginPrefetch(item content.Item, fill writer) <-chan error {
	ended := make(chan error, 1)
	go func() { ended <- n.prefetch(item, fill) }()
	n.until(func() bool { return n.entries.byKey[item.Key] != nil && n.entries.byKey[item.Key].prefetch != nil })
	return ended
}

func TestPrefetchedEntryLastsUntilItIsCancelledAndItsRetention(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", kib)
	require.NoError(t, n.prefetch(item, n.write))
	n.restart()
	n.Purge(item.Key)
	n.pass(24 * time.Hour)
	shot := n.shot(item)
	assert.True(t, shot.Prefetched && shot.Held && shot.State == Ready)
	assert.Empty(t, shot.Jobs)
	assert.Zero(t, shot.EvictionTime)
	assert.Empty(t, append(n.list(viewsDir), n.list(holdsDir)...))

	n.CancelPurge(item.Key)
	n.CancelPrefetch(item.Key)
	n.restart()
	assert.False(t, n.shot(item).Prefetched)
	assert.Equal(t, n.config.now().Add(5*time.Minute), n.shot(item).EvictionTime)
}

func TestPrefetchAndAPodShareOneFill(t *testing.T) {
	n := newNode(t, mib)
	first, g := file("kept first", kib), newGate()
	ended := n.beginPrefetch(first, g.after(n.write))
	<-g.arrived
	n.begin(holdOf("joins", first), n.write)
	n.CancelPrefetch(first.Key)
	require.ErrorIs(t, <-ended, ErrReleased)

	second := file("held first", kib)
	require.Error(t, n.prefetch(second, failWith(fault.New(fault.AccessDenied, "no"))))
	n.begin(holdOf("leaves", second), g.after(n.write))
	ended = n.beginPrefetch(second, n.write)
	require.NoError(t, n.Release("leaves"))
	g.open()
	require.NoError(t, <-ended)
	n.get(holdOf("joins", first))
	assert.EqualValues(t, 2, n.fetches.Load())
}

func TestPrefetchedEntriesGoLastAndOnlyForAPod(t *testing.T) {
	n := newNode(t, mib, mib/2)
	older, newer, unused := file("older", 400*kib), file("newer", 400*kib), file("unused", 400*kib)
	for _, item := range []content.Item{older, newer} {
		require.NoError(t, n.prefetch(item, n.write))
		n.pass(time.Second)
	}
	n.cache(unused)
	first, second := file("first", 400*kib), file("second", 400*kib)
	n.get(holdOf("first", first))
	assert.ElementsMatch(t, []content.Key{older.Key, newer.Key, first.Key}, n.Keys())
	assert.Equal(t, Ready, n.shot(older).State)

	assert.Equal(t, fault.NoSpace, fault.ReasonOf(n.prefetch(unused, n.write)))
	_ = n.fails(holdOf("hopeless", file("hopeless", 800*kib), second, file("third", 400*kib)), n.write, fault.NoSpace)
	assert.Equal(t, Ready, n.shot(older).State, "an eviction that does not help")

	n.get(holdOf("second", second))
	assert.Equal(t, Ready, n.shot(newer).State)
	assert.True(t, n.shot(older).Prefetched)
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(n.shot(older).Err))

	require.NoError(t, n.Release("second"))
	n.pass(firstBackOff)
	require.NoError(t, n.prefetch(older, n.write))
	assert.False(t, n.has(second))
	n.requireAccounted()
}

func TestRunningPrefetchGivesWayToAGrowingArchive(t *testing.T) {
	n := newNode(t, mib)
	item, g := file("prefetched", 700*kib), newGate()
	ended := n.beginPrefetch(item, g.after(n.write))
	<-g.arrived
	var tries atomic.Int64
	_, err := n.try(holdOf("h", itemOf(content.Archive, "archive", kib)), n.unpacking(700*kib, &tries))
	require.NoError(t, err)
	assert.EqualValues(t, 1, tries.Load())
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(<-ended))
	n.requireAccounted()

	// The prefetch's back-off is not a pod's.
	require.NoError(t, n.Release("h"))
	n.get(holdOf("h", item))
}

func TestGrowingPrefetchTakesNoPrefetchedRoom(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", 700*kib)
	require.NoError(t, n.prefetch(item, n.write))
	var tries atomic.Int64
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(n.prefetch(itemOf(content.Archive, "archive", kib), n.unpacking(700*kib, &tries))))
	assert.Equal(t, Ready, n.shot(item).State)
	assert.EqualValues(t, 1, tries.Load())
}

// Its caller reacts to Changed, and would otherwise spin.
func TestRepeatedPrefetchChangesNothing(t *testing.T) {
	var changes atomic.Int64
	n := openNode(t, Config{Disks: []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(mib)}}, Changed: func(content.Key) { changes.Add(1) }})
	var counts []int64
	for range 2 {
		require.NoError(t, n.prefetch(file("a", 700*kib), n.write))
		require.Error(t, n.prefetch(file("no room", 700*kib), n.write))
		require.Error(t, n.prefetch(file("too large", 2*mib), n.write))
		n.CancelPrefetch(content.KeyOf("unknown"))
		n.settle()
		counts = append(counts, changes.Load())
	}
	assert.Equal(t, counts[0], counts[1])
}

func TestPrefetchFillsItsOwnKeyAndMendsDamage(t *testing.T) {
	n := newNode(t, mib)
	item, mirror := file("a", kib), file("mirror", kib)
	item.DigestKey, mirror.DigestKey = content.KeyOf("digest"), content.KeyOf("digest")
	n.cache(mirror)
	require.NoError(t, n.prefetch(item, n.write))
	require.NoError(t, os.Truncate(n.cache(item).Path, 1))
	require.NoError(t, n.prefetch(item, n.write))
	leased := n.get(holdOf("h", item)).Entries[0]
	assert.True(t, leased.Hit)
	assert.Equal(t, item.Key, leased.Key)
	assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(n.Prefetch(context.Background(), content.Entry{Key: "../a"}, "", 0, writer(n.write).fill)))
}
