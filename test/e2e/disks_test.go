//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// TestDisks gives one node two small filesystems, each with the capacity for two of the test's files, and a disk that is missing.
// Peers are turned off, which spares another test a reinstall.
func TestDisks(t *testing.T) {
	w := newWorld(t)
	const node, size, minFree = "n1", 10 * mib, 8 * mib
	diskA, diskB := w.AddDisk(t, node, "a", "64M"), w.AddDisk(t, node, "b", "64M")
	w.OnNode(t, node, `mkdir "$1/cache" "$2/cache"`, diskA, diskB)
	w.reinstall(sandbox.Values{"peers": sandbox.Values{"enabled": false}, "cache": sandbox.Values{"minFree": "8Mi", "disks": []sandbox.Values{
		{"path": diskA + "/cache", "capacity": "25MB"}, {"path": diskB + "/cache/", "capacity": "24Mi"}, {"path": "/mnt/absent", "capacity": "24Mi"},
	}}})
	nodeObject := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}
	w.WaitEvent(t, nodeObject, "/mnt/absent takes no new entries")
	w.OnNode(t, node, "test ! -e /mnt/absent")
	_, err := net.Dial("tcp", w.peerPort(node))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	here := sandbox.At(node)
	uri := func(i int) string { return w.origin.URL(strconv.Itoa(i)) }
	name := func(i int) string { return fmt.Sprintf("file-%d", i) }
	want := func(i int) string { return sum(noise(byte(i), size)) }
	for i := range 8 {
		w.jobCache(name(i), files(w.origin.Put(strconv.Itoa(i), noise(byte(i), size))+"#data"))
	}
	const read = "sha256sum </jobcache/data"
	cached := func(i int) bool {
		found, err := w.entries(t.Context(), node, uri(i))
		require.NoError(t, err)
		return len(found) > 0
	}
	pods := make([]*corev1.Pod, 4)
	entries := make([]*v1alpha1.CacheEntry, 4)

	// Beside held entries it would wait for room first, as nothing tells its size.
	step(t, "an archive that unpacks past the capacity is refused", func() {
		assert.Contains(t, w.refusesBomb(node, zeros(t, 1000, mib)), "cache.disks")
	})

	step(t, "entries spread by room", func() {
		for i := range pods {
			pods[i] = w.start(name(i), name(i), here)
		}
		for i := range pods {
			entries[i] = w.waitRefs(node, uri(i), 1)
		}
		assert.NotEqual(t, entries[0].Status.Disk, entries[1].Status.Disk)
		assert.NotEqual(t, entries[2].Status.Disk, entries[3].Status.Disk)
	})

	step(t, "a revision waits until all of it fits, and takes nothing meanwhile", func() {
		w.jobCache("pair", files(uri(4), uri(5)))
		pair := w.waiting("NoSpace", "pair", "pair", "sha256sum </jobcache/4; sha256sum </jobcache/5", here)
		w.Delete(t, pods[1])
		w.waitRefs(node, uri(1), 0)
		assert.Less(t, w.origin.Sent("4").Bytes+w.origin.Sent("5").Bytes, int64(1000))
		w.Delete(t, pods[0])
		assert.Equal(t, want(4)+want(5), w.output(pair))
		w.WaitGone(t, entries[0])
		w.WaitGone(t, entries[1])
		assert.Equal(t, want(2), w.Exec(t, pods[2], read))
	})

	step(t, "the least recently used goes first", func() {
		w.waitRefs(node, uri(4), 0)
		older := w.waitRefs(node, uri(5), 0)
		assert.Equal(t, want(4), w.run("again", name(4), read, here))
		w.waitRefs(node, uri(4), 0)
		assert.Equal(t, want(6), w.run(name(6), name(6), read, here))
		w.WaitGone(t, older)
		assert.True(t, cached(4))
		assert.InEpsilon(t, 3*size, w.Metrics(t, w.Agent(t, node))["jobcache_evicted_bytes_total"], 0.01)
	})

	step(t, "an item that no disk could hold is refused", func() {
		jc := w.jobCache("huge", files(w.origin.Put("huge", make([]byte, 3*size))))
		pod := w.waiting("TooLarge", "huge", "huge", "true", here)
		assert.Contains(t, w.waitReason(jc, v1alpha1.ConditionReady, "TooLarge"), "cache.disks")
		w.Delete(t, pod)
	})

	healthy := func(disk string, want float64) {
		sandbox.Eventually(t, fmt.Sprintf("the health of %s to be %v", disk, want), func(context.Context) error {
			if got := w.Metrics(t, w.Agent(t, node)).Sum("jobcache_disk_healthy", `disk="`+disk+`/cache"`); got != want {
				return fmt.Errorf("it is %v", got)
			}
			return nil
		})
	}
	step(t, "a disk that another program has filled is left out", func() {
		w.Delete(t, pods[2], pods[3])
		w.OnNode(t, node, `until [ "$(ls "$1"/cache/*/entries)" = "" ]; do cat /dev/zero >>"$1/other" || sleep 0.2; done 2>/dev/null
			cat /dev/zero >>"$1/other" 2>/dev/null || true`, diskA)
		w.WaitEvent(t, nodeObject, diskA+"/cache takes no new entries")
		assert.Equal(t, want(7), w.run(name(7), name(7), read, here))
		assert.Equal(t, diskB+"/cache", w.waitRefs(node, uri(7), 0).Status.Disk)
	})

	step(t, "so is one that turns read-only, and minFree is kept on the other", func() {
		w.OnNode(t, node, `mount -o remount,ro "$1"`, diskB)
		healthy(diskB, 0)
		w.OnNode(t, node, `truncate --size -16M "$1/other"`, diskA)
		pod := w.waiting("NoSpace", "no-room", name(0), read, here)
		w.OnNode(t, node, `truncate --size -4M "$1/other"`, diskA)
		assert.Equal(t, want(0), w.output(pod))
		free, err := strconv.Atoi(strings.TrimSpace(w.OnNode(t, node, `df --output=avail -B1 "$1" | tail -1`, diskA)))
		require.NoError(t, err)
		assert.GreaterOrEqual(t, free, minFree)

		w.OnNode(t, node, `mount -o remount,rw "$1"`, diskB)
		healthy(diskB, 1)
	})
}
