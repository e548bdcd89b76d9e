package ondemand_test

import (
	"bytes"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/test/need"
)

// needResend is for tests that kill the agent under a read, which an older kernel then fails with EINTR.
func needResend(t *testing.T) { need.Linux(t, 6, 9) }

func TestRandomReadsMatchTheSourceUnderEvictionAndRestarts(t *testing.T) {
	needResend(t)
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
	data := n.serve(4 * mib)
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
	needResend(t)
	n := newNode(t)
	data := n.serve(8 * mib)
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

func TestAMountOfANewerFormatGivesEIO(t *testing.T) {
	n := newNode(t)
	data := n.serve(4 * mib)
	path := n.publish("a.1", "table")
	n.requireRead(path, data, 0, 100)
	n.waitHolds(n.keeper, 1)
	dialKeeper := func() (conn *net.UnixConn) {
		require.Eventually(t, func() bool {
			conn, _ = net.DialUnix("unixpacket", nil, &net.UnixAddr{Name: n.config.Dir + "/keeper/keeper.sock"})
			return conn != nil
		}, deadline, 10*time.Millisecond)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}

	// The test takes the mount from one keeper, and gives it to the next as a newer agent would.
	message, rights := make([]byte, 4096), make([]byte, 64)
	size, rightsSize, _, _, err := dialKeeper().ReadMsgUnix(message, rights)
	require.NoError(t, err)
	kill(n.agent)
	kill(n.keeper)
	n.startKeeper()
	_, _, err = dialKeeper().WriteMsgUnix(bytes.Replace(message[:size], []byte(`"format":1`), []byte(`"format":2`), 1), rights[:rightsSize], nil)
	require.NoError(t, err)
	n.startAgent()

	_, err = readAt(path, 2*mib, 100)
	require.ErrorIs(t, err, unix.EIO)
	n.requireRead(n.publish("a.2", "table"), data, 2*mib, 100)
}

func TestAnAbortedMountEndsItsFetchesAndServesNoNewPod(t *testing.T) {
	n := newNode(t, func(config *agentConfig) { config.Patience = time.Hour })
	data := n.serve(mib)
	path := n.publish("a.1", "table")
	gate := n.origin.Hold("table", 1)
	var reader sync.WaitGroup
	reader.Go(func() {
		_, err := readAt(path, 0, 100)
		assert.Error(t, err)
	})
	<-gate.Reached()
	require.NoError(t, unix.Unmount(path, unix.MNT_FORCE|unix.MNT_DETACH))
	reader.Wait()
	n.waitCalls("(*origin).fetch(", 0)
	require.Eventually(t, func() bool {
		points, _ := filepath.Glob(n.config.Dir + "/keeper/mounts/*")
		return len(points) == 0
	}, deadline, 10*time.Millisecond)
	gate.Release()
	n.requireRead(n.publish("a.2", "table"), data, 0, 100)
}
