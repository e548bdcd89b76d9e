package plugin_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/status"
)

func fetched(bytes int64) func(*v1alpha1.CacheEntry) {
	return func(entry *v1alpha1.CacheEntry) { entry.Status.FetchedBytes = bytes }
}

func (u *user) pending(name, jobCache, node string, gates ...corev1.PodSchedulingGate) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: u.named(name), Spec: corev1.PodSpec{
		NodeName: node, SchedulingGates: gates, Containers: []corev1.Container{{Name: "task", Image: "task"}},
		Volumes: []corev1.Volume{{Name: "items", VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
			Driver: v1alpha1.DriverName, VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: jobCache},
		}}}},
	}}
	u.create(pod)
	return pod
}

func (u *user) warn(kind string, about metav1.ObjectMeta, age time.Duration, reason, message string) {
	u.create(&corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: u.namespace, GenerateName: "event-"},
		InvolvedObject: corev1.ObjectReference{Kind: kind, Namespace: u.namespace, Name: about.Name, UID: about.UID},
		Type:           corev1.EventTypeWarning, Reason: reason, Message: message, LastTimestamp: metav1.NewTime(u.clock.Now().Add(-age)),
	})
}

func TestStatusShowsEachNode(t *testing.T) {
	u := newUser(t)
	jc := u.resolved("wc", "a", "b")
	u.setStatus(jc, func() {
		jc.Status.Items[1].Keys = append(jc.Status.Items[1].Keys, keyOf("digest"))
		jc.Status.Jobs = []v1alpha1.JobStatus{{ID: "1", Kind: "Job", Name: "old", Revision: "r1"}}
	})
	for _, node := range []string{"done", "busy", "half"} {
		u.entry(node, "a", v1alpha1.ReasonCached)
	}
	u.entry("done", "mirror", v1alpha1.ReasonCached, func(entry *v1alpha1.CacheEntry) { entry.Spec.DigestKey = keyOf("digest") })
	u.entry("busy", "b", v1alpha1.ReasonFetching, fetched(50*mib))
	u.entry("full", "b", "NoSpace", func(entry *v1alpha1.CacheEntry) { entry.Status.Conditions[0].Message = "no \x1b[2Jroom" })
	u.entry("unrelated", "c", v1alpha1.ReasonCached)
	u.pending("task", "wc", "busy")
	u.clock.Step(10 * time.Second)

	assert.Equal(t, `JobCache wc is ready, at revision r2.
Jobs: 0. Nodes: 0 ready, 0 fetching, 0 failed.

ITEM SIZE VISIBILITY VERSION
a 100 MiB Public v
b 100 MiB Public v

JOB REVISION
Job/old r1 (an earlier one)

NODE STATE PROGRESS DETAIL
full Failed [--------------------] 0% of 200 MiB NoSpace: item "b": no [2Jroom
busy Fetching [###############-----] 75% of 200 MiB 5.0 MiB/s, 10s left
half Partial [##########----------] 50% of 200 MiB
done Ready [####################] 100% of 200 MiB

WAITING NODE WHY
Pod/task busy its node is fetching the items
`, u.text("status", "wc"))
	assert.Equal(t, status.Node{Name: "busy", State: "Fetching", DoneBytes: 150 * mib, TotalBytes: 200 * mib, BytesPerSecond: 5 * mib, SecondsLeft: 10},
		decoded[status.Report](u, "status", "wc").Nodes[0])
	assert.Contains(t, u.text("status", "wc", "-o", "yaml"), "revision: r2\n")
}

func TestStatusCountsPeersAndPages(t *testing.T) {
	u := newUser(t)
	jc := u.resolved("wc", "eager", "paged")
	jc.Spec.Files[1].FetchPolicy = v1alpha1.OnDemand
	require.NoError(t, u.api.Update(t.Context(), jc))
	u.entry("n1", "eager", v1alpha1.ReasonCached, func(entry *v1alpha1.CacheEntry) { entry.Status.FetchedFrom = v1alpha1.FetchedFromPeer })
	u.entry("n1", "paged", v1alpha1.ReasonCached, func(entry *v1alpha1.CacheEntry) { entry.Status.DiskBytes = 3 * mib })
	assert.Contains(t, u.text("status", "wc"), "n1 Ready [####################] 100% of 100 MiB 100 MiB from peers, 3.0 MiB of on-demand pages\n")
}

func TestStatusTellsAnEditorWhyPodsWait(t *testing.T) {
	u := newUser(t)
	jc, editor := u.resolved("wc", "a"), u.editor()
	u.entry("n1", "a", v1alpha1.ReasonCached)
	u.pending("another", "other", "n1")
	u.pending("gated", "wc", "", corev1.PodSchedulingGate{Name: v1alpha1.GatePlacement})
	u.pending("queued", "wc", "", corev1.PodSchedulingGate{Name: v1alpha1.GatePlacement}, corev1.PodSchedulingGate{Name: "kueue"})
	large, image, mounting, lost := u.pending("large", "wc", ""), u.pending("image", "wc", "n1"), u.pending("mounting", "wc", "n1"), u.pending("lost", "wc", "n2")
	u.setStatus(large, func() {
		large.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Reason: corev1.PodReasonUnschedulable, Message: "Insufficient cpu"}}
	})
	u.setStatus(image, func() {
		image.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "task", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ErrImagePull", Message: "denied"}}}}
	})
	const kubelet, webhook = `MountVolume.SetUp failed for volume "items" : rpc error: code = Unavailable desc = `, `Error creating: admission webhook "inject.jobcache.dev" denied the request: `
	u.warn("Pod", mounting.ObjectMeta, 0, "FailedMount", kubelet+"NoSpace: no room")
	u.warn("Pod", mounting.ObjectMeta, time.Minute, "FailedMount", kubelet+"Fetching: old news")
	u.warn("Pod", lost.ObjectMeta, 0, "FailedMount", "driver name jobcache.dev not found in the list of registered CSI drivers")
	u.warn("Job", metav1.ObjectMeta{Name: "refused", UID: "1"}, 0, "FailedCreate", webhook+`JobCache "wc" has workingDirLinks`)
	u.warn("Job", metav1.ObjectMeta{Name: "long-ago", UID: "2"}, time.Hour, "FailedCreate", webhook+`JobCache "wc" has workingDirLinks`)

	why := func() map[string]string {
		report, reasons := decoded[status.Report](u, "status", "wc", editor), map[string]string{}
		assert.True(t, report.NodesHidden)
		assert.Empty(t, report.Nodes)
		for _, waiting := range report.Waiting {
			reasons[waiting.Name], _, _ = strings.Cut(waiting.Why, ";")
		}
		return reasons
	}
	assert.Equal(t, map[string]string{
		"gated": "jobcache is choosing its nodes", "queued": "the scheduling gate kueue holds it, which is not jobcache's",
		"large": "no node fits it: Insufficient cpu", "image": `it has its items, but container "task" cannot start: ErrImagePull denied`,
		"mounting": "NoSpace: no room", "lost": "its node has no running jobcache agent", "refused": `a pod of it was refused: JobCache "wc" has workingDirLinks`,
	}, why())
	u.setStatus(jc, func() {
		jc.Status.Conditions = []metav1.Condition{u.condition(v1alpha1.ConditionReady, "NotFound", "check the URI", false, 1)}
	})
	assert.Equal(t, "NotFound: check the URI", why()["mounting"])
	assert.Contains(t, u.text("status", "wc", editor), "JobCache wc is not ready. NotFound: check the URI")
}

func TestStatusWatches(t *testing.T) {
	u := newUser(t)
	u.resolved("wc", "a")
	entry := u.entry("n1", "a", v1alpha1.ReasonFetching, fetched(50*mib))
	u.clock.Step(time.Second)
	watch := u.start("status", "wc", "--watch")
	watch.shows("50% of 100 MiB 50 MiB/s, 1s left")
	watch.shows("50% of 100 MiB 0 B/s\n") // a stall shows, where the average since the start would hide it
	u.setStatus(entry, func() { entry.Status.FetchedBytes = 100 * mib })
	watch.shows("100% of 100 MiB unpacking and flushing")
	watch.interrupt()
	assert.NoError(t, watch.wait())
}

func TestPrefetch(t *testing.T) {
	u := newUser(t)
	jc, editor := u.resolved("wc", "a"), u.editor()
	report := func(reason string, holds bool, generation int64) {
		u.setStatus(jc, func() {
			jc.Status.Conditions = []metav1.Condition{u.condition(v1alpha1.ConditionPrefetched, reason, "details", holds, generation)}
		})
	}
	report(v1alpha1.ReasonCached, true, 1) // of the spec as it was
	wait := u.start("prefetch", "wc", "--wait", "-l", "pool=gpu", "--nodes", "2", "--tolerate", "gpu", editor)
	wait.paused()
	report(v1alpha1.ReasonFetching, false, 2)
	wait.shows("Prefetch: Fetching. details")
	report(v1alpha1.ReasonCached, true, 2)
	u.clock.Step(time.Second)
	require.NoError(t, wait.wait())
	want := &v1alpha1.Prefetch{
		NodeSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"pool": "gpu"}}, NodeCount: new(int32(2)),
		Tolerations: []corev1.Toleration{{Key: "gpu", Operator: corev1.TolerationOpExists}},
	}
	assert.Equal(t, want, jc.Spec.Prefetch)

	report("AccessDenied", false, 2)
	assert.EqualError(t, u.fails("prefetch", "wc", "--wait"), "AccessDenied: details")
	report(v1alpha1.ReasonTooFewNodes, false, 2)
	wait = u.start("prefetch", "wc", "--wait", "--timeout", "1m")
	wait.paused()
	u.clock.Step(time.Minute)
	assert.ErrorContains(t, wait.wait(), "not prefetched after 1m0s, though the cluster keeps trying: TooFewNodes")

	want.NodeCount = nil
	assert.Equal(t, want, decoded[v1alpha1.JobCache](u, "prefetch", "wc", "--nodes", "0").Spec.Prefetch)
	assert.ErrorContains(t, u.fails("prefetch", "wc", "-l", "a b"), "--selector")
	assert.Contains(t, u.text("prefetch", "wc", "--stop"), "no longer prefetched")
	assert.Nil(t, u.jobCache("wc").Spec.Prefetch)
}
