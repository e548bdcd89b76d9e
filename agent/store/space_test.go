package store

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// unpacking is a fill that asks for total in steps, as an archive does.
func (n *node) unpacking(total int64, tries *atomic.Int64) writer {
	return func(ctx context.Context, e content.Entry, staging *Staging) error {
		tries.Add(1)
		for asked := int64(0); asked <= total; asked += total / 20 {
			if err := staging.Reserve(asked); err != nil {
				return err
			}
		}
		e.Size = total
		return n.write(ctx, e, staging)
	}
}

func TestEvictsLeastRecentlyUsedAndNeverAHit(t *testing.T) {
	n := newNode(t, mib)
	held, hit, newer, older := file("held", 200*kib), file("hit", 200*kib), file("newer", 200*kib), file("older", 200*kib)
	n.get(holdOf("held", held))
	for _, item := range []content.Item{hit, newer, older, newer} {
		n.cache(item)
	}
	n.restart()
	fresh := file("fresh", 200*kib)
	n.get(holdOf("h", fresh, hit))
	assert.ElementsMatch(t, []content.Key{held.Key, hit.Key, newer.Key, fresh.Key}, n.Keys())
	n.requireAccounted()
}

func TestEvictionOrderSpansDisks(t *testing.T) {
	n := newNode(t, mib, mib/2)
	var keys []content.Key
	for i := range 9 {
		keys = append(keys, n.cache(file(fmt.Sprint(i), 400*kib)).Key)
		assert.ElementsMatch(t, keys[max(len(keys)-3, 0):], n.Keys())
	}
}

func TestReservesAllOrNothing(t *testing.T) {
	n := newNode(t, mib)
	unused := file("unused", 100*kib)
	n.cache(unused)
	n.get(holdOf("first", file("first", 500*kib)))
	h := holdOf("second", file("a", 300*kib), file("b", 300*kib))
	err := n.fails(h, n.write, fault.NoSpace)
	assert.ErrorContains(t, err, "no room for 664 KiB")
	assert.ErrorContains(t, err, "cache.disks")
	assert.True(t, n.has(unused), "an eviction that does not help")
	assert.Len(t, n.Holds(), 1)
	assert.EqualValues(t, 2, n.fetches.Load())

	require.NoError(t, n.Release("first"))
	n.get(h)
}

func TestWhatCanNeverFit(t *testing.T) {
	n := newNode(t, mib, mib/2)
	err := n.fails(holdOf("sum", file("a", 600*kib), file("b", 600*kib)), n.write, fault.NoSpace)
	assert.ErrorContains(t, err, "no room for 1.2 MiB")
	assert.ErrorContains(t, err, "has 0 B in use of a capacity of 1.0 MiB")

	huge := file("huge", 2*mib)
	err = n.fails(holdOf("huge", file("small", kib), huge), n.write, fault.TooLarge)
	assert.ErrorContains(t, err, "huge: it needs at least 2.0 MiB")
	assert.Equal(t, Failed, n.shot(huge).State)
	assert.Zero(t, n.fetches.Load())
}

func TestSpreadsByRoomAndPacksWhenItMust(t *testing.T) {
	n := newNode(t, mib, mib)
	onDisk := map[string]int{}
	for i := range 6 {
		item := file(fmt.Sprint(i), 100*kib)
		n.cache(item)
		onDisk[n.shot(item).Disk]++
	}
	assert.Equal(t, 3, onDisk[n.disks[0].Name])

	// Only 3+3 and 2+2+2 fit, which the disk with the most room at each step does not give.
	var items []content.Item
	for i, share := range []int64{3, 3, 2, 2, 2} {
		items = append(items, file(fmt.Sprint("part", i), share*170*kib-overhead))
	}
	lease := n.get(holdOf("h", items...))
	assert.Contains(t, lease.ViewDir, n.shot(items[4]).Disk)
	n.requireAccounted()
}

func TestArchiveIsNotFetchedAgainOnlyToFail(t *testing.T) {
	n := newNode(t, mib)
	n.get(holdOf("other", file("other", 500*kib)))
	var tries atomic.Int64
	h := holdOf("h", itemOf(content.Archive, "archive", 10*kib))
	for range 3 {
		_ = n.fails(h, n.unpacking(800*kib, &tries), fault.NoSpace)
		assert.Len(t, n.Holds(), 1)
	}
	assert.EqualValues(t, 1, tries.Load())
	require.NoError(t, n.Release("other"))
	_, err := n.try(h, n.unpacking(800*kib, &tries))
	require.NoError(t, err)

	bomb := holdOf("h", itemOf(content.Archive, "bomb", 10*kib))
	for range 2 {
		_ = n.fails(bomb, n.unpacking(10*mib, &tries), fault.TooLarge)
		n.pass(lastContentBackOff)
	}
	assert.EqualValues(t, 3, tries.Load())
}

func TestArchiveMovesToADiskThatFitsIt(t *testing.T) {
	n := newNode(t, 2*mib, mib/2)
	n.cache(file("filler", 1800*kib))
	archive := itemOf(content.Archive, "archive", 10*kib)
	var tries atomic.Int64
	_, err := n.try(holdOf("h", archive), n.unpacking(mib, &tries))
	require.NoError(t, err)
	assert.EqualValues(t, 2, tries.Load())
	assert.Equal(t, n.disks[0].Name, n.shot(archive).Disk)
	n.requireAccounted()
}

func TestOfTwoGrowingArchivesOneWins(t *testing.T) {
	n := newNode(t, mib)
	var halfway, done sync.WaitGroup
	halfway.Add(2)
	reasons := make([]fault.Reason, 2)
	for i := range reasons {
		done.Go(func() {
			_, err := n.try(holdOf(fmt.Sprint(i), itemOf(content.Archive, fmt.Sprint(i), kib)), func(ctx context.Context, e content.Entry, staging *Staging) error {
				assert.NoError(t, staging.Reserve(450*kib))
				halfway.Done()
				halfway.Wait()
				e.Size = 900 * kib
				return n.write(ctx, e, staging)
			})
			reasons[i] = fault.ReasonOf(err)
		})
	}
	done.Wait()
	assert.ElementsMatch(t, []fault.Reason{"", fault.NoSpace}, reasons)
}

// Whichever archive loses, each try gets further than the last, so all of them are served in the end.
func TestGrowingArchivesDoNotStopEachOtherForEver(t *testing.T) {
	n := newNode(t, mib)
	var tries atomic.Int64
	var pods sync.WaitGroup
	for i := range 4 {
		pods.Go(func() {
			h := holdOf(fmt.Sprint(i), itemOf(content.Archive, fmt.Sprint(i), kib))
			assert.Eventually(t, func() bool {
				_, err := n.try(h, n.unpacking(400*kib, &tries))
				return err == nil
			}, patience, time.Millisecond)
			assert.NoError(t, n.Release(h.ID))
		})
	}
	pods.Wait()
	n.requireAccounted()
}

func version(name string, size int64) content.Item {
	item := itemOf(content.Directory, name, size)
	item.Lineage = content.KeyOf("lineage")
	return item
}

func TestPredecessorIsTheNewestWholeVersion(t *testing.T) {
	n := newNode(t, 2*mib, 2*mib)
	n.cache(version("v1", 100*kib))
	second := n.cache(version("v2", 100*kib))
	require.NoError(t, os.Remove(n.cache(version("v3", 100*kib)).Path+"/a"))
	n.restart()
	_, err := n.try(holdOf("h", version("v4", 100*kib)), func(ctx context.Context, e content.Entry, staging *Staging) error {
		data, meta, ok := staging.Predecessor()
		assert.True(t, ok)
		assert.Equal(t, second.Path, data)
		n.Purge(second.Key)
		assert.True(t, n.has(version("v2", 0)))
		assert.DirExists(t, meta)
		return n.write(ctx, e, staging)
	})
	require.NoError(t, err)
	assert.False(t, n.has(version("v2", 0)))
}

func TestOtherEntriesGoBeforeThePreviousVersion(t *testing.T) {
	n := newNode(t, mib, mib/2)
	previous, other := version("v1", 550*kib), file("other", 400*kib)
	n.get(holdOf("occupant", file("occupant", 600*kib)))
	n.get(holdOf("second disk", file("second disk", 400*kib)))
	require.NoError(t, n.Release("occupant"))
	n.cache(previous)
	n.cache(other)
	require.NoError(t, n.Release("second disk"))
	n.Purge(content.KeyOf("second disk"))
	n.settle()
	next := version("v2", 300*kib)
	n.get(holdOf("h", next))
	assert.ElementsMatch(t, []content.Key{previous.Key, next.Key}, n.Keys())
	assert.Equal(t, n.shot(previous).Disk, n.shot(next).Disk)
}

func TestPredecessorGivesWayBeforeNoSpace(t *testing.T) {
	n := newNode(t, mib)
	n.cache(version("v1", 600*kib))
	var offered []bool
	_, err := n.try(holdOf("h", version("v2", 100*kib)), func(ctx context.Context, e content.Entry, staging *Staging) error {
		_, _, ok := staging.Predecessor()
		offered, e.Size = append(offered, ok), 600*kib
		return n.write(ctx, e, staging)
	})
	require.NoError(t, err)
	assert.Equal(t, []bool{true, false}, offered)
	n.requireAccounted()
}

func TestHardLinksCountOnce(t *testing.T) {
	n := newNode(t, mib)
	item := itemOf(content.Archive, "links", 200*kib)
	_, err := n.try(holdOf("h", item), func(ctx context.Context, e content.Entry, staging *Staging) error {
		err := n.write(ctx, e, staging)
		for i := range 2 * fewFiles {
			assert.NoError(t, os.Link(staging.DataPath()+"/a", fmt.Sprint(staging.DataPath(), "/link", i)))
		}
		return err
	})
	require.NoError(t, err)
	assert.InDelta(t, 200*kib, n.shot(item).DiskBytes, float64(overhead))
}

func TestAcquireDuringAnEvictionGetsAWholeEntry(t *testing.T) {
	for _, stalled := range []string{"move to trash", "delete"} {
		var armed atomic.Bool
		reached, resume := make(chan struct{}), make(chan struct{})
		n := openNode(t, Config{Disks: ampleDisks(t.TempDir()), beforeWrite: func(step string) {
			if step == stalled && armed.CompareAndSwap(true, false) {
				close(reached)
				<-resume
			}
		}})
		item := itemOf(content.Archive, "env", 30*kib)
		old := n.cache(item)
		armed.Store(true)
		n.Purge(item.Key)
		<-reached

		lease, err := n.Acquire(t.Context(), holdOf("late", item), writer(n.write).fill)
		close(resume)
		require.NoError(t, err)
		n.settle()
		assert.NoDirExists(t, old.Path)
		requireWhole(t, item.Entry, lease.Entries[0].Path)
	}
}

func TestOneTenantsFailedPrefetchDoesNotStopAnothers(t *testing.T) {
	n := newNode(t, mib)
	item := file("model", kib)
	denied := fault.New(fault.AccessDenied, "no")
	require.ErrorIs(t, n.Prefetch(t.Context(), item.Entry, "revoked", 0, failWith(denied).fill), denied)
	require.NoError(t, n.Prefetch(t.Context(), item.Entry, "other", 0, writer(n.write).fill))
}
