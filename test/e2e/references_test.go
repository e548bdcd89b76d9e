//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestReferencesCountJobsAndTheEntryThenExpires(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	uri := w.origin.Put("table", noise(1, mib))
	spec := files(uri)
	spec.Retention = &metav1.Duration{Duration: 15 * time.Second}
	w.jobCache("table", spec)
	here := sandbox.At(w.first)

	a1, a2 := w.start("a1", "table", here, inJob("a")), w.start("a2", "table", here, inJob("a"))
	lone := w.StartPod(t, w.pod("lone", "table", "until [ -e /tmp/end ]; do sleep 0.2; done", here))
	entry := w.waitRefs(w.first, uri, 2)
	reference := func(kind, name string, pod *corev1.Pod) v1alpha1.JobReference {
		return v1alpha1.JobReference{
			Namespace: w.ns, Kind: kind, Name: name, ID: pod.Labels[v1alpha1.LabelJobID],
			Revisions: map[string]string{"table": pod.Labels[v1alpha1.LabelRevision]},
		}
	}
	w.WaitFor(t, entry, "to name its jobs' revisions", func() error {
		if slices.ContainsFunc(entry.Status.Jobs, func(ref v1alpha1.JobReference) bool { return ref.Revisions == nil }) {
			return fmt.Errorf("its jobs are %+v", entry.Status.Jobs)
		}
		return nil
	})
	assert.ElementsMatch(t, []v1alpha1.JobReference{reference("Label", "a", a1), reference("Pod", "lone", lone)}, entry.Status.Jobs)
	assert.EqualValues(t, mib, entry.Status.FetchedBytes)
	assert.GreaterOrEqual(t, entry.Status.DiskBytes, int64(mib))
	if !sandbox.OnOwnCluster() {
		assert.Equal(t, "/var/lib/jobcache", entry.Status.Disk)
	}
	assert.Nil(t, entry.Status.EvictionTime)

	w.Delete(t, a1)
	_, _ = w.TryExec(lone, "touch /tmp/end") // the pod may end before the answer comes
	w.WaitPhase(t, lone, corev1.PodSucceeded)
	assert.Equal(t, "a", w.waitRefs(w.first, uri, 1).Status.Jobs[0].Name, "a finished pod lets go, and a job's other pod holds on")

	released := time.Now().Truncate(time.Second)
	w.Delete(t, a2)
	entry = w.waitRefs(w.first, uri, 0)
	require.NotNil(t, entry.Status.EvictionTime)
	assert.WithinRange(t, entry.Status.EvictionTime.Time, released.Add(15*time.Second), time.Now().Add(15*time.Second))
	w.waitEvicted(entry)
	assert.False(t, time.Now().Before(entry.Status.EvictionTime.Time))
}

func TestPurgeSparesAnEntryWhileItIsInUse(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	marked, deleted := w.origin.Put("marked", []byte("m")), w.origin.Put("deleted", []byte("d"))
	w.jobCache("both", files(marked, deleted))
	pod := w.start("user", "both", sandbox.At("n2"))

	markedEntry := w.waitRefs("n2", marked, 1)
	w.edit(markedEntry, func() { markedEntry.Spec.EvictionPolicy = v1alpha1.WhenUnused })
	w.Delete(t, w.waitRefs("n2", deleted, 1))
	w.waitRefs("n2", deleted, 1)
	assert.Equal(t, "md", w.Exec(t, pod, "cat /jobcache/marked /jobcache/deleted"))

	w.Delete(t, pod)
	w.waitEvicted(markedEntry)
	unused := w.waitRefs("n2", deleted, 0)
	assert.WithinDuration(t, time.Now().Add(600*time.Second), unused.Status.EvictionTime.Time, time.Minute)
	w.Delete(t, unused)
	w.waitEvicted(unused)
}

func TestPodGetsAWholeEntryThatAnotherLetsExpire(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	archive, digest := packedTree(t, 1000)
	spec := withArchives(files(), w.origin.Put("env", archive))
	spec.Retention = &metav1.Duration{}
	w.jobCache("env", spec)

	// The second pod lands as the first lets go. The store's own tests force each order of the two.
	first := w.start("first", "env", sandbox.At("n2"))
	require.NoError(t, w.Client.Delete(t.Context(), first))
	assert.Equal(t, digest, w.run("second", "env", "cd /jobcache/env; "+treeDigest, sandbox.At("n2")))
}

func TestPodDeletedDuringItsDownloadLeavesNothingWithNoRetention(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	uri := w.origin.Put("model", noise(2, 16*mib))
	gate := w.origin.Hold("model", 6*mib)
	spec := files(uri)
	spec.Retention = &metav1.Duration{}
	w.jobCache("model", spec)
	pod := w.pod("task", "model", "true", sandbox.At("n1"))
	w.Create(t, pod)
	w.reached(gate)
	entry := w.waitEntry("n1", uri, "to show progress", func(entry *v1alpha1.CacheEntry) bool {
		return entry.Status.FetchedBytes > 0 && entry.Status.Conditions[0].Reason == v1alpha1.ReasonFetching
	})
	w.WaitPhase(t, pod, corev1.PodPending)

	w.Delete(t, pod)
	w.waitEvicted(entry)
	assert.Empty(t, w.mounts(pod))
}

func TestDownloadOutlastsKubeletsDeadline(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const rate, seconds = 1000, 125
	data := noise(3, rate*seconds)
	w.origin.SetRate(rate)
	w.jobCache("slow", files(w.origin.Put("slow", data)))

	pod := w.pod("task", "slow", "sha256sum </jobcache/slow")
	w.Create(t, pod)
	w.WaitEvent(t, pod, "is being fetched")
	assert.Equal(t, sum(data), w.output(pod))
	assert.InDelta(t, len(data), w.origin.Sent("slow").Bytes, 16)
}
