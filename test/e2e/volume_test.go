//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestJobsShareOneCopyOnEachNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	archive, digest := packedTree(t, 500)
	jc := w.jobCache("env", withArchives(files(), w.origin.Put("env.tar.gz", archive)+"#env"))

	script := "cd /jobcache/env; " + treeDigest
	first := sandbox.Job(w.ns, "first", 4, script, sandbox.Use("env"), sandbox.Spread(), onSharedNodes)
	second := sandbox.Job(w.ns, "second", 2, script, sandbox.Use("env"), sandbox.Spread(), onSharedNodes)
	w.Create(t, first, second)
	for _, pod := range append(w.WaitComplete(t, first), w.WaitComplete(t, second)...) {
		assert.Equal(t, digest, w.Logs(t, &pod))
	}
	// The controllers' checks read a byte each.
	assert.InDelta(t, len(archive), w.origin.Sent("env.tar.gz").Bytes, 16, "one copy for both nodes")
	for _, node := range []string{"n1", "n2"} {
		assert.InDelta(t, len(archive), w.waitRefs(node, w.origin.URL("env.tar.gz"), 0).Status.FetchedBytes, 16, node)
	}
	w.WaitFor(t, jc, "to count its jobs and nodes", func() error {
		if jc.Status.JobCount != 2 || jc.Status.NodeCounts != (v1alpha1.NodeCounts{Ready: 2}) {
			return fmt.Errorf("its status is %+v", jc.Status)
		}
		return nil
	})
	assert.Regexp(t, `env +True +Resolved +`+jc.Status.Revision+` +[0-9]+ KiB +2 +2 `, w.Kubectl(t, "get", "jc", "--namespace", w.ns))
}

// onSharedNodes keeps other tests' own nodes from counting in a spread.
func onSharedNodes(pod *corev1.PodTemplateSpec) {
	pod.Spec.TopologySpreadConstraints[0].NodeTaintsPolicy = new(corev1.NodeInclusionPolicyHonor)
}

func TestRestrictedPodSeesItsItemsAndEnvironment(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	archive, digest := packedTree(t, 20)
	lookup := w.origin.Put("look up $(HOME).dat", []byte("table\n"))
	spec := withArchives(files(lookup, w.origin.Put("b", nil)+"#empty"), w.origin.Put("env.tgz", archive))
	spec.MountPath = "/data/cache"
	jc := w.jobCache("items", spec)

	pod := w.start("reader", "items", sandbox.Restricted(54321), sandbox.At(w.first), func(pod *corev1.PodTemplateSpec) {
		pod.Spec.SecurityContext.FSGroup = new(int64(777))
		before := *pod.Spec.Containers[0].DeepCopy()
		before.Name, before.Command = "before", []string{"/data/cache/env.tgz/link"}
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, before)
	})
	assert.Equal(t, digest, w.Exec(t, pod, "cd /data/cache/env.tgz; "+treeDigest))
	assert.Equal(t, `/data/cache
/data/cache/look up $(HOME).dat,/data/cache/empty
/data/cache/env.tgz
.jobcache.json
empty
env.tgz
look up $(HOME).dat
table
0 0
`, w.Exec(t, pod, `printf '%s\n' "$JOBCACHE_DIR" "$JOBCACHE_FILES" "$JOBCACHE_ARCHIVES"
		cd /data/cache; ls -A; cat look* empty; find . -exec stat -c '%u %g' {} + | sort -u`))

	var manifest struct {
		Revision string
		Items    []struct {
			Name, URI, Version string
			SizeBytes          int
		}
	}
	require.NoError(t, json.Unmarshal([]byte(w.Exec(t, pod, "cat /data/cache/.jobcache.json")), &manifest))
	w.waitReason(jc, v1alpha1.ConditionReady, v1alpha1.ReasonResolved)
	assert.Equal(t, jc.Status.Revision, manifest.Revision)
	require.Len(t, manifest.Items, 3)
	assert.Equal(t, jc.Status.Items[2].Version, manifest.Items[2].Version)
	assert.Equal(t, len(archive), manifest.Items[2].SizeBytes)
}

func TestRootCannotWriteInAVolumeThatItNamesItself(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	archive, digest := packedTree(t, 20)
	var jars []string
	for i := range 100 {
		jars = append(jars, w.origin.Put(fmt.Sprintf("%d.jar", i), []byte("jar\n")))
	}
	w.jobCache("items", withArchives(files(jars...), w.origin.Put("env", archive)))

	// The pod does not even ask for it to be read-only.
	pod := w.StartPod(t, sandbox.Pod(w.ns, "root", sandbox.Idle, sandbox.CSIVolume("items", "/mine"), func(pod *corev1.PodTemplateSpec) {
		pod.Spec.Volumes[0].CSI.ReadOnly = nil
	}))
	writes := []string{
		"touch new", "echo x >>7.jar", "rm 7.jar", "chmod 0 7.jar", "echo x >.jobcache.json",
		"touch env/new", "mkdir env/empty/new", "echo x >env/bin/hello", "rm env/link", "chown 1 env/bin",
	}
	refusals := w.Exec(t, pod, "cd /mine; exec 2>&1; ("+strings.Join(writes, ") || true; (")+") || true")
	assert.Equal(t, len(writes), strings.Count(refusals, "Read-only file system"), refusals)
	assert.Equal(t, "0\n100\n"+digest, w.Exec(t, pod, `id -u; env | grep ^JOBCACHE || true; cat /mine/*.jar | wc -l; cd /mine/env; `+treeDigest))

	assert.Len(t, w.mounts(pod), 2, "one mount for all the files, and one for the archive")
	for line := range strings.Lines(w.Exec(t, pod, "grep ' /mine' /proc/self/mountinfo")) {
		assert.Contains(t, line, " ro,") // runc 1.1 drops the other flags when it remounts a read-only volume.
	}
	for _, line := range w.mounts(pod) {
		assert.Contains(t, line, " ro,nosuid,nodev")
	}
	w.Delete(t, pod)
	assert.Empty(t, w.mounts(pod))
}

func TestBadItemSaysWhyAndItsPodStartsOnceFixed(t *testing.T) {
	t.Parallel()
	archive, digest := packedTree(t, 20)
	right := strings.ToUpper(sum(archive)[:64])
	for name, c := range map[string]struct {
		reason string
		served []byte
		item   v1alpha1.Item
		fix    func(*world, *v1alpha1.JobCache)
	}{
		"wrong URI": {"NotFound", archive, v1alpha1.Item{URI: "evn"}, func(w *world, jc *v1alpha1.JobCache) {
			w.edit(jc, func() { jc.Spec.Archives[0].URI = "env" })
		}},
		"wrong digest": {"ChecksumMismatch", archive, v1alpha1.Item{URI: "env", SHA256: strings.Repeat("0", 64)}, func(w *world, jc *v1alpha1.JobCache) {
			w.edit(jc, func() { jc.Spec.Archives[0].SHA256 = right })
		}},
		"truncated archive": {"BadArchive", archive[:len(archive)/2], v1alpha1.Item{URI: "env"}, func(w *world, _ *v1alpha1.JobCache) {
			w.origin.Put("env", archive)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			w.origin.Put("env", c.served)
			c.item.Name = "python"
			jc := w.jobCache("env", v1alpha1.JobCacheSpec{BaseURI: w.origin.URL("/"), Archives: []v1alpha1.Archive{{Item: c.item}}})

			pod := w.waiting(c.reason, "task", "env", "cd /jobcache/python; "+treeDigest)
			assert.Empty(t, w.mounts(pod))
			assert.Contains(t, w.waitReason(jc, v1alpha1.ConditionReady, c.reason), `"python"`)
			assert.Contains(t, w.Kubectl(t, "get", "jc", "--namespace", w.ns), c.reason)

			c.fix(w, jc)
			assert.Equal(t, digest, w.output(pod))
			w.waitReason(jc, v1alpha1.ConditionReady, v1alpha1.ReasonResolved)
		})
	}
}

func TestWaitingPodsEnvironmentFollowsARenamedItem(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	jc := w.jobCache("table", files(w.origin.URL("tabel")))
	pod := w.waiting("NotFound", "task", "table", `echo "$JOBCACHE_FILES"; cat "$JOBCACHE_FILES"`)
	w.edit(jc, func() { jc.Spec = files(w.origin.Put("table", []byte("rows\n"))) })
	w.WaitEvent(t, pod, "EnvironmentChanged")
	assert.Equal(t, "/jobcache/table\nrows\n", w.output(pod))
}
