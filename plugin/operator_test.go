package plugin_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/doctor"
	"github.com/jobcache/jobcache/plugin/purge"
	"github.com/jobcache/jobcache/plugin/top"
)

// component makes one of the chart's pods, which is ready unless it has a container status.
func (u *user) component(name, node string, ailing ...corev1.ContainerStatus) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: u.named(name + "-" + node), Spec: corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: name, Image: "jobcache"}}}}
	pod.Labels = map[string]string{"app.kubernetes.io/name": "jobcache", "app.kubernetes.io/component": name}
	u.create(pod)
	u.setStatus(pod, func() {
		if pod.Status.ContainerStatuses = ailing; len(ailing) == 0 {
			pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
		}
	})
	return pod
}

func diskMetrics(path string, healthy int) string {
	return fmt.Sprintf("jobcache_space_used_bytes{disk=%q} 1024\njobcache_space_available_bytes{disk=%[1]q} 2048\njobcache_disk_healthy{disk=%[1]q} %d\n", path, healthy)
}

func TestTop(t *testing.T) {
	u := newUser(t)
	assert.ErrorContains(t, u.fails("top"), "no agent runs there")
	for _, node := range []string{"n1", "n2", "n3"} {
		u.component("agent", node)
	}
	u.metrics["n1"] = diskMetrics("/a", 1) + diskMetrics("/b", 0) + `jobcache_read_cache_bytes_total{fetch="eager"} 500
jobcache_read_cache_bytes_total{fetch="ondemand"} 100
jobcache_requested_external_bytes_total{fetch="eager"} 200
jobcache_read_external_bytes_total{fetch="eager",from="origin"} 50
jobcache_read_external_bytes_total{fetch="eager",from="peer"} 150
`
	u.metrics["n2"] = diskMetrics("/a", 1) + "jobcache_read_external_bytes_total{from=\"origin\"} 300\n"
	u.entry("n1", "a", v1alpha1.ReasonCached)
	u.entry("n1", "b", v1alpha1.ReasonCached)
	u.entry("n2", "a", v1alpha1.ReasonCached)

	assert.Equal(t, `NODE DISK USED AVAILABLE ENTRIES HIT RATIO SAVED FROM ORIGIN FROM PEERS
n1 all 2.0 KiB 4.0 KiB 2 75% 750 B 50 B 150 B
n1 /a 1.0 KiB 2.0 KiB 2 - - - -
n1 /b (unavailable) 1.0 KiB 2.0 KiB 0 - - - -
n2 /a 1.0 KiB 2.0 KiB 1 0% 0 B 300 B 0 B
n3 ? ? ? ? ? ? ? ?
TOTAL all 3.0 KiB 6.0 KiB 3 75% 450 B 350 B 150 B
n3 is not counted: no answer
`, u.text("top"))
	assert.Equal(t, top.Usage{Space: top.Space{UsedBytes: 1024, AvailableBytes: 2048, Entries: 1}, OriginBytes: 300}, decoded[top.Report](u, "top", "--node", "n2").Total)
	assert.ErrorContains(t, u.fails("top", u.editor()), "top needs cluster rights")
}

func TestPurgeSparesWhatIsInUse(t *testing.T) {
	u := newUser(t)
	u.resolved("wc", "a")
	u.create(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n1"}})
	const cached = v1alpha1.ReasonCached
	idle, older := u.entry("n1", "a", cached), u.entry("down", "a", cached, func(entry *v1alpha1.CacheEntry) { entry.Spec.Key = keyOf("an older version") })
	kept := []*v1alpha1.CacheEntry{
		u.entry("n1", "another", cached),
		u.entry("n2", "a", cached, func(entry *v1alpha1.CacheEntry) {
			entry.Status.RefCount, entry.Status.Jobs = 1, []v1alpha1.JobReference{{Namespace: "team", Kind: "Job", Name: "count"}}
		}),
		u.entry("n3", "a", cached, func(entry *v1alpha1.CacheEntry) {
			entry.Spec.RequestedBy = []v1alpha1.JobCacheReference{{Namespace: "team", Name: "model"}}
		}),
		u.entry("n4", "a", cached, func(entry *v1alpha1.CacheEntry) {
			entry.Spec.Key, entry.Spec.Visibility, entry.Spec.TenantNamespace = keyOf("theirs"), v1alpha1.Private, "team"
		}),
	}
	policy := func(entry *v1alpha1.CacheEntry) v1alpha1.EvictionPolicy {
		u.reload(entry)
		return entry.Spec.EvictionPolicy
	}
	assert.Contains(t, u.text("purge", "--all", "--dry-run"), "Would purge 4 entries (400 MiB).\nSpared 2 entries (200 MiB) in use.\n")
	assert.Len(t, decoded[purge.Report](u, "purge", "--node", "n1", "--dry-run").Entries, 2)
	assert.Len(t, decoded[purge.Report](u, "purge", "wc", "--node", "n1", "--dry-run").Entries, 1)
	assert.ErrorContains(t, u.fails("purge"), "say what to purge")
	assert.ErrorContains(t, u.fails("purge", "wc", "--all"), "say what to purge")
	assert.ErrorContains(t, u.fails("purge", ""), "give one JobCache's name")
	assert.ErrorContains(t, u.fails("purge", "--node", "typo"), `"typo" not found`)
	assert.ErrorContains(t, u.fails("purge", "wc", u.editor()), "purge needs cluster rights")
	require.Equal(t, v1alpha1.WhenExpired, policy(idle))

	command := u.start("purge", "wc")
	command.paused()
	assert.Equal(t, v1alpha1.WhenUnused, policy(idle))
	assert.Equal(t, v1alpha1.WhenUnused, policy(older))
	require.NoError(t, u.api.Delete(t.Context(), idle)) // as its agent would
	u.clock.Step(time.Minute)
	require.NoError(t, command.wait())
	assert.Equal(t, `NODE URI SIZE OUTCOME WHY
down https://origin.invalid/a 100 MiB Marked
n1 https://origin.invalid/a 100 MiB Purged
n2 https://origin.invalid/a 100 MiB Spared in use by 1 job: Job team/count
n3 https://origin.invalid/a 100 MiB Spared prefetched; end that with 'kubectl jobcache prefetch model --stop -n team'
Purged 1 entry (100 MiB).
Spared 2 entries (200 MiB) in use.
Marked 1 entry (100 MiB) for deletion once the agent is up and no job uses it.
`, strings.ReplaceAll(command.out.String(), "`", "'"))
	for _, entry := range kept {
		assert.Equal(t, v1alpha1.WhenExpired, policy(entry), entry.Spec.NodeName)
	}
}

func TestPurgeOfAJobCacheLeavesWhatOnlySharesAURI(t *testing.T) {
	u := newUser(t)
	jc := u.resolved("wc", "plain", "signed", "secret", "dir")
	jc.Spec.Files[1].URI += "?id=1"
	jc.Spec.Files[2].SecretRef = &v1alpha1.SecretReference{Name: "endpoint"}
	require.NoError(t, u.api.Update(t.Context(), jc))
	add := func(node, item, key, kind string, private bool) {
		u.entry(node, item, v1alpha1.ReasonCached, func(entry *v1alpha1.CacheEntry) {
			if entry.Spec.Key, entry.Spec.Type = keyOf(key), kind; private {
				entry.Spec.Visibility, entry.Spec.TenantNamespace = v1alpha1.Private, u.namespace
			}
		})
	}
	add("ours", "plain", "an older version", "File", false)
	add("ours", "signed", "signed", "File", true)
	add("ours", "dir", "dir", "Directory", false)
	add("theirs", "plain", "with a query", "File", true)
	add("theirs", "signed", "another query", "File", true)
	add("theirs", "signed", "no query", "File", false)
	add("theirs", "secret", "another endpoint", "File", false)
	add("theirs", "dir", "another include", "Directory", false)
	var nodes []string
	for _, entry := range decoded[purge.Report](u, "purge", "wc", "--dry-run").Entries {
		nodes = append(nodes, entry.Node)
	}
	assert.Equal(t, []string{"ours", "ours", "ours"}, nodes)
}

// findings runs doctor, which must fail, and gives a line for each finding.
func (u *user) findings(flags ...string) string {
	command := u.start(append([]string{"doctor", "-o", "json"}, flags...)...)
	require.ErrorContains(u, command.wait(), "fault")
	var report doctor.Report
	require.NoError(u, json.Unmarshal([]byte(command.out.raw()), &report))
	var lines strings.Builder
	for _, finding := range report.Findings {
		assert.Equal(u, finding.Verdict == doctor.Failed || finding.Verdict == doctor.Warning, finding.Fix != "", finding)
		fmt.Fprintln(&lines, finding.Verdict, finding.Check+":", finding.Detail)
	}
	return lines.String()
}

func TestDoctorNamesEachFault(t *testing.T) {
	u := newUser(t)
	assert.Contains(t, u.findings(), `OK API: jobcache.dev/v1alpha1 is served
Failed CSI driver: there is no CSIDriver jobcache.dev
Failed Controller: it has no pod
Failed Webhook: a labelled pod would start without its items
Failed Agents: there is none
Skipped Hosts: there is no agent
OK Keepers: none, so no item can be read on demand
Skipped Disks: no agent is ready to ask
`)

	for _, name := range []string{"good", "bare", "old", "unregistered", "crashing"} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
		node.Status.NodeInfo.KernelVersion = map[bool]string{true: "5.4.0-150-generic", false: "6.1.0"}[name == "old"]
		u.create(node)
	}
	ours := map[string]string{"app.kubernetes.io/name": "jobcache"}
	u.create(&storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: v1alpha1.DriverName}},
		&storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: "good"}, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: v1alpha1.DriverName, NodeID: "good"}}}},
		&appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: u.namespace, Name: "jobcache-keeper", Labels: ours}, Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: ours},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: ours}, Spec: u.component("controller", "good").Spec},
		}})
	u.component("controller", "old", corev1.ContainerStatus{Name: "controller", Image: "jobcache:v2", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"}}})
	u.component("agent", "crashing", corev1.ContainerStatus{Name: "agent", LastTerminationState: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Message: "starting\nset kubeletDir\n"}}})
	for _, node := range []string{"good", "old", "unregistered"} {
		u.component("agent", node)
		u.component("keeper", node)
	}
	u.metrics["good"], u.metrics["old"] = diskMetrics("/a", 1)+diskMetrics("/b", 0), diskMetrics("/a", 1)
	jc := u.resolved("wc", "a")
	u.setStatus(jc, func() { jc.Status.Conditions[0] = u.condition(v1alpha1.ConditionReady, "NotFound", "", false, 1) })

	assert.Contains(t, u.findings(), `OK CSI driver: jobcache.dev is declared
Warning Controller: cannot pull jobcache:v2: controller-old on old
Failed Webhook: a labelled pod would start without its items
Failed Agents: keeps ending with "set kubeletDir": agent-crashing on crashing
Failed Agents: Linux is older than 5.12: old
Failed Agents: kubelet does not know the driver: unregistered
Warning Agents: nodes without one, where a labelled pod would wait: bare
OK Hosts: none is known to need other directories
Warning Keepers: nodes without one, where on-demand reads would not outlast the agent: crashing
Failed Disks: full, read-only, failing or missing: /b on good
Warning Disks: the metrics cannot be read: unregistered
Warning JobCaches: not ready: wc (NotFound)
`)
	assert.Contains(t, u.findings(u.editor()), "Skipped Controller: it needs more rights\nFailed Webhook:")
}
