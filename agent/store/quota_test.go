package store

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/store/room"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func (n *node) tenant(namespace string) room.Tenant { return n.Usage().Tenants[namespace] }

func TestOnlyTheNamespaceAtItsQuotaWaits(t *testing.T) {
	n := newNode(t, 4*mib)
	n.SetQuota("default", "25%")
	first, second := file("first", 600*kib), file("second", 600*kib)
	n.get(holdOf("first", first))
	err := n.fails(holdOf("second", second), n.write, fault.QuotaExceeded)
	assert.Regexp(t, `namespace "default" needs 632 KiB more of this node's cache, where its pods hold 6\d\d KiB of a quota of 1.0 MiB`, err)
	assert.EqualValues(t, 1, n.fetches.Load())

	n.get(inNamespace("other", holdOf("theirs", first, second)))
	_ = n.fails(holdOf("second", second), n.write, fault.QuotaExceeded)
	assert.Equal(t, []string{"default", "other"}, n.shot(first).Holders)
	assert.Equal(t, n.shot(first).DiskBytes+n.shot(second).DiskBytes, n.tenant("other").Pods, "a shared entry counts in full")

	n.SetQuota("default", "1Ki")
	n.get(holdOf("replica", first))
	n.SetQuota("default", "1Mi")
	require.NoError(t, n.Release("first"))
	require.NoError(t, n.Release("replica"))
	n.get(holdOf("second", second))
}

func TestAnArchiveThatOutgrowsAQuotaIsFetchedOnceAndServesOthers(t *testing.T) {
	n := newNode(t, 4*mib)
	n.SetQuota("default", "500Ki")
	archive := itemOf(content.Archive, "archive", kib)
	var tries atomic.Int64
	for range 2 {
		_ = n.fails(holdOf("h", archive), n.unpacking(700*kib, &tries), fault.QuotaExceeded)
	}
	assert.EqualValues(t, 1, tries.Load())
	n.requireAccounted()
	assert.Empty(t, n.Usage().Tenants)

	other, g := itemOf(content.Archive, "other", kib), newGate()
	late := func(ctx context.Context, e content.Entry, staging *Staging) error {
		<-g.opened
		return n.unpacking(700*kib, &tries)(ctx, e, staging)
	}
	n.begin(holdOf("h", other), late)
	n.begin(inNamespace("large", holdOf("theirs", other)), late)
	g.open()
	_, err := n.try(inNamespace("large", holdOf("theirs", other)), late)
	require.NoError(t, err)
	assert.EqualValues(t, 2, tries.Load())
	assert.Equal(t, []string{"large"}, n.shot(other).Holders)
}

func TestPagesAndPrefetchesGiveWayWithinAQuota(t *testing.T) {
	n := newNode(t, 20*mib)
	n.SetQuota("default", "4500Ki")
	table := n.paged()
	n.put(table, 0, 1, 2, 3, 4, 5)
	assert.Equal(t, []int64{2, 3, 4, 5}, n.cachedPages(table))

	model := file("model", 2*mib)
	require.NoError(t, n.prefetch(model, n.write))
	assert.Equal(t, []int64{4, 5}, n.cachedPages(table))
	assert.Equal(t, fault.QuotaExceeded, fault.ReasonOf(n.prefetch(file("more", 3*mib), n.write)))

	n.get(holdOf("pod", file("input", 4*mib)))
	assert.Empty(t, n.cachedPages(table))
	assert.False(t, n.Pages(table).Put(9, pageData(9)))
	assert.True(t, n.shot(model).OverQuota)
	assert.Equal(t, Ready, n.shot(model).State, "it stays while the disk has room")

	require.NoError(t, n.Release("pod"))
	require.NoError(t, n.prefetch(model, n.write))
	n.put(table, 6, 7)
	n.SetQuota("default", "1Mi")
	n.pass(time.Second)
	assert.Empty(t, n.cachedPages(table))
	assert.Zero(t, n.tenant("default").Prefetches)
}

func TestAScanDoesNotFlushAnotherNamespacesModel(t *testing.T) {
	n := newNode(t, 4*mib)
	model := file("model", 1500*kib)
	n.get(inNamespace("serving", holdOf("model", model)))
	require.NoError(t, n.Release("model"))
	n.restart()
	n.cache(model) // That does not make it the scanner's.
	for i := range 20 {
		n.cache(file(fmt.Sprint(i), 500*kib))
		n.sweep()
	}
	table := n.paged()
	n.put(table, 0, 1, 2, 3, 4)
	for i := range 8 {
		_ = n.prefetch(file(fmt.Sprint("prefetch ", i), 500*kib), n.write)
	}
	assert.True(t, n.has(model))
	assert.Equal(t, n.shot(model).DiskBytes, n.tenant("serving").Stored)
}

func TestMaxRetention(t *testing.T) {
	n := newNode(t, 4*mib)
	earlier, later := file("earlier", kib), file("later", kib)
	n.cache(earlier)
	n.config.MaxRetention = time.Minute
	n.restart()
	n.cache(later)
	n.pass(50 * time.Second)
	assert.Len(t, n.Keys(), 2)
	n.pass(10 * time.Second)
	assert.Empty(t, n.Keys())
}

func TestRoomIsWhatNoPodHolds(t *testing.T) {
	n := newNode(t, 4*mib, 2*mib)
	held := file("held", 3*mib)
	n.get(holdOf("pod", held))
	n.cache(file("unused", mib))
	require.NoError(t, n.prefetch(file("prefetched", 500*kib), n.write))
	n.settle()
	usage := n.Usage()
	assert.Equal(t, 6*mib-n.shot(held).DiskBytes, usage.RoomBytes)
	assert.Equal(t, 2*mib, usage.LargestRoomBytes)
	assert.Equal(t, usage.UsedBytes, n.tenant("default").Stored)
}

func TestTwoPodsNeverEachGetHalfOfWhatTheyNeed(t *testing.T) {
	n := newNode(t, 4*mib)
	n.SetQuota("default", "1Mi")
	volume := func(name, other string) Hold {
		h := holdOf(name, file(name, 400*kib))
		h.Alongside = map[content.Key]int64{content.KeyOf(other): 400 * kib}
		return h
	}
	n.get(volume("a", "b"))
	_ = n.fails(volume("c", "d"), n.write, fault.QuotaExceeded)
	n.get(volume("b", "a"))
}

func TestWhatFailsTakesNoQuotaFromAPrefetch(t *testing.T) {
	n := newNode(t, mib)
	n.SetQuota("default", "900Ki")
	n.get(inNamespace("other", holdOf("theirs", file("theirs", 400*kib))))
	require.Error(t, n.prefetch(file("bad", 500*kib), failWith(fault.New(fault.ChecksumMismatch, "injected"))))
	model := file("model", 450*kib)
	require.NoError(t, n.prefetch(model, n.write))
	_ = n.fails(holdOf("large", file("large", 800*kib)), n.write, fault.NoSpace)
	assert.False(t, n.shot(model).OverQuota)
}
