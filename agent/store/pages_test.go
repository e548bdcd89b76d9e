package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
)

// pageRoom is a capacity that takes this many pages beside a few listings.
func pageRoom(count int64) int64 { return count*mib + mib/2 }

// paged holds an on-demand entry, far larger than any disk, as the hold "table".
func (n *node) paged() content.Key {
	n.t.Helper()
	const name = "table"
	item := content.Item{Name: name, Entry: content.Entry{Key: content.KeyOf(name), Kind: content.Directory, Size: 1 << 50, OnDemand: true}}
	_, err := n.try(holdOf(name, item), func(_ context.Context, _ content.Entry, staging *Staging) error {
		return os.WriteFile(staging.DataPath(), []byte(name), 0o600)
	})
	require.NoError(n.t, err)
	return item.Key
}

func pageData(number int64) []byte { return bytes.Repeat([]byte{byte(number)}, pages.Size) }

func (n *node) put(key content.Key, numbers ...int64) {
	n.t.Helper()
	for _, number := range numbers {
		n.ahead.Add(int64(time.Second))
		require.Eventually(n.t, func() bool { return n.Pages(key).Put(number, pageData(number)) }, patience, time.Millisecond)
	}
	n.settle()
}

func (n *node) cachedPages(key content.Key) (numbers []int64) {
	for number := range int64(20) {
		if n.Pages(key).Has(number) {
			numbers = append(numbers, number)
		}
	}
	return numbers
}

func TestPagesGoLeastRecentlyUsedFirstEvenWhileOpen(t *testing.T) {
	n := newNode(t, pageRoom(3))
	key := n.paged()
	n.put(key, 1, 2, 3)
	n.ahead.Add(1)
	open := n.Pages(key).Open(2)
	n.ahead.Add(1)
	n.Pages(key).Open(1).Close(nil)
	n.put(key, 4, 5)
	assert.Equal(t, []int64{1, 4, 5}, n.cachedPages(key))
	data := make([]byte, pages.Size)
	_, err := unix.Pread(open.FD, data, 0)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(pageData(2), data))
	open.Close(nil)

	snapshot, _ := n.Snapshot(key)
	assert.InDelta(t, 3*mib, snapshot.DiskBytes, float64(overhead))
	assert.Equal(t, 5*mib, snapshot.FetchedBytes)
	assert.InDelta(t, 2*mib, n.Stats().EvictedBytes, float64(kib))

	used := n.Stats().Disks[0].UsedBytes
	n.restart()
	assert.Equal(t, used, n.Stats().Disks[0].UsedBytes)
	assert.Equal(t, key, n.paged(), "pages do not count against the fingerprint")
	n.put(key, 6)
	assert.Equal(t, []int64{4, 5, 6}, n.cachedPages(key))
}

func TestPagesAndUnusedEntriesShareOneEvictionOrder(t *testing.T) {
	n := newNode(t, pageRoom(4))
	key := n.paged()
	n.put(key, 1)
	n.ahead.Add(int64(time.Second))
	unused := n.cache(file("unused", mib))
	n.put(key, 2, 3, 4)
	assert.Equal(t, []int64{2, 3, 4}, n.cachedPages(key))
	assert.FileExists(t, unused.Path)
	n.put(key, 5)
	assert.Equal(t, []int64{2, 3, 4, 5}, n.cachedPages(key))
	assert.NoFileExists(t, unused.Path)

	n.get(holdOf("eager", file("eager", 2*mib)))
	assert.Equal(t, []int64{4, 5}, n.cachedPages(key))
	n.get(holdOf("more", file("more", 2*mib)))
	assert.False(t, n.Pages(key).Put(6, pageData(6)), "entries in use leave no room")
}

func TestAPageTakesNoRoomFromAPrefetch(t *testing.T) {
	n := newNode(t, pageRoom(1))
	require.NoError(t, n.prefetch(file("kept", mib), n.write))
	assert.False(t, n.Pages(n.paged()).Put(1, pageData(1)))
}

func TestABusyReaderStrandsNoPod(t *testing.T) {
	n := newNode(t, pageRoom(8))
	key := n.paged()
	var stop atomic.Bool
	var next atomic.Int64
	var readers sync.WaitGroup
	for range 4 {
		readers.Go(func() {
			for data := pageData(0); !stop.Load(); {
				n.Pages(key).Put(next.Add(1), data)
			}
		})
	}
	for range 3 {
		enough := next.Load() + 12
		n.until(func() bool { return next.Load() > enough })
		n.Purge(n.cache(file("eager", 6*mib)).Key)
	}
	stop.Store(true)
	readers.Wait()

	require.NoError(t, n.Release("table"))
	n.Purge(key)
	n.settle()
	assert.Zero(t, n.Stats().Disks[0].UsedBytes, "every page's charge has gone with it")
	assert.Zero(t, sizeOf(t.Context(), n.disks[0].path(entriesDir)).Bytes/mib)
}

func TestALoweredCapacityEvictsPages(t *testing.T) {
	n := newNode(t, pageRoom(4))
	key := n.paged()
	n.put(key, 1, 2, 3, 4)
	n.config.Disks[0].Capacity = amount.Bytes(pageRoom(2))
	n.restart()
	n.pass(time.Second)
	assert.Equal(t, []int64{3, 4}, n.cachedPages(key))
}

func TestAPageTakesNoRoomFromWhatAFillLinksFrom(t *testing.T) {
	n := newNode(t, pageRoom(1))
	key := n.paged()
	n.cache(version("v1", mib))
	_, err := n.try(holdOf("h", version("v2", 100*kib)), func(ctx context.Context, e content.Entry, staging *Staging) error {
		_, _, ok := staging.Predecessor()
		assert.True(t, ok)
		assert.False(t, n.Pages(key).Put(1, pageData(1)))
		assert.NoError(t, ctx.Err())
		return n.write(ctx, e, staging)
	})
	require.NoError(t, err)
	n.put(key, 1)
}

func TestPagesAreReadWhileTheStoreIsLocked(t *testing.T) {
	n := newNode(t, pageRoom(4))
	key := n.paged()
	n.put(key, 1, 2, 3)
	n.restart() // so that the first read of each page checks it
	require.NoError(t, os.Truncate(n.pagePath(3), 1))

	n.disks[0].admitting.Lock()
	defer n.disks[0].admitting.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	read := make(chan struct{})
	go func() {
		defer close(read)
		cached := n.Pages(key)
		listing, err := cached.Listing()
		assert.NoError(t, errors.Join(err, listing.Close()))
		cached.Prime(1)
		for _, checked := range []bool{true, false} {
			page := cached.Open(1)
			assert.Equal(t, checked, bytes.Equal(pageData(1), page.Data))
			page.Close(nil)
		}
		cached.Open(2).Close(io.ErrUnexpectedEOF)
		assert.Nil(t, cached.Open(3))
		assert.Equal(t, []int64{1}, n.cachedPages(key))
	}()
	select {
	case <-read:
	case <-time.After(patience):
		t.Fatal("a read waits for a lock of the store")
	}
}

func (n *node) pagePath(number int64) string {
	paths, err := filepath.Glob(fmt.Sprintf("%s/%s/%x-*", n.list(entriesDir)[0], pagesDir, number))
	require.NoError(n.t, err)
	require.Len(n.t, paths, 1)
	return paths[0]
}

func TestAHandleFollowsItsEntryToANewCopy(t *testing.T) {
	n := newNode(t, pageRoom(4))
	key := n.paged()
	cached := n.Pages(key)
	n.put(key, 1)
	files, _ := n.Files(key)
	n.Quarantine(files, errors.New("the listing has rotted"))
	assert.Nil(t, cached.Open(1))
	assert.False(t, cached.Put(2, pageData(2)))
	_, err := cached.Listing()
	assert.ErrorContains(t, err, "has lost the item's listing")

	n.paged()
	assert.False(t, cached.Has(1))
	assert.True(t, cached.Put(2, pageData(2)))
	require.NoError(t, n.Release("table"))
	n.Purge(key)
	n.settle()
	assert.Zero(t, n.Stats().Disks[0].UsedBytes)
}

func TestVerifyDropsPagesThatHaveRotted(t *testing.T) {
	n := newNode(t, pageRoom(4))
	key := n.paged()
	n.put(key, 1, 2, 3)
	require.NoError(t, os.WriteFile(n.pagePath(1), pageData(9), 0o600))
	unreadable, before := n.pagePath(3), n.Stats().Disks[0].UsedBytes
	dropped, err := n.Pages(key).Verify(t.Context(), func(path string) ([]byte, error) {
		if path == unreadable {
			return nil, unix.EIO
		}
		return os.ReadFile(path)
	})
	require.NoError(t, err)
	assert.Equal(t, 2, dropped)
	assert.Equal(t, []int64{2}, n.cachedPages(key))
	assert.InDelta(t, before-2*mib, n.Stats().Disks[0].UsedBytes, float64(kib))
}

func TestAPageWaitsOnlyBrieflyForASlowDeletion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		resume := make(chan struct{})
		disks := []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(pageRoom(1))}}
		n := openNode(t, Config{Disks: disks, beforeWrite: func(step string) {
			if step == "delete" {
				<-resume
			}
		}})
		key := n.paged()
		n.cache(file("unused", mib))
		start := time.Now()
		assert.False(t, n.Pages(key).Put(1, pageData(1)))
		assert.Equal(t, pageWait, time.Since(start))
		close(resume)
		assert.True(t, n.Pages(key).Put(1, pageData(1)))
	})
}

func TestAPageCostsNoMoreAmongManyEntries(t *testing.T) {
	n := openNode(t, Config{Disks: ampleDisks(tmpfs(t, "size=16m"))})
	cached, number := n.Pages(n.paged()), int64(0)
	allocations := func() float64 {
		return testing.AllocsPerRun(50, func() {
			number++
			require.True(t, cached.Put(number, []byte("data")))
			n.settle()
		})
	}
	alone := allocations()
	for i := range 200 {
		item := itemOf(content.Directory, fmt.Sprint(i), mib)
		item.OnDemand = true
		_, err := n.try(holdOf(item.Name, item), func(_ context.Context, _ content.Entry, staging *Staging) error {
			return os.WriteFile(staging.DataPath(), nil, 0o600)
		})
		require.NoError(t, err)
	}
	assert.Less(t, allocations(), alone+20)
}
