//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// onDemand gives a spec's first file that policy.
func onDemand(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	spec.Files[0].FetchPolicy = v1alpha1.OnDemand
	return spec
}

func TestOnDemand(t *testing.T) {
	t.Parallel()
	const node, read = "n2", "dd if=/jobcache/huge bs=1M skip=51200 count=2 status=none | sha256sum; stat -c %s /jobcache/huge; cat /jobcache/lookup"
	w, data := newWorld(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"}), noise(20, 2*mib)
	sparse, err := os.Create(filepath.Join(t.TempDir(), "sparse"))
	require.NoError(t, err)
	defer sparse.Close()
	_, err = sparse.WriteAt(data, 50<<30)
	require.NoError(t, err)
	require.NoError(t, sparse.Truncate(100<<30))
	uri := w.origin.PutFile("huge", sparse.Name())
	spec := onDemand(files(uri, w.origin.Put("lookup", []byte("eager"))))
	spec.WorkingDirLinks = true // which are subPath mounts
	w.jobCache("table", spec)
	inTmp := func(pod *corev1.PodTemplateSpec) { pod.Spec.Containers[0].WorkingDir = "/tmp" }
	there, want := []sandbox.Option{sandbox.At(node), sandbox.Restricted(4321), inTmp}, sum(data)+"107374182400\neager"
	fetched := func() int64 { return w.origin.SentByClient("huge")[w.NodeAddress(t, node)].Bytes / mib }

	step(t, "a little of a huge file costs little, and then nothing", func() {
		assert.Equal(t, want, w.run("first", "table", read, there...))
		entry := w.waitEntry(node, uri, "to show its pages, and no job", func(entry *v1alpha1.CacheEntry) bool {
			return entry.Status.RefCount == 0 && entry.Status.DiskBytes/mib == fetched() && entry.Status.FetchedBytes/mib == fetched()
		})
		assert.Equal(t, v1alpha1.OnDemand, entry.Spec.FetchPolicy)
		cost := fetched()
		assert.Less(t, cost, int64(16))

		// Not through the kernel's cache of the first job's mount, which went with it.
		assert.Equal(t, want, w.run("second", "table", read, there...))
		assert.Equal(t, cost, fetched())
		assert.GreaterOrEqual(t, w.Metrics(t, w.Agent(t, node))[`jobcache_read_cache_bytes_total{fetch="ondemand"}`], float64(2*mib))
	})

	step(t, "a changed source gives EIO and an event, and what is cached serves on", func() {
		pod := w.start("pinned", "table", there...)
		assert.Equal(t, "1024\n", w.Exec(t, pod, `cat /sys/class/bdi/$(awk '$5 == "/jobcache/huge" { print $3 }' /proc/self/mountinfo)/read_ahead_kb`))
		w.waitRefs(node, uri, 1)
		w.origin.PutFile("huge", sparse.Name())
		assert.Contains(t, w.Exec(t, pod, "head -c 1 /tmp/huge 2>&1 || true"), "Input/output error")
		assert.Contains(t, w.WaitEvent(t, pod, "SourceChanged").Message, `item "huge"`)
		assert.Equal(t, want, w.Exec(t, pod, read))
		w.Delete(t, pod)
		assert.Empty(t, w.mounts(pod))
	})
}

func (b bucket) onDemandDirectory(t *testing.T) {
	t.Parallel()
	w, big := newWorld(t), noise(21, 3*mib+5)
	b.Put(t, "team", "paged/day=1/part 0", big)
	b.Put(t, "team", "paged/run.sh", []byte("#!/bin/sh\necho ran\n"))
	b.Put(t, "team", "paged/_SUCCESS", nil)
	w.jobCache("events", onDemand(oneFile(v1alpha1.Item{URI: "s3://team/paged/", SecretRef: w.secret("s3", b.Secret())})))
	printed := w.run("task", "events", `cd /jobcache/paged; find . -type f | sort; ./run.sh; ! touch new 2>/dev/null; sha256sum <"day=1/part 0"`)
	assert.Equal(t, strings.Join([]string{"./_SUCCESS", "./day=1/part 0", "./run.sh", "ran", sum(big)}, "\n"), printed)
}
