package plugin_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/status"
	"github.com/jobcache/jobcache/plugin/top"
)

// nodeCache reports a cache of 100 MiB.
func (u *user) nodeCache(node string, room int64, namespaces ...v1alpha1.NamespaceUsage) {
	u.create(&v1alpha1.NodeCache{ObjectMeta: metav1.ObjectMeta{Name: node}, Status: v1alpha1.NodeCacheStatus{
		CapacityBytes: 100 * mib, RoomBytes: room, Namespaces: namespaces, ReportTime: metav1.NewTime(u.clock.Now()),
	}})
}

func (u *user) busyCluster() {
	u.nodeCache("n1", 2*mib, v1alpha1.NamespaceUsage{Name: "hog", PodBytes: 98 * mib, StoredBytes: 98 * mib},
		v1alpha1.NamespaceUsage{Name: "small", QuotaBytes: new(int64(10 * mib)), VolumesWithoutRoom: 1})
	u.nodeCache("n2", 80*mib,
		v1alpha1.NamespaceUsage{Name: "small", QuotaBytes: new(int64(10 * mib)), PodBytes: 6 * mib, PageBytes: mib, StoredBytes: 9 * mib, VolumesOverQuota: 2})
	u.nodeCache("n3", 5*mib)
}

func (u *user) podWithVolume(name, reference string) {
	u.create(&corev1.Pod{ObjectMeta: u.named(name), Spec: corev1.PodSpec{
		NodeName: "n1", Containers: []corev1.Container{{Name: "task", Image: "task"}},
		Volumes: []corev1.Volume{{Name: "items", VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
			Driver: v1alpha1.DriverName, VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: reference},
		}}}},
	}})
}

func TestTopNamespaces(t *testing.T) {
	u := newUser(t)
	u.busyCluster()
	assert.Equal(t, `NAMESPACE NODES STORED PODS PREFETCHES PAGES WAITING QUOTA
hog 1 98 MiB 98 MiB 0 B 0 B 0 none
small 2 9.0 MiB 6.0 MiB 0 B 1.0 MiB 3 7.0 MiB of 10 MiB on n2
`, u.text("top", "namespaces"))
	assert.Len(t, decoded[top.NamespaceReport](u, "top", "ns", "--node", "n2").Namespaces, 1)
	assert.ErrorContains(t, u.fails("top", "pods"), "nodes or namespaces")
	assert.ErrorContains(t, u.fails("top", "ns", u.editor()), "top needs cluster rights")
}

func TestDoctorFindsWhatTeamsDoToEachOther(t *testing.T) {
	u := newUser(t)
	u.component("agent", "n1")
	u.component("agent", "n2")
	u.podWithVolume("stuck", "models/llm")
	assert.Contains(t, u.findings(), "OK Reports: every ready agent is up to date\nOK Room: 0 caches have room for new pods\nOK Quotas:")
	u.clock.Step(time.Hour)
	u.nodeCache("n2", 80*mib)
	findings := u.findings()
	assert.Contains(t, findings, "Warning Reports: agents that have not reported for a while: n1 (")
	assert.NotContains(t, findings, "n2 (")
	assert.Regexp(t, `Warning Pods: pods that have waited long for their items: \S+/stuck \(\d+m, for models/llm\)`, findings)

	assert.NoError(t, u.api.Delete(t.Context(), &v1alpha1.NodeCache{ObjectMeta: metav1.ObjectMeta{Name: "n2"}}))
	u.busyCluster()
	assert.Contains(t, u.findings(), `Failed Room: full caches: n1 (1 volume waits; room for 2.0 MiB of 100 MiB; the pods of hog hold 98 MiB)
Warning Room: nearly full caches: n3 (room for 5.0 MiB of 100 MiB)
Warning Quotas: namespaces at their quota: small on n2 (6.0 MiB of 10 MiB; 2 volumes wait)
`)
}

func TestStatusListsOwnAndSharedJobCaches(t *testing.T) {
	u := newUser(t)
	u.resolved("wc", "a")
	u.create(&v1alpha1.SharedJobCache{ObjectMeta: u.named("models.llm"), Status: v1alpha1.SharedJobCacheStatus{
		JobCache: v1alpha1.JobCacheReference{Namespace: "models", Name: "llm"}, Size: "2.0 GiB",
		Conditions: []metav1.Condition{u.condition(v1alpha1.ConditionReady, "AccessDenied", "", false, 0)},
	}})
	u.podWithVolume("waits", "models/llm")
	u.podWithVolume("lost", "models/ghost")
	assert.Equal(t, "NAMESPACE NAME STATE SIZE JOBS NODES FETCHING FAILED PENDING PODS USED BY\n"+
		u.namespace+" wc Ready - 0 0 0 0 0\nmodels llm AccessDenied (shared) 2.0 GiB - - - - 1\n", u.text("status"))
	assert.Contains(t, decoded[status.List](u, "status", "-A").JobCaches,
		status.Summary{Namespace: u.namespace, Name: "wc", Ready: true, Reason: v1alpha1.ReasonResolved, Revision: "r2"})
	assert.Contains(t, u.text("status", "models/llm"), "Pod/waits n1 AccessDenied: its owner can see why\n")
	assert.Contains(t, u.text("status", "models/ghost"), "Pod/lost n1 NotFound: it is not shared with namespace")
	assert.ErrorContains(t, u.fails("status", "-A", u.editor()), "status -A needs cluster rights")
	assert.ErrorContains(t, u.fails("status", "-A", "wc"), "give it no name")
}
