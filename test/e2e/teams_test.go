//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// team returns a world with another namespace and the same origin.
func (w *world) team(labels ...map[string]string) *world {
	other := *w
	other.ns = w.Namespace(w.t, labels...)
	return &other
}

func (w *world) plugin(args ...string) (string, error) {
	return sandbox.Run(sandbox.RepositoryPath("bin/kubectl-jobcache"), append(args, "--namespace", w.ns)...)
}

// waitPlugin waits until the plugin prints something that has all the texts, whether it succeeds or not.
func (w *world) waitPlugin(args []string, texts ...string) {
	w.t.Helper()
	sandbox.Eventually(w.t, fmt.Sprint(args, " to show ", texts), func(context.Context) error {
		out, err := w.plugin(args...)
		printed := strings.Join(strings.Fields(fmt.Sprint(out, err)), " ")
		for _, text := range texts {
			if !strings.Contains(printed, text) {
				return fmt.Errorf("it shows %s", printed)
			}
		}
		return nil
	})
}

func TestFiveNamespacesShareOnePrivateModel(t *testing.T) {
	t.Parallel()
	owner := newWorld(t)
	const token, read = "licence-key", "cd /jobcache; cat weights streamed paged | sha256sum"
	parts := [][]byte{noise(1, 3*mib), noise(2, 2*mib), noise(3, 2*mib)}
	whole := sum(slices.Concat(parts...))
	digest := strings.Fields(sum(parts[0]))[0]
	owner.origin.RequireToken(token)
	owner.secret("key", map[string][]byte{"token": []byte(token)})
	licence := map[string]string{"licence": owner.ns}
	spec := files(owner.origin.Put("weights", parts[0]), owner.origin.Put("streamed", parts[1]), owner.origin.Put("paged", parts[2]))
	for i, policy := range []v1alpha1.FetchPolicy{v1alpha1.Eager, v1alpha1.Streaming, v1alpha1.OnDemand} {
		spec.Files[i].FetchPolicy, spec.Files[i].SecretRef = policy, &v1alpha1.SecretReference{Name: "key"}
	}
	spec.Files[0].SHA256 = digest
	spec.ShareWith = &v1alpha1.ShareWith{NamespaceSelector: &metav1.LabelSelector{MatchLabels: licence}}
	jc, reference := owner.jobCache("model", spec), owner.ns+"/model"
	shared, onN1 := sandbox.Annotation(v1alpha1.AnnotationNamespace, owner.ns), sandbox.At("n1")
	var teams []*world
	for range 5 {
		teams = append(teams, owner.team(licence))
	}
	dropped := teams[0]

	var running *corev1.Pod
	step(t, "each way of naming it gives the one copy", func() {
		running = dropped.start("running", "model", shared, onN1, inJob("run"))
		assert.Equal(t, whole, teams[1].run("label", "model", read, shared, onN1))
		assert.Equal(t, whole, owner.RunPod(t, sandbox.Pod(teams[2].ns, "volume", read, sandbox.CSIVolume(reference, "/jobcache"), onN1)))
		own := files(owner.Origin(t).Put("own", nil))
		own.MountPath = "/own"
		teams[3].jobCache("own", own)
		assert.Equal(t, whole, teams[3].run("also", "own", read, sandbox.Annotation(v1alpha1.AnnotationAlsoUse, reference), onN1))
		owner.WaitFor(t, jc, "to be on a node", func() error {
			if jc.Status.NodeCounts.Ready == 0 || len(jc.Status.UsedBy) < 4 {
				return fmt.Errorf("its status is %+v", jc.Status)
			}
			return nil
		})
		placed := teams[4].pod("placed", "model", read, shared)
		assert.Equal(t, whole, owner.RunPod(t, placed))
		assert.Contains(t, owner.WaitEvent(t, placed, "Preferred").Message, "Preferred n1")
		for i, name := range []string{"weights", "streamed", "paged"} {
			assert.InDelta(t, len(parts[i]), owner.origin.Sent(name).Bytes, 4096, name)
		}
		owner.waitEntry("n1", spec.Files[0].URI, "to show its holder", func(entry *v1alpha1.CacheEntry) bool {
			return entry.Status.HeldBy == dropped.ns && entry.Status.Item == "weights" && entry.Status.Size == "3.0 MiB"
		})
	})

	step(t, "a user sees it with no rights in the owner's namespace", func() {
		owner.Kubectl(t, "create", "rolebinding", "viewer", "--namespace", dropped.ns, "--clusterrole", "view", "--user", dropped.ns)
		dropped.waitPlugin([]string{"status", reference, "--as", dropped.ns}, "is ready", "weights 3.0 MiB Private", "Pods: running")
		listed := owner.Kubectl(t, "get", "sjc", "--namespace", dropped.ns, "--as", dropped.ns, "--output", "yaml")
		assert.NotContains(t, listed, sandbox.Address)
		owner.waitPlugin([]string{"status", "model"}, "Label/run in "+dropped.ns)
	})

	step(t, "an outsider gets nothing by label, annotation, volume or digest", func() {
		outsider := owner.team()
		own := files(owner.Origin(t).Put("own", nil))
		own.MountPath = "/own"
		outsider.jobCache("own", own)
		guess := files(owner.Origin(t).Put("weights", noise(9, len(parts[0]))))
		guess.Files[0].SHA256 = digest
		outsider.jobCache("guess", guess)
		byVolume := sandbox.Pod(outsider.ns, "volume", read, sandbox.CSIVolume(reference, "/jobcache"), onN1)
		owner.Create(t, byVolume)
		outsider.waiting("shares no JobCache", "label", "model", read, shared)
		outsider.waiting("shares no JobCache", "also", "own", read, sandbox.Annotation(v1alpha1.AnnotationAlsoUse, reference))
		outsider.waiting("ChecksumMismatch", "digest", "guess", read, onN1)
		owner.WaitEvent(t, byVolume, "shares no JobCache")
		owner.WaitPhase(t, byVolume, corev1.PodPending)
		assert.Empty(t, owner.mounts(byVolume))
		assert.Empty(t, owner.Kubectl(t, "get", "sjc", "--namespace", outsider.ns, "--output", "name"))
	})

	step(t, "a namespace that is dropped gets no new pod, and its running one reads on", func() {
		owner.Kubectl(t, "label", "namespace", dropped.ns, "licence-")
		late := sandbox.Pod(dropped.ns, "late", read, sandbox.CSIVolume(reference, "/jobcache"), onN1, inJob("run"))
		owner.Create(t, late)
		owner.WaitEvent(t, late, "shares no JobCache")
		assert.Equal(t, whole, owner.Exec(t, running, read))
	})
}

func TestANamespaceThatAsksForTenTimesTheCacheHarmsNoOther(t *testing.T) {
	w := newWorld(t)
	const disk, size = "/var/lib/teams", 8 * mib
	for _, node := range w.Nodes(t) {
		w.OnNode(t, node, `rm -rf "$1"; mkdir "$1"`, disk)
	}
	w.reinstall(sandbox.Values{
		"cache": sandbox.Values{"disks": []sandbox.Values{{"path": disk, "capacity": "40Mi"}}},
		"agent": sandbox.Values{"metricsByNamespace": true},
	})
	hog, onN1 := w.team(), sandbox.At("n1")
	model := w.origin.Put("model", noise(0, 12*mib))
	w.jobCache("model", files(model))
	w.run("first", "model", "true", onN1)
	w.waitRefs("n1", model, 0)
	requireModelKept := func(pod string) {
		w.run(pod, "model", "true", onN1)
		require.InDelta(t, 12*mib, w.origin.Sent("model").Bytes, 4096)
		w.waitRefs("n1", model, 0)
	}
	var parts []string
	for i := range 50 {
		parts = append(parts, w.origin.Put(fmt.Sprint("part-", i), noise(byte(i+1), size)))
	}

	step(t, "with no quota, its prefetches and pages evict only its own", func() {
		spec := files(parts...)
		spec.Prefetch = &v1alpha1.Prefetch{NodeSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelHostname: "n1"}}}
		spec.Retention = &metav1.Duration{Duration: 87600 * time.Hour}
		all := hog.jobCache("all", spec)
		hog.waitReason(all, v1alpha1.ConditionPrefetched, "NoSpace")
		w.Delete(t, all)
		scan := files(parts[:10]...)
		for i := range scan.Files {
			scan.Files[i].FetchPolicy = v1alpha1.OnDemand
		}
		hog.jobCache("scan", scan)
		assert.Equal(t, fmt.Sprintln(10*size), hog.run("scan", "scan", "cat /jobcache/* | wc -c", onN1))
		requireModelKept("second")
	})

	var pods []*corev1.Pod
	step(t, "past its quota only it waits", func() {
		_, err := sandbox.Run(need.Program(t, "kubectl"), "annotate", "namespace", hog.ns, v1alpha1.AnnotationQuota+"=half")
		require.ErrorContains(t, err, "must be a size")
		w.Kubectl(t, "annotate", "namespace", hog.ns, v1alpha1.AnnotationQuota+"=50%")
		for i := range 2 {
			hog.jobCache(fmt.Sprint("part-", i), files(parts[i]))
			pods = append(pods, hog.start(fmt.Sprint("holds-", i), fmt.Sprint("part-", i), onN1))
		}
		hog.jobCache("one-more", files(parts[2]))
		hog.jobCache("the-rest", files(parts[3:]...))
		rest := hog.pod("the-rest", "the-rest", "true")
		w.Create(t, rest)
		more := hog.waiting("QuotaExceeded", "one-more", "one-more", "true", onN1)
		assert.Contains(t, w.WaitEvent(t, more, "QuotaExceeded").Message, "its pods hold 16 MiB of a quota of 20 MiB")
		w.WaitEvent(t, rest, "can make room for its 376 MiB")
		w.WaitEvent(t, rest, "QuotaExceeded")
		w.Delete(t, rest)
		requireModelKept("third")

		w.waitPlugin([]string{"doctor"}, "namespaces at their quota: "+hog.ns+" on n1 (16 MiB of 20 MiB; 1 volume waits)")
		w.waitPlugin([]string{"top", "namespaces", "--node", "n1"}, "of 20 MiB on n1")
		assert.EqualValues(t, 20*mib, w.Metrics(t, w.Agent(t, "n1")).Sum("jobcache_tenant_quota_bytes"))
		w.Delete(t, pods[1])
		w.output(more)
	})

	step(t, "a pod goes where there is room, against its own preference", func() {
		w.jobCache("large", files(w.origin.Put("large", noise(99, 34*mib))))
		sandbox.Eventually(t, "n1 to report its room", func(ctx context.Context) error {
			var cache v1alpha1.NodeCache
			if err := w.Client.Get(ctx, client.ObjectKey{Name: "n1"}, &cache); err != nil || cache.Status.Room != "32 MiB" {
				return fmt.Errorf("%+v: %w", cache.Status, err)
			}
			return nil
		})
		pod := w.pod("large", "large", "true", func(pod *corev1.PodTemplateSpec) {
			pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
				PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 100, Preference: corev1.NodeSelectorTerm{
					MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{"n1"}}},
				}}},
			}}
		})
		w.RunPod(t, pod)
		assert.NotEqual(t, "n1", pod.Spec.NodeName)
		assert.Contains(t, w.WaitEvent(t, pod, "Preferred").Message, "nodes avoided for lack of room or quota: 1")
	})
}
