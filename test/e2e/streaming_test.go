//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/sandbox"
)

// streaming gives all of a spec's files that policy.
func streaming(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	for i := range spec.Files {
		spec.Files[i].FetchPolicy = v1alpha1.Streaming
	}
	return spec
}

// countFUSE prints how many of a pod's mounts are ours through FUSE.
const countFUSE = "grep -c fuse.jobcache /proc/self/mountinfo || true"

func TestStreaming(t *testing.T) {
	t.Parallel()
	w := newWorld(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	node, there := w.ownNode()
	user := sandbox.Restricted(4321)
	const read = "sha256sum </jobcache/data"

	step(t, "pods on two nodes start before the download ends, and read on through a restart of the agent", func() {
		data := noise(60, 24*mib)
		uri := w.origin.Put("model", data)
		spec := streaming(files(uri + "#data"))
		spec.Files[0].MountPath = "/etc/model"
		w.jobCache("model", spec)
		gate := w.origin.HoldFrom("model", 20*mib)
		first, follower := w.start("first", "model", there, user), w.start("follower", "model", sandbox.At("n1"), user)
		for _, pod := range []*corev1.Pod{first, follower} {
			assert.Equal(t, "2\n"+sum(data[:mib]), w.Exec(t, pod, countFUSE+"; head -c 1048576 /etc/model | sha256sum"))
		}
		waiting := w.StartPod(t, w.pod("waiting", "model", read+"; "+sandbox.Idle, there, user))
		w.KillAgent(t, node)
		gate.Release()
		for _, pod := range []*corev1.Pod{first, follower} {
			assert.Equal(t, sum(data), w.Exec(t, pod, read))
		}
		w.WaitFor(t, waiting, "to have read all", func() error {
			if printed := w.Logs(t, waiting); printed != sum(data) {
				return fmt.Errorf("it has printed %q", printed)
			}
			return nil
		})
		assert.Equal(t, v1alpha1.Eager, w.waitRefs(node, uri, 2).Spec.FetchPolicy)

		w.origin.ResetCounts()
		w.jobCache("eager", files(uri+"#data"))
		for _, jobCache := range []string{"model", "eager"} {
			assert.Equal(t, "0\n"+sum(data), w.run("later-"+jobCache, jobCache, countFUSE+"; "+read, there, user))
		}
		assert.Less(t, w.origin.Sent("model").Bytes, int64(mib))
	})

	step(t, "a source that changes gives EIO and an event, and keeps the job's next pod back", func() {
		uri := w.origin.Put("changing", noise(61, 24*mib))
		w.jobCache("changing", streaming(files(uri+"#data")))
		gate := w.origin.Hold("changing", mib)
		pod := w.start("reader", "changing", there, user, inJob("changing"))
		w.origin.Put("changing", noise(62, 24*mib))
		gate.Release()
		assert.Contains(t, w.Exec(t, pod, read+" 2>&1 || true"), "Input/output error")
		assert.Contains(t, w.WaitEvent(t, pod, "SourceChanged").Message, `item "data"`)
		w.waiting("SourceChanged", "late", "changing", read, there, user, inJob("changing"))
		// A node that has not seen the failure starts the pod if the origin takes over a second to refuse.
		elsewhere := w.pod("elsewhere", "changing", read, sandbox.At("n2"), user, inJob("changing"))
		w.Create(t, elsewhere)
		w.WaitEvent(t, elsewhere, "SourceChanged")
		w.Delete(t, pod)
		assert.Empty(t, w.mounts(pod))
	})

	step(t, "an archive is refused", func() {
		spec := withArchives(files(), w.origin.URL("env.tgz"))
		spec.Archives[0].FetchPolicy = v1alpha1.Streaming
		err := w.Client.Create(t.Context(), &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: "packed"}, Spec: spec})
		require.ErrorContains(t, err, "must be fetched whole to be unpacked")
	})
}

func TestOnDemandPagesComeFromPeers(t *testing.T) {
	t.Parallel()
	const pages = 32
	w, data := newWorld(t), noise(63, pages*mib)
	uri := w.origin.Put("table", data)
	w.jobCache("table", onDemand(files(uri)))
	assert.Equal(t, sum(data), w.run("first", "table", "sha256sum </jobcache/table", inJob("both"), sandbox.At("n1")))
	w.waitEntry("n1", uri, "to have all pages", func(entry *v1alpha1.CacheEntry) bool { return entry.Status.FetchedBytes == pages*mib })
	w.origin.ResetCounts()
	second := w.start("second", "table", inJob("both"), sandbox.At("n2"))
	// A read does not wait for a peer that is slow to connect, and one quick read of all pages can end sooner than that.
	// These reads go backwards, so that none is read ahead.
	for read := int64(1); read <= pages && w.origin.Sent("table").Bytes >= (read-1)*mib; read++ {
		w.Exec(t, second, fmt.Sprintf("dd if=/jobcache/table of=/dev/null bs=1M count=1 skip=%d", pages-read))
	}
	assert.Equal(t, sum(data), w.Exec(t, second, "sha256sum </jobcache/table"))
	assert.Less(t, w.origin.Sent("table").Bytes, int64(len(data)))
	assert.Positive(t, w.Metrics(t, w.Agent(t, "n2")).Sum("jobcache_read_external_bytes_total", `fetch="ondemand"`, `from="peer"`))
}

func TestHubCacheAndMountPaths(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), hub.Start(t, hub.Options{Host: sandbox.Address})
	commit := server.Commit("team/model", "main", map[string][]byte{"config.json": []byte("config\n"), "weights": noise(64, mib)})
	spec := withArchives(streaming(files("hf://team/model")), w.origin.Put("env.tgz", tarOf(t, "lib/python3.12/site-packages/torch/__init__.py")))
	spec.HubCache, spec.Files[0].SecretRef = true, w.secret("hf", server.Secret(""))
	spec.Files[0].MountPath, spec.Archives[0].MountPath = "/mnt/models/", "/bin/my env"
	jc := w.jobCache("model", spec)

	const script = `cd "$HF_HUB_CACHE/models--team--model"; echo "$HF_HUB_OFFLINE $(cat refs/main)"; cat snapshots/*/config.json /mnt/models/config.json
		ls "/bin/my env"; test -x /bin/sh; ! touch /mnt/models/new 2>/dev/null`
	assert.Equal(t, "1 "+commit+"\nconfig\nconfig\nlib\n", w.run("offline", "model", script))
	assert.True(t, strings.HasPrefix(w.run("online", "model", script, sandbox.Env("HF_HUB_OFFLINE", "0")), "0 "))
	assert.Contains(t, w.waitReason(jc, v1alpha1.ConditionReady, v1alpha1.ReasonNoBytecode), `item "env.tgz"`)
	w.WaitEvent(t, jc, "no bytecode")

	clash := w.pod("clash", "model", "true", sandbox.Volume("own", "/mnt/models", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}))
	require.ErrorContains(t, w.Client.Create(t.Context(), clash), `puts its item "model" in /mnt/models, but container`)
}

// tarOf returns an archive of one empty file.
func tarOf(t *testing.T, name string) []byte {
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	require.NoError(t, w.AddFS(fstest.MapFS{name: {}}))
	require.NoError(t, w.Close())
	return packed.Bytes()
}
