package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// smallNode has the default minFree, on a filesystem of 16 MiB with 1,000 inodes.
func smallNode(t *testing.T) (n *node, dir string) {
	dir = tmpfs(t, "size=16m,nr_inodes=1000")
	return openNode(t, Config{Disks: ampleDisks(dir), MinFree: amount.Percent(17)}), dir
}

func statfs(t *testing.T, dir string) (stat unix.Statfs_t) {
	require.NoError(t, unix.Statfs(dir, &stat))
	return stat
}

// leaveFree has another program write until this many percent of the filesystem are free.
func leaveFree(t *testing.T, dir string, percent uint64) {
	require.NoError(t, os.RemoveAll(dir+"/other"))
	stat := statfs(t, dir)
	require.NoError(t, os.WriteFile(dir+"/other", make([]byte, (stat.Bavail-stat.Blocks*percent/100)*uint64(stat.Bsize)), 0o600))
}

// emptyFiles is a fill that makes count files, and reserves them as it goes.
func emptyFiles(count int64) writer {
	return func(_ context.Context, _ content.Entry, staging *Staging) error {
		err := os.MkdirAll(staging.DataPath(), 0o755)
		for i := int64(1); i <= count && err == nil; i++ {
			if err = staging.ReserveInodes(i); err == nil {
				err = os.WriteFile(fmt.Sprint(staging.DataPath(), "/", i), nil, 0o600)
			}
		}
		return err
	}
}

func (n *node) sweepUntilSettled() {
	for range 3 {
		n.sweep()
		n.settle()
	}
}

func TestATenthOfTheInodesStayFree(t *testing.T) {
	n, dir := smallNode(t)
	first, second := itemOf(content.Archive, "first", kib), itemOf(content.Archive, "second", kib)
	_, err := n.try(holdOf("first", first), emptyFiles(500))
	require.NoError(t, err)
	n.restart()

	err = n.fails(holdOf("second", second), func(ctx context.Context, e content.Entry, staging *Staging) error {
		defer func() { assert.GreaterOrEqual(t, statfs(t, dir).Ffree, uint64(100)) }()
		return emptyFiles(420)(ctx, e, staging)
	}, fault.NoSpace)
	assert.ErrorContains(t, err, "inodes free of which 100 must stay free")
	_ = n.fails(holdOf("second", second), failWith(errors.New("it is known not to fit")), fault.NoSpace)

	require.NoError(t, n.Release("first"))
	_, err = n.try(holdOf("second", second), emptyFiles(420))
	require.NoError(t, err)
	assert.False(t, n.has(first))
}

func TestWithNoMinFreeAlmostAllInodesAreUsed(t *testing.T) {
	n := openNode(t, Config{Disks: ampleDisks(tmpfs(t, "size=16m,nr_inodes=1000"))})
	_, err := n.try(holdOf("pod", itemOf(content.Archive, "env", kib)), emptyFiles(950))
	require.NoError(t, err)
}

func TestUnusedEntriesGiveInodesToOtherWriters(t *testing.T) {
	n, dir := smallNode(t)
	item := itemOf(content.Archive, "env", kib)
	_, err := n.try(holdOf("pod", item), emptyFiles(500))
	require.NoError(t, errors.Join(err, n.Release("pod")))
	for i := 0; statfs(t, dir).Ffree > 105; i++ {
		require.NoError(t, os.WriteFile(fmt.Sprint(dir, "/", i), nil, 0o600))
	}
	n.sweepUntilSettled()
	assert.False(t, n.has(item))
}

func TestPagesLeaveInodesFree(t *testing.T) {
	n, dir := smallNode(t)
	key := n.paged()
	for number := range int64(1200) {
		require.True(t, n.Pages(key).Put(number, []byte("a tiny file")))
		require.GreaterOrEqual(t, statfs(t, dir).Ffree, uint64(100))
		n.settle() // tmpfs frees an inode only once it is closed
	}
}

func TestWhatNoPodNeedsGivesWayBeforeMinFree(t *testing.T) {
	n, dir := smallNode(t)
	unused, prefetched, awaited := file("unused", 20*kib), file("prefetched", 20*kib), file("awaited", 20*kib)
	n.cache(unused)
	require.NoError(t, n.prefetch(prefetched, n.write))
	g, _ := n.abandon(awaited)
	g.open()
	n.settle()
	leaveFree(t, dir, 20)
	n.sweepUntilSettled()
	assert.Len(t, n.list(entriesDir), 3)

	leaveFree(t, dir, 18)
	n.sweepUntilSettled()
	assert.False(t, n.has(unused))
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(n.shot(prefetched).Err))
	assert.Equal(t, Ready, n.shot(awaited).State)
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(n.prefetch(file("another", kib), n.write)), "it would be evicted at once")
	n.get(holdOf("pod", file("wanted", 100*kib)))

	leaveFree(t, dir, 16)
	n.sweepUntilSettled()
	assert.False(t, n.has(awaited))
}

func TestDownloadStopsWhenOthersTakeItsReservedRoom(t *testing.T) {
	n, dir := smallNode(t)
	written, unwritten := holdOf("written", file("written", 3*mib)), holdOf("unwritten", file("unwritten", 3*mib))
	g := newGate()
	n.begin(written, g.after(n.write))
	<-g.arrived
	ended := make(chan error)
	go func() {
		_, err := n.try(unwritten, g.after(failWith(nil)))
		ended <- err
	}()
	<-g.arrived
	leaveFree(t, dir, 16)
	for range 3 {
		n.sweep()
		n.until(func() bool { return !n.allocator.busyLocked() })
	}
	g.open()
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(<-ended))
	n.get(written)
}

func TestListingsTakeLittleOfMinFree(t *testing.T) {
	n, dir := smallNode(t)
	leaveFree(t, dir, 17)
	var err error
	started := 0
	for ; err == nil; started++ {
		item := itemOf(content.Directory, fmt.Sprint(started), 1<<40)
		item.OnDemand = true
		_, err = n.try(holdOf(item.Name, item), func(_ context.Context, _ content.Entry, staging *Staging) error {
			if err := staging.Reserve(50 * kib); err != nil {
				return err
			}
			return os.WriteFile(staging.DataPath(), make([]byte, 50*kib), 0o600)
		})
	}
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(err))
	assert.Greater(t, started, 1, "a pod with a small listing starts though there is no room")
	stat := statfs(t, dir)
	assert.Greater(t, 100*stat.Bavail, 15*stat.Blocks)
}
