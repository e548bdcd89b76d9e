package ondemand_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
)

// stream is serve for a Streaming item, with a sha256 if that is set.
func (n *node) stream(size int, digestOf []byte) []byte {
	data := n.serve(size)
	n.setStreaming(digestOf)
	return data
}

func (n *node) setStreaming(digestOf []byte) {
	n.locked(func() {
		it := n.items["table"]
		it.OnDemand, it.Streaming = false, true
		if digestOf != nil {
			it.SHA256 = fmt.Sprintf("%x", sha256.Sum256(digestOf))
		}
		n.items["table"] = it
	})
}

func (n *node) waitWhole() {
	n.t.Helper()
	require.Eventually(n.t, func() bool {
		whole, _ := filepath.Glob(n.config.Dir + "/disk/*/entries/*")
		return len(whole) == 1
	}, deadline, 10*time.Millisecond)
	n.waitCalls("(*Store).Await", 0)
}

// reader is a process that reads a whole file.
type reader struct {
	*exec.Cmd
	got bytes.Buffer
}

func (n *node) startReader(path string) *reader {
	r := &reader{Cmd: exec.Command("cat", path)}
	r.Stdout = &r.got
	require.NoError(n.t, r.Start())
	return r
}

func (n *node) requireOutput(r *reader, want []byte) {
	n.t.Helper()
	require.NoError(n.t, r.Wait())
	require.True(n.t, bytes.Equal(want, r.got.Bytes()))
}

func isFUSE(t *testing.T, path string) bool {
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(path, &stat))
	return stat.Type == unix.FUSE_SUPER_MAGIC
}

// hasPassthrough reports whether the kernel is one that should.
func hasPassthrough(t *testing.T) bool {
	symbols, err := os.ReadFile("/proc/kallsyms")
	require.NoError(t, err)
	return bytes.Contains(symbols, []byte("fuse_passthrough_open"))
}

func TestAStreamedFileIsReadAsItComesAndEndsAsAPlainOne(t *testing.T) {
	n := newNode(t)
	data := n.stream(40*mib+7, nil)
	gate := n.origin.HoldFrom("table", 36*mib)
	path := n.publish("first", "table")
	assert.True(t, isFUSE(t, path))
	n.requireRead(path, data, mib, 100)
	assert.Less(t, n.call(command{}).Stats.Disks[0].AvailableBytes, n.config.Capacity-40*mib, "all of it is reserved")

	whole := n.startReader(path)
	<-gate.Reached()
	gate.Release()
	n.requireOutput(whole, data)
	n.waitWhole()
	later := n.publish("second", "table")
	assert.False(t, isFUSE(t, later))
	n.requireOutput(n.startReader(later), data)
	assert.Less(t, n.origin.Sent("table").Bytes, int64(41*mib))
}

func TestStreamedReadsRideThroughARestart(t *testing.T) {
	n := newNode(t)
	data := n.stream(20*mib, nil)
	gate := n.origin.Hold("table", 6*mib)
	path := n.publish("pod", "table")
	// This file is open before the restart, so the next agent must not give another open of it passthrough.
	early, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(early)
	waiting := n.startReader(path)
	require.Eventually(t, func() bool { return n.call(command{Function: "(*Progress).Open"}).Calls > 0 }, deadline, 10*time.Millisecond)
	n.restartAgent()
	gate.Release()
	n.requireOutput(waiting, data)
	n.waitWhole()
	n.requireOutput(n.startReader(path), data)

	mapped, err := unix.Mmap(early, 0, len(data), unix.PROT_READ, unix.MAP_SHARED)
	require.NoError(t, err)
	assert.True(t, slices.Equal(data, mapped))
	require.NoError(t, unix.Munmap(mapped))
}

func TestAStreamedFileWithADigestIsReadOnceItIsVerified(t *testing.T) {
	n := newNode(t)
	data := n.stream(20*mib, noise(1, 20*mib))
	gate := n.origin.Hold("table", 19*mib)
	path := n.publish("pod", "table")
	<-gate.Reached()

	killed := n.startReader(path)
	require.Eventually(t, func() bool { return n.call(command{Function: "(*Progress).Open"}).Calls > 0 }, deadline, 10*time.Millisecond)
	require.NoError(t, killed.Process.Kill())
	require.Error(t, killed.Wait(), "a reader that waits can be killed")
	assert.Zero(t, killed.got.Len())

	gate.Release()
	n.requireOutput(n.startReader(path), data)
}

func TestAWholeStreamedFileIsReadWithoutTheAgent(t *testing.T) {
	n := newNode(t)
	data := n.stream(20*mib, nil)
	gate := n.origin.Hold("table", mib)
	path := n.publish("pod", "table")
	gate.Release()
	n.waitWhole()
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	n.waitHolds(n.keeper, 1)
	if hasPassthrough(t) {
		kill(n.agent)
	}
	got := make([]byte, len(data))
	_, err = unix.Pread(fd, got, 0)
	// The next agent must not inherit it. Without passthrough, it would wait for its own answer as it closed it.
	require.NoError(t, errors.Join(err, unix.Close(fd)))
	assert.True(t, bytes.Equal(data, got))

	kill(n.agent)
	n.startAgent()
	n.requireOutput(n.startReader(path), data)
}

func TestStreamedBytesThatCannotBeHadFailTheRead(t *testing.T) {
	for reason, spoil := range map[fault.Reason]func(*node){
		fault.SourceChanged:    func(n *node) { n.origin.Put("table", noise(2, 20*mib)) },
		fault.ChecksumMismatch: nil,
	} {
		t.Run(string(reason), func(t *testing.T) {
			n := newNode(t)
			var digestOf []byte
			if spoil == nil {
				digestOf, spoil = []byte("other bytes"), func(*node) {}
			}
			n.stream(20*mib, digestOf)
			gate := n.origin.Hold("table", mib)
			path := n.publish("pod", "table")
			spoil(n)
			gate.Release()
			got, err := readAt(path, 19*mib, 100)
			require.ErrorIs(t, err, unix.EIO)
			assert.Empty(t, got)
			assert.Contains(t, n.waitTold("pod", reason), `item "data"`)
		})
	}
}

func TestAStreamOutlivesItsPod(t *testing.T) {
	n := newNode(t)
	data := n.stream(20*mib, nil)
	gate := n.origin.Hold("table", mib)
	n.publish("brief", "table")
	n.unpublish("brief")
	gate.Release()
	n.waitWhole()
	n.origin.Down()
	n.requireOutput(n.startReader(n.publish("next", "table")), data)
}

func TestOnlyAPodThatHasReadRejectedBytesLosesItsMount(t *testing.T) {
	n := newNode(t)
	data := n.stream(40*mib, nil)
	gate := n.origin.HoldFrom("table", 36*mib)
	reader, idle := n.publish("team.reader", "table"), n.publish("other.idle", "table")
	n.requireRead(reader, data, 0, 100)
	n.call(command{Reject: n.items["table"].Key})
	assert.Contains(t, n.waitTold("team.reader", v1alpha1.ReasonCacheDamaged), "replace the pod")
	next := n.publish("team.next", "table")
	gate.Release()
	n.waitWhole()
	_, err := readAt(reader, mib, 100)
	require.ErrorIs(t, err, unix.EIO)
	n.requireOutput(n.startReader(idle), data)
	n.requireOutput(n.startReader(next), data)
}

func TestAReaderDoesNotWaitForAStoredChecksumButIsToldOfAMismatch(t *testing.T) {
	n := newNode(t)
	data := n.stream(40*mib, nil)
	n.locked(func() { n.items["table"].blobs[0].Checksum = "crc32c:00000000" })
	gate := n.origin.HoldFrom("table", 36*mib)
	path := n.publish("reader", "table")
	n.requireRead(path, data, 0, 100)
	gate.Release()
	assert.Contains(t, n.waitTold("reader", v1alpha1.ReasonCacheDamaged), "crc32c")
	_, err := readAt(path, 8*mib, 100)
	require.ErrorIs(t, err, unix.EIO)
}

func TestAStreamedReadDoesNotWaitForEverForARepair(t *testing.T) {
	n := newNode(t, func(c *agentConfig) { c.Patience = 100 * time.Millisecond })
	n.stream(20*mib, nil)
	gate := n.origin.Hold("table", mib)
	path := n.publish("pod", "table")
	gate.Release()
	n.waitWhole()
	n.call(command{Withhold: n.items["table"].Key})
	_, err := readAt(path, 0, 100)
	require.ErrorIs(t, err, unix.EIO)
}

func TestWithNoFUSEAStreamedItemActsAsEager(t *testing.T) {
	n := newNode(t, func(c *agentConfig) { c.NoFUSE = true })
	data := n.stream(20*mib, nil)
	n.origin.SetRate(20 * mib)
	path := n.publish("pod", "table")
	assert.False(t, isFUSE(t, path))
	n.requireOutput(n.startReader(path), data)
}
