//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/test/sandbox"
)

func tarOfOneFile(t *testing.T, name string, data []byte) []byte {
	t.Helper()
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	require.NoError(t, archive.WriteHeader(&tar.Header{Name: name, Size: int64(len(data))}))
	_, err := archive.Write(data)
	require.NoError(t, err)
	require.NoError(t, archive.Close())
	return packed.Bytes()
}

func TestArchiveWithAVeryLongPath(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	name := strings.Repeat(strings.Repeat("d", 200)+"/", 20) + strings.Repeat("f", 30)
	require.Len(t, name, 4050)
	uri := w.origin.Put("deep", tarOfOneFile(t, name, []byte("found")))
	w.jobCache("deep", withArchives(files(), uri))

	assert.Equal(t, "found", w.run("reader", "deep", "cat /jobcache/deep/"+name, sandbox.At("n1")))
	entry := w.waitRefs("n1", uri, 0)
	require.NoError(t, w.Client.Delete(t.Context(), entry))
	w.waitEvicted(entry)
}

// TestCacheKeepsANodeClearOfEviction has the chart's and kubelet's defaults, on a filesystem of 1 GiB with 65,536 inodes.
func TestCacheKeepsANodeClearOfEviction(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	node := w.AddNodeOfSize(t, "1G", "--register-with-taints=own=yes:NoSchedule")
	here := onOwnNode(node)
	neighbour := w.StartPod(t, sandbox.Pod(w.ns, "neighbour", sandbox.Idle, here))
	filesystem := func() (blocks, freeBlocks, inodes, freeInodes float64) {
		_, err := fmt.Sscan(w.OnNode(t, node, `stat -f -c '%b %a %c %d' /var/lib`), &blocks, &freeBlocks, &inodes, &freeInodes)
		require.NoError(t, err)
		return blocks, freeBlocks, inodes, freeInodes
	}
	// leaveFree has another program write until this share of the filesystem is free.
	leaveFree := func(share float64) {
		w.OnNode(t, node, "rm -f /var/lib/other")
		blocks, free, _, _ := filesystem()
		w.OnNode(t, node, `fallocate -l "$1" /var/lib/other`, fmt.Sprint(4096*int64(free-share*blocks)))
	}

	step(t, "an archive of tiny files waits, and leaves a tenth of the inodes", func() {
		_, _, _, free := filesystem()
		w.jobCache("tiny", withArchives(files(), w.origin.Put("tiny", zeros(t, int(free)-1500, 0))))
		pod := w.waiting("NoSpace", "tiny", "tiny", "true", here)
		assert.Contains(t, w.WaitEvent(t, pod, "NoSpace").Message, "inodes")
		_, _, inodes, free := filesystem()
		assert.Greater(t, free, inodes/10)
		w.Delete(t, pod)
	})

	uri := w.origin.Put("model", noise(1, 10*mib))
	w.jobCache("model", files(uri))
	step(t, "an unused entry gives way to another writer before minFree is reached", func() {
		w.run("first", "model", "true", here)
		entry := w.waitRefs(node, uri, 0)
		leaveFree(0.18)
		w.waitEvicted(entry)
	})

	step(t, "a pod gets room down to 17%, and no further", func() {
		leaveFree(0.175)
		pod := w.waiting("NoSpace", "second", "model", "sha256sum </jobcache/model", here)
		w.OnNode(t, node, "truncate --size -10M /var/lib/other")
		assert.Equal(t, sum(noise(1, 10*mib)), w.output(pod))
	})

	w.WaitPhase(t, neighbour, corev1.PodRunning)
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}
	w.WaitFor(t, object, "to be read", func() error { return nil })
	for _, condition := range object.Status.Conditions {
		if condition.Type == corev1.NodeDiskPressure {
			assert.Equal(t, corev1.ConditionFalse, condition.Status)
		}
	}
}
