package store

import (
	"bytes"
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

const (
	kib = int64(1) << 10
	mib = int64(1) << 20
	// overhead is the bytes of entryOverhead.
	overhead = 32 * kib
	// patience bounds a wait that should end at once.
	patience = 30 * time.Second
)

var errAbandoned error = fault.New(fault.Abandoned, "the pod is gone")

// writer is a FillFunc with no Result.
type writer func(context.Context, content.Entry, *Staging) error

func (w writer) fill(ctx context.Context, e content.Entry, staging *Staging) (Result, error) {
	return Result{}, w(ctx, e, staging)
}

// node is a store on real directories, with a clock that the test moves.
type node struct {
	*Store
	t      testing.TB
	config Config
	ahead  atomic.Int64
	// fetches counts the runs of write.
	fetches  atomic.Int64
	sweeping sync.Mutex
}

func newNode(t testing.TB, capacities ...int64) *node {
	var config Config
	for _, capacity := range capacities {
		config.Disks = append(config.Disks, Disk{Path: t.TempDir(), Capacity: amount.Bytes(capacity)})
	}
	return openNode(t, config)
}

func openNode(t testing.TB, config Config) *node {
	n := &node{t: t, config: config}
	n.config.now = func() time.Time { return time.Unix(1_800_000_000, n.ahead.Load()) }
	n.open()
	t.Cleanup(func() { require.NoError(t, n.Close()) })
	return n
}

func (n *node) open() {
	var err error
	n.Store, err = Open(n.config)
	require.NoError(n.t, err)
}

func (n *node) restart() {
	require.NoError(n.t, n.Close())
	n.open()
}

func (n *node) sweep() {
	n.sweeping.Lock()
	defer n.sweeping.Unlock()
	_ = n.whileOpen(n.Store.sweep)
}

// pass moves the clock, and keeps house.
func (n *node) pass(d time.Duration) {
	n.ahead.Add(int64(d))
	n.sweep()
}

// until waits for a condition, which it checks under the store's mutex.
func (n *node) until(condition func() bool) {
	n.t.Helper()
	deadline := time.Now().Add(patience)
	for {
		n.mu.Lock()
		met := condition()
		n.mu.Unlock()
		if met {
			return
		}
		require.True(n.t, time.Now().Before(deadline), "the condition was never met")
		time.Sleep(100 * time.Microsecond)
	}
}

func (n *node) idleLocked() bool {
	for _, d := range n.disks {
		if d.workers > 0 {
			return false
		}
	}
	return n.allocator.deleting == 0
}

// settle waits for all background work.
func (n *node) settle() {
	n.t.Helper()
	n.until(n.idleLocked)
}

func (n *node) try(h Hold, fill writer) (*Lease, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return n.Acquire(ctx, h, fill.fill)
}

func (n *node) prefetch(item content.Item, fill writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return n.Prefetch(ctx, item.Entry, "default", 5*time.Minute, fill.fill)
}

func (n *node) get(h Hold) *Lease {
	n.t.Helper()
	lease, err := n.try(h, n.write)
	require.NoError(n.t, err)
	for i, item := range h.Revision.Items {
		requireWhole(n.t, item.Entry, lease.Entries[i].Path)
	}
	return lease
}

// cache leaves an item on the disk, unused.
func (n *node) cache(item content.Item) Leased {
	n.t.Helper()
	lease := n.get(holdOf("passing", item))
	require.NoError(n.t, n.Release("passing"))
	n.ahead.Add(int64(time.Second))
	return lease.Entries[0]
}

// begin leaves a hold pending, as a caller does whose deadline passes.
func (n *node) begin(h Hold, fill writer) {
	n.t.Helper()
	n.until(func() bool { return !n.allocator.busyLocked() })
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, err := n.Acquire(ctx, h, fill.fill)
	require.ErrorIs(n.t, err, context.Canceled)
}

func (n *node) fails(h Hold, fill writer, reason fault.Reason) error {
	n.t.Helper()
	_, err := n.try(h, fill)
	require.Equal(n.t, reason, fault.ReasonOf(err), "%v", err)
	return err
}

func (n *node) shot(item content.Item) Snapshot {
	n.t.Helper()
	shot, ok := n.Snapshot(item.Key)
	require.True(n.t, ok, "%s has no snapshot", item.Name)
	return shot
}

func (n *node) has(item content.Item) bool {
	_, ok := n.Snapshot(item.Key)
	return ok
}

// list returns the paths in one of our directories, on every disk.
func (n *node) list(area string) []string {
	var paths []string
	for _, d := range n.config.Disks {
		found, err := filepath.Glob(filepath.Join(d.Path, rootName, area, "*"))
		require.NoError(n.t, err)
		paths = append(paths, found...)
	}
	return paths
}

// requireAccounted compares each disk's figure with the blocks that are there.
func (n *node) requireAccounted() {
	n.t.Helper()
	n.settle()
	for i, stats := range n.Stats().Disks {
		var blocks int64
		for _, area := range []string{entriesDir, stagingDir, packedDir, trashDir} {
			top := n.disks[i].path(area)
			require.NoError(n.t, filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
				if err == nil && path != top {
					blocks += info.Sys().(*syscall.Stat_t).Blocks * 512
				}
				return err
			}))
		}
		require.Equal(n.t, blocks, stats.UsedBytes, "disk %d", i)
		require.Equal(n.t, max(n.disks[i].capacity-blocks, 0), stats.AvailableBytes, "disk %d", i)
	}
}

func itemOf(kind content.Kind, name string, size int64) content.Item {
	return content.Item{Name: name, Entry: content.Entry{Key: content.KeyOf(name), Kind: kind, URI: "https://example.org/" + name, Size: size}}
}

func file(name string, size int64) content.Item { return itemOf(content.File, name, size) }

func holdOf(id string, items ...content.Item) Hold {
	return Hold{
		ID: id, Job: content.Job{ID: id, Namespace: "default", Kind: "Job", Name: id},
		Revision: content.Revision{ID: "r1", Items: items, Retention: time.Hour},
	}
}

func inNamespace(namespace string, h Hold) Hold {
	h.Job.Namespace = namespace
	return h
}

// filesOf gives an entry's bytes by path. Entries of one digest have the same.
func filesOf(e content.Entry) map[string][]byte {
	seed := e.Key
	if e.DigestKey != "" {
		seed = e.DigestKey
	}
	data := bytes.Repeat([]byte(seed), int(e.Size)/len(seed)+1)[:e.Size]
	if e.Kind == content.File {
		return map[string][]byte{"": data}
	}
	return map[string][]byte{"/a": data[:len(data)/2], "/sub/b": data[len(data)/2:]}
}

func (n *node) write(_ context.Context, e content.Entry, staging *Staging) error {
	n.fetches.Add(1)
	if err := staging.Reserve(e.Size); err != nil {
		return err
	}
	for name, data := range filesOf(e) {
		path := staging.DataPath() + name
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(path, data, 0o755); err != nil {
			return err
		}
		staging.Fetched(int64(len(data)))
	}
	return nil
}

func requireWhole(t testing.TB, e content.Entry, path string) {
	t.Helper()
	for name, want := range filesOf(e) {
		got, err := os.ReadFile(path + name)
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got), "%s has wrong bytes", path+name)
	}
}

func failWith(err error) writer {
	return func(context.Context, content.Entry, *Staging) error { return err }
}

// gate holds fills after they have written their data.
type gate struct {
	arrived chan *Staging
	opened  chan struct{}
	open    func()
}

func newGate() *gate {
	g := &gate{arrived: make(chan *Staging, 100), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	return g
}

func (g *gate) after(fill writer) writer {
	return func(ctx context.Context, e content.Entry, staging *Staging) error {
		if err := fill(ctx, e, staging); err != nil {
			return err
		}
		g.arrived <- staging
		select {
		case <-g.opened:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
