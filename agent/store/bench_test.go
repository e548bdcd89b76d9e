package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/need"
)

// populate writes entries as commits would, without their flushes, and grants a node's worth of holds.
func populate(b *testing.B, dir string, count int) (*node, []content.Item) {
	n := openNode(b, Config{Disks: []Disk{{Path: dir, Capacity: amount.Bytes(10 << 30)}}})
	items := make([]content.Item, count)
	for i := range items {
		items[i] = file(fmt.Sprint(i), kib)
		path := n.disks[0].path(entriesDir, newName(items[i].Key))
		require.NoError(b, errors.Join(os.MkdirAll(path+"/"+metaDir, 0o700), os.WriteFile(path+"/"+dataName, filesOf(items[i].Entry)[""], 0o600)))
		found, err := survey(context.Background(), path)
		require.NoError(b, err)
		data, err := json.Marshal((&fill{store: n.Store, spec: items[i].Entry}).footprintOf(Result{}, found, n.config.now()))
		require.NoError(b, err)
		require.NoError(b, os.WriteFile(path+"/"+footprintFile, data, 0o600))
	}
	n.restart()
	for i := range 110 {
		n.get(holdOf(fmt.Sprint("pod", i), items[i:i+5]...))
	}
	require.Zero(b, n.fetches.Load())
	return n, items
}

func benchmarkRestart(b *testing.B, dir string, whileDown func()) {
	n, items := populate(b, dir, 10_000)
	for b.Loop() {
		b.StopTimer()
		require.NoError(b, errors.Join(n.Release("first"), n.Close()))
		whileDown()
		b.StartTimer()
		n.open()
		require.True(b, n.get(holdOf("first", items[5000])).Entries[0].Hit)
	}
}

// BenchmarkRestart times Open with 10,000 entries and 110 holds, until the first warm Acquire has returned.
func BenchmarkRestart(b *testing.B) {
	b.Run("warm", func(b *testing.B) { benchmarkRestart(b, b.TempDir(), func() {}) })
	// Mounting a filesystem anew empties its caches, and no others.
	b.Run("cold", func(b *testing.B) {
		need.Root(b)
		image, dir := b.TempDir()+"/image", b.TempDir()
		run := func(program string, args ...string) {
			output, err := exec.Command(need.Program(b, program), args...).CombinedOutput()
			require.NoError(b, err, "%s", output)
		}
		run("mkfs.ext4", "-q", "-Elazy_itable_init=0,lazy_journal_init=0", image, "1G")
		run("mount", "-o", "loop", image, dir)
		b.Cleanup(func() { require.NoError(b, unix.Unmount(dir, unix.MNT_DETACH)) })
		benchmarkRestart(b, dir, func() {
			require.NoError(b, unix.Unmount(dir, 0))
			backing, err := os.Open(image)
			require.NoError(b, err)
			require.NoError(b, errors.Join(backing.Sync(), unix.Fadvise(int(backing.Fd()), 0, 0, unix.FADV_DONTNEED), backing.Close()))
			run("mount", "-o", "loop", image, dir)
		})
	})
}

// BenchmarkAcquireRelease times a warm hold of one entry, its record and view included.
func BenchmarkAcquireRelease(b *testing.B) {
	for _, count := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(count, " entries"), func(b *testing.B) {
			n, items := populate(b, b.TempDir(), count)
			n.verifyAll(context.Background())
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				_, err := n.Acquire(context.Background(), holdOf("h", items[i%count]), writer(n.write).fill)
				require.NoError(b, errors.Join(err, n.Release("h")))
			}
		})
	}
}

// BenchmarkMissInAFullCache times a hold of one entry that has to evict, its fill and flushes included.
func BenchmarkMissInAFullCache(b *testing.B) {
	for _, count := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(count, " entries"), func(b *testing.B) {
			n, _ := populate(b, b.TempDir(), count)
			n.config.Disks[0].Capacity = amount.Bytes(n.Stats().Disks[0].UsedBytes)
			n.restart()
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				n.cache(file(fmt.Sprint("new", i), kib))
			}
			require.Positive(b, n.Stats().EvictedBytes)
		})
	}
}

// BenchmarkManyMissesAtOnce times pods that each ask for 125 new entries at the same moment, so most fills must queue.
func BenchmarkManyMissesAtOnce(b *testing.B) {
	for _, pods := range []int{8, 80} {
		b.Run(fmt.Sprint(pods, " pods"), func(b *testing.B) {
			for b.Loop() {
				n := openNode(b, Config{Disks: []Disk{{Path: b.TempDir(), Capacity: amount.Bytes(10 << 30)}}})
				ctx, stop := context.WithCancel(context.Background())
				go func() { _ = n.Run(ctx) }()
				var acquiring errgroup.Group
				for pod := range pods {
					items := make([]content.Item, 125)
					for i := range items {
						items[i] = file(fmt.Sprint("new", pod, "-", i), kib)
					}
					acquiring.Go(func() error {
						_, err := n.Acquire(ctx, holdOf(fmt.Sprint("pod", pod), items...), writer(n.write).fill)
						return err
					})
				}
				require.NoError(b, acquiring.Wait())
				stop()
			}
		})
	}
}
