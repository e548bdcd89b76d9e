package ondemand_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestRandomReadsMatchTheSourceUnderEvictionAndRestarts(t *testing.T) {
	const size, readers, lives, readsPerLife = 80*mib + 4321, 6, 4, 60
	n := newNode(t, func(config *agentConfig) { config.Capacity = size / 10 })
	data := n.serve(size)
	path := n.publish("pod", "table")

	var reads atomic.Int64
	var stop atomic.Bool
	var group sync.WaitGroup
	for seed := range uint64(readers) {
		group.Go(func() {
			random := rand.New(rand.NewPCG(seed, 7))
			for !stop.Load() {
				// Half of the reads go to a part that fits the cache.
				offset, length := random.IntN([]int{4 * mib, size}[random.IntN(2)]), 1+random.IntN(1<<random.IntN(23))
				got, err := readWith([]int{0, unix.O_DIRECT}[random.IntN(2)], path, int64(offset), length)
				assert.NoError(t, err, "seed %d", seed)
				assert.True(t, bytes.Equal(data[offset:min(offset+length, size)], got), "seed %d: %d bytes at %d are wrong", seed, length, offset)
				reads.Add(1)
			}
		})
	}
	defer group.Wait()
	defer stop.Store(true)
	for life := range lives {
		if life > 0 {
			n.restartAgent()
		}
		enough := reads.Load() + readsPerLife
		require.Eventually(t, func() bool {
			state := n.call(command{})
			assert.LessOrEqual(t, state.Stats.Disks[0].UsedBytes, n.config.Capacity)
			return reads.Load() > enough && state.Stats.EvictedBytes > 0 && state.Metrics["jobcache_read_cache_bytes_total"] > 0
		}, deadline, 10*time.Millisecond)
	}
}

func TestPagesOutlastARebootUnlessTheyAreTorn(t *testing.T) {
	n := newNode(t)
	data := n.serve(4*mib)
	n.requireRead(n.publish("pod", "table"), data, 0, len(data))
	pages := n.waitPages(4)
	kill(n.agent)
	kill(n.keeper)
	require.NoError(t, unix.Unmount(n.volume("pod").Target, unix.MNT_DETACH))
	require.NoError(t, os.Truncate(pages[1], mib/2))
	require.NoError(t, os.WriteFile(pages[3], make([]byte, mib), 0))

	n.origin.ResetCounts()
	n.locked(func() { n.down = true })
	n.startKeeper()
	n.startAgent()
	path := n.publish("pod", "table")
	n.requireRead(path, data, 0, mib)
	assert.Zero(t, n.origin.Sent("table"))

	n.locked(func() { n.down = false })
	require.NoError(t, os.Truncate(pages[0], 4096), "a page that has been checked already")
	n.requireRead(path, data, 0, len(data))
	assert.EqualValues(t, 3*mib, n.origin.Sent("table").Bytes)
}

func TestAMountLivesWhileTheAgentOrAnyKeeperDoes(t *testing.T) {
	n := newNode(t)
	data := n.serve(8*mib)
	path := n.publish("a.1", "table")
	// The kernel asks about a mount's first close. Later that would hold up the children that we fork while no agent is there.
	n.requireRead(path, data, 7*mib, 100)

	// The agent gives a new keeper what the dead one held.
	n.waitHolds(n.keeper, 1)
	kill(n.keeper)
	n.startKeeper()
	n.waitHolds(n.keeper, 1)

	// An upgrade, with a read under way: the keeper is told to go before its successor is up, and no agent is there.
	gate := n.origin.Hold("table", 1)
	var reader sync.WaitGroup
	reader.Go(func() { n.requireRead(path, data, 0, 100) })
	<-gate.Reached()
	kill(n.agent)
	gate.Release()
	old := n.keeper
	require.NoError(t, old.Process.Signal(syscall.SIGTERM))
	n.startKeeper()
	require.NoError(t, old.Wait())
	n.startAgent()
	reader.Wait()

	// With both dead the mount is too, but its pod can go, and the next gets a new one.
	kill(n.agent)
	kill(n.keeper)
	_, err := readAt(path, 2*mib, 100)
	require.ErrorIs(t, err, unix.ENOTCONN)
	n.startAgent()
	n.requireRead(n.publish("a.2", "table"), data, 2*mib, 100)
	n.unpublish("a.1")
}
