package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestOpenRefusesWrongConfiguration(t *testing.T) {
	dir := t.TempDir()
	for want, disks := range map[string][]Disk{
		"is empty":      nil,
		"not absolute":  {{Path: "cache", Capacity: amount.Bytes(mib)}},
		"capacity of 0": {{Path: dir}},
		"twice":         {{Path: dir, Capacity: amount.Bytes(mib)}, {Path: dir + "/", Capacity: amount.Bytes(mib)}},
	} {
		_, err := Open(Config{Disks: disks})
		assert.ErrorContains(t, err, want)
	}
	_, err := Open(newNode(t, mib).config)
	assert.ErrorIs(t, err, errDiskTaken)
}

func TestColdThenWarm(t *testing.T) {
	n := newNode(t, 10*mib)
	jar, env := file("jar", 10*kib), itemOf(content.Archive, "env", 20*kib)
	alias := jar
	alias.Name = "alias"
	first := holdOf("../odd id\n", jar, env, alias)
	cold := n.get(first)
	assert.Equal(t, Leased{Path: cold.Entries[2].Path, Key: jar.Key, Size: jar.Size}, cold.Entries[0])
	for path, mode := range map[string]os.FileMode{cold.ViewDir: 0o755, n.disks[0].root: 0o700} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, mode, info.Mode().Perm())
	}
	link := filepath.Join(cold.ViewDir, "jar")
	require.NoError(t, os.Link(cold.Entries[0].Path, link))
	assert.Equal(t, cold, n.get(first))
	assert.FileExists(t, link)

	warm := n.get(holdOf("second", jar))
	assert.True(t, warm.Entries[0].Hit)
	assert.NotEqual(t, cold.ViewDir, warm.ViewDir)
	assert.EqualValues(t, 2, n.fetches.Load())
	assert.Equal(t, jar.Size, n.shot(jar).FetchedBytes)
	n.requireAccounted()

	for range 2 {
		require.NoError(t, n.Release(first.ID))
	}
	assert.NoDirExists(t, cold.ViewDir)
	assert.Len(t, n.list(holdsDir), 1)
}

func TestBadKeysNeverReachAPath(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", kib)
	item.Key = "../../outside"
	_ = n.fails(holdOf("h", item), n.write, fault.InvalidSpec)
	assert.Empty(t, n.Holds())
}

func TestUnknownSizeAndDigestSurviveARestart(t *testing.T) {
	n := newNode(t, mib)
	for _, kind := range []content.Kind{content.File, content.Directory, content.Archive} {
		h := holdOf(string(kind), itemOf(kind, string(kind), content.UnknownSize))
		_, err := n.Acquire(t.Context(), h, func(ctx context.Context, e content.Entry, staging *Staging) (Result, error) {
			e.Size = 5000
			err := errors.Join(n.write(ctx, e, staging), os.WriteFile(staging.ScratchDir()+"/x", nil, 0o600))
			return Result{Size: 5000, Digest: "blake3:abc"}, err
		})
		require.NoError(t, err)
		n.restart()
		lease, err := n.try(h, failWith(errors.New("not to be run")))
		require.NoError(t, err)
		assert.EqualValues(t, 5000, lease.Entries[0].Size)
		assert.Equal(t, kind != content.Directory, lease.Entries[0].Digest == "blake3:abc")
		assert.NoDirExists(t, filepath.Join(lease.Entries[0].Path, "..", scratchDir))
	}
}

func TestShortFileIsNeverCommitted(t *testing.T) {
	n := newNode(t, mib)
	err := n.fails(holdOf("h", file("a", 2*kib)), func(_ context.Context, _ content.Entry, staging *Staging) error {
		return os.WriteFile(staging.DataPath(), []byte("short"), 0o600)
	}, fault.Internal)
	assert.ErrorContains(t, err, "5 bytes, not 2048")
	assert.Empty(t, n.list(entriesDir))
}

func TestReferencesCountJobs(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", kib)
	podOne, podTwo, other := holdOf("job", item), holdOf("job", item), inNamespace("aaa", holdOf("job", item))
	podTwo.ID, other.ID = "two", "other"
	g := newGate()
	for _, h := range []Hold{podOne, podTwo, other} {
		n.begin(h, g.after(n.write))
	}
	assert.Equal(t, []content.Job{other.Job, podOne.Job}, n.shot(item).Jobs)
	assert.Equal(t, Fetching, n.shot(item).State)
	_, granted := n.Held(podOne.ID)
	assert.False(t, granted)
	g.open()
	assert.False(t, n.get(podOne).Entries[0].Hit)
	assert.EqualValues(t, 1, n.fetches.Load())

	for id, left := range []int{2, 1, 0} {
		require.NoError(t, n.Release([]string{podOne.ID, podTwo.ID, other.ID}[id]))
		assert.Len(t, n.shot(item).Jobs, left)
	}
	assert.False(t, n.shot(item).Held)
}

func TestShortRetentionDoesNotCutALongerOne(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", kib)
	n.cache(item)
	due := n.shot(item).EvictionTime
	short := holdOf("short", item)
	short.Revision.Retention = time.Minute
	n.get(short)
	require.NoError(t, n.Release(short.ID))
	assert.Equal(t, due, n.shot(item).EvictionTime)

	n.get(short)
	n.restart()
	require.NoError(t, n.Release(short.ID))
	assert.Equal(t, due, n.shot(item).EvictionTime)
}

func TestLongestRetentionOfAStretchSurvivesRestarts(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", kib)
	long, short := holdOf("long", item), holdOf("short", item)
	short.Revision.Retention = time.Minute
	n.get(short)
	n.get(long)
	require.NoError(t, n.Release(long.ID))
	n.restart()
	require.NoError(t, n.Release(short.ID))
	due := n.config.now().Add(time.Hour)
	n.pass(59 * time.Minute)
	n.restart()
	assert.Equal(t, due, n.shot(item).EvictionTime)

	n.get(short)
	n.pass(time.Minute)
	require.NoError(t, n.Release(short.ID))
	n.pass(time.Minute - 1)
	size := n.shot(item).DiskBytes
	n.pass(1)
	assert.False(t, n.has(item))
	assert.Equal(t, size, n.Stats().EvictedBytes)
	n.requireAccounted()
	assert.Empty(t, n.list(entriesDir))
}

func TestPurgeWaitsForTheLastHold(t *testing.T) {
	n := newNode(t, mib)
	purged, spared := file("purged", kib), file("spared", kib)
	h := holdOf("h", purged, spared)
	n.get(h)
	n.Purge(purged.Key)
	n.Purge(spared.Key)
	n.CancelPurge(spared.Key)
	n.get(h)
	require.NoError(t, n.Release(h.ID))
	assert.Equal(t, []content.Key{spared.Key}, n.Keys())
	n.Purge(spared.Key)
	assert.Empty(t, n.Keys())
}

func TestMirrorsShareByDigestOnlyWhenReady(t *testing.T) {
	n := newNode(t, mib)
	mirror := func(name, namespace string) content.Item {
		item := file(name, kib)
		item.DigestKey, item.Namespace = content.KeyOf("digest"), namespace
		return item
	}
	n.cache(mirror("private", "other"))
	g := newGate()
	one, two := holdOf("one", mirror("one", "")), holdOf("two", mirror("two", ""))
	n.begin(one, g.after(n.write))
	n.begin(two, g.after(n.write))
	g.open()
	assert.Equal(t, content.KeyOf("one"), n.get(one).Entries[0].Key)
	assert.Equal(t, content.KeyOf("two"), n.get(two).Entries[0].Key)

	three := holdOf("three", mirror("three", ""))
	lease := n.get(three)
	assert.Contains(t, []content.Key{content.KeyOf("one"), content.KeyOf("two")}, lease.Entries[0].Key)
	assert.True(t, lease.Entries[0].Hit)
	n.restart()
	assert.Equal(t, lease, n.get(three))
	assert.EqualValues(t, 3, n.fetches.Load())
}

func TestAnotherRevisionKeepsSharedKeys(t *testing.T) {
	n := newNode(t, mib)
	shared, old, next := file("shared", kib), file("old", kib), file("new", kib)
	before := n.get(holdOf("h", shared, old))
	n.Purge(shared.Key)
	n.Purge(old.Key)
	after := n.get(holdOf("h", next, shared))
	assert.Equal(t, before.Entries[0], after.Entries[1])
	assert.NoDirExists(t, before.ViewDir)
	assert.False(t, n.has(old))
}

func TestReleaseWithNoRetentionEndsTheWaitAndTheFill(t *testing.T) {
	n := newNode(t, mib)
	h, g, lingering := holdOf("h", file("a", kib)), newGate(), make(chan struct{})
	h.Revision.Retention = 0
	ended := make(chan error)
	go func() {
		_, err := n.try(h, func(ctx context.Context, e content.Entry, staging *Staging) error {
			defer func() { <-lingering }()
			return g.after(n.write)(ctx, e, staging)
		})
		ended <- err
	}()
	<-g.arrived
	require.NoError(t, n.Release(h.ID))
	require.ErrorIs(t, <-ended, ErrReleased)

	// The cancelled fill has not returned yet.
	n.get(h)
	close(lingering)
	n.requireAccounted()
	assert.Empty(t, n.list(stagingDir))
	n.get(h)
}

func TestBackOff(t *testing.T) {
	for reason, waits := range map[fault.Reason][]time.Duration{
		fault.NotFound:   {2, 4, 8, 16, 30, 30},
		fault.BadArchive: {15, 30, 60, 120, 240, 480, 600, 600},
	} {
		n := newNode(t, mib)
		bad, good := file("bad", kib), file("good", kib)
		h := holdOf("h", good, bad)
		for _, wait := range waits {
			cause := fault.New(reason, "after %d", wait)
			err := n.fails(h, func(ctx context.Context, e content.Entry, staging *Staging) error {
				if e.Key == bad.Key {
					return cause
				}
				return n.write(ctx, e, staging)
			}, reason)
			require.Equal(t, &EntryError{Item: bad, Err: cause}, err)
			n.pass(wait*time.Second - 1)
			other := holdOf("other", bad)
			if reason.Is(fault.BadContent) {
				other = inNamespace("other", other)
			}
			require.ErrorIs(t, n.fails(other, n.write, reason), cause)
			n.pass(1)
		}
		n.requireAccounted()
		assert.Equal(t, Ready, n.shot(good).State)

		require.NoError(t, errors.Join(n.Release("h"), n.Release("other")))
		n.pass(failureLinger - 1)
		assert.Equal(t, Failed, n.shot(bad).State)
		n.pass(1)
		assert.False(t, n.has(bad))
		n.get(h)
	}
}

func TestOneTenantsFailureIsItsOwn(t *testing.T) {
	n := newNode(t, mib)
	item, g := file("a", kib), newGate()
	denied := func(ctx context.Context, e content.Entry, staging *Staging) error {
		_ = g.after(failWith(nil))(ctx, e, staging)
		return fault.New(fault.SourceChanged, "this tenant's Secret leads elsewhere")
	}
	n.begin(holdOf("denied", item), denied)
	waiter := inNamespace("other", holdOf("waiter", item))
	n.begin(waiter, n.write)
	g.open()
	n.settle()
	_ = n.fails(holdOf("neighbour", item), n.write, fault.SourceChanged)
	n.get(waiter)
}

func TestOnlyAPassingFailureLeavesBytesToResume(t *testing.T) {
	for cause, kept := range map[error]int{
		fault.New(fault.SourceUnavailable, "cut"): 1, errAbandoned: 1,
		fault.New(fault.ControllerUnavailable, "down"): 1, fault.New(fault.AccessDenied, "expired"): 1,
		fault.New(fault.SourceChanged, "replaced"): 0, errors.New("broken"): 0,
	} {
		n := newNode(t, mib)
		h := holdOf("h", file("a", 500*kib))
		_ = n.fails(h, func(_ context.Context, _ content.Entry, staging *Staging) error {
			return errors.Join(cause, os.WriteFile(staging.ScratchDir()+"/progress", make([]byte, 100*kib), 0o600))
		}, fault.ReasonOf(cause))
		n.requireAccounted()
		require.Len(t, n.list(stagingDir), kept)
		n.pass(firstBackOff)
		_, err := n.try(h, func(ctx context.Context, e content.Entry, staging *Staging) error {
			remains, _ := os.ReadDir(staging.ScratchDir())
			assert.Len(t, remains, kept)
			return n.write(ctx, e, staging)
		})
		require.NoError(t, err)
	}
}

func TestLargeFillsLeaveSlotsForSmallOnes(t *testing.T) {
	n := newNode(t, 100*mib)
	g := newGate()
	for i := range 10 {
		name := fmt.Sprint("large", i)
		n.begin(holdOf(name, file(name, content.UnknownSize)), g.after(failWith(nil)))
	}
	for range maxLargeFills + 1 {
		<-g.arrived
	}
	n.get(holdOf("small", file("small", kib)))
	assert.Empty(t, g.arrived)
}

func TestOneTenantsStalledFillsDoNotStopAnothers(t *testing.T) {
	n := newNode(t, 100*mib)
	g := newGate()
	for i := range 2 * maxFills {
		n.begin(holdOf(fmt.Sprint(i), file(fmt.Sprint(i), kib)), g.after(failWith(nil)))
	}
	for range maxFills + 1 {
		<-g.arrived
	}
	n.get(inNamespace("other", holdOf("other", file("a", kib), file("b", kib))))
	assert.Empty(t, g.arrived)
}

func TestChangedFollowsEverySnapshot(t *testing.T) {
	var mu sync.Mutex
	var n *node
	seen := map[content.Key]Snapshot{}
	n = openNode(t, Config{Disks: []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(mib)}}, Changed: func(key content.Key) {
		mu.Lock()
		defer mu.Unlock()
		seen[key], _ = n.Snapshot(key)
	}})
	item, g := file("a", kib), newGate()
	h := holdOf("h", item)
	for _, step := range []func(){
		func() { n.begin(h, g.after(n.write)); <-g.arrived; n.sweep() },
		func() { g.open(); n.settle() },
		func() { require.NoError(t, n.Release(h.ID)) },
		func() { n.pass(time.Hour) },
	} {
		step()
		want, _ := n.Snapshot(item.Key)
		mu.Lock()
		assert.Equal(t, want, seen[item.Key])
		mu.Unlock()
	}
}

func TestRunDropsOnlyHoldsWhoseAnchorIsGone(t *testing.T) {
	n := newNode(t, mib)
	dir := t.TempDir()
	require.NoError(t, os.Symlink("loop", dir+"/loop"))
	for id, anchor := range map[string]string{"alive": dir, "free": "", "unknown": dir + "/loop/pod", "gone": dir + "/pod"} {
		h := holdOf(id, file("a", kib))
		h.Anchor = anchor
		n.get(h)
	}
	n.restart()
	ended := make(chan error)
	go func() { ended <- n.Run(context.Background()) }()
	n.until(func() bool { return n.holds.byID["gone"] == nil })
	require.NoError(t, n.Close())
	require.NoError(t, <-ended)
	assert.Len(t, n.Holds(), 3)
	assert.Len(t, n.list(viewsDir), 3)
}

// Holders come and go while entries are purged and evicted under them.
func TestConcurrentUseAlwaysGetsWholeEntries(t *testing.T) {
	n := newNode(t, 400*kib, 300*kib)
	items := make([]content.Item, 10)
	for i := range items {
		items[i] = itemOf([]content.Kind{content.File, content.Archive}[i%2], fmt.Sprint(i), 60*kib)
	}
	t.Run("users", func(t *testing.T) {
		for user := range 6 {
			t.Run(fmt.Sprint(user), func(t *testing.T) {
				t.Parallel()
				var users sync.WaitGroup
				defer users.Wait()
				for round := range 30 {
					h := holdOf(fmt.Sprint(user), items[(user+round)%10], items[(user*round)%10])
					users.Go(func() { n.Purge(items[round%10].Key); n.sweep() })
					users.Go(func() { _, _ = n.try(holdOf("shared", items[round%10]), n.write) })
					users.Go(func() { assert.NoError(t, n.Release("shared")) })
					users.Go(func() { _ = n.prefetch(items[round%10], n.write); n.CancelPrefetch(items[round%10].Key) })
					lease, err := n.try(h, n.write)
					if fault.ReasonOf(err) == fault.NoSpace {
						continue
					}
					require.NoError(t, err)
					for i, item := range h.Revision.Items {
						requireWhole(t, item.Entry, lease.Entries[i].Path)
					}
					require.NoError(t, n.Release(h.ID))
				}
			})
		}
	})
	require.NoError(t, n.Release("shared"))
	n.requireAccounted()
	n.pass(2 * time.Hour)
	n.settle()
	for _, area := range topDirs {
		assert.Empty(t, n.list(area))
	}
	assert.Empty(t, n.entries.byKey)
	assert.Empty(t, n.holds.pins)
	assert.Empty(t, n.allocator.postponed)
}
