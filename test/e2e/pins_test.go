//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/plugin/status"
	"github.com/jobcache/jobcache/test/sandbox"
)

const catTable = "cat /jobcache/table"

// unretained is a spec of one file named table, which nodes drop as soon as no job uses it.
func unretained(uri string) v1alpha1.JobCacheSpec {
	spec := files(uri + "#table")
	spec.Retention = &metav1.Duration{}
	return spec
}

// storedPins returns the ConfigMaps of the namespace's pins.
func (w *world) storedPins(ctx context.Context) ([]corev1.ConfigMap, error) {
	var list corev1.ConfigMapList
	err := w.Client.List(ctx, &list, client.InNamespace(sandbox.Release), client.MatchingLabels{"jobcache.dev/kind": "pin"})
	return slices.DeleteFunc(list.Items, func(pin corev1.ConfigMap) bool { return !strings.Contains(pin.Data["pin.json"], `"`+w.ns+`"`) }), err
}

// waitPins waits until the namespace has at most this many pins that are in use, and that many in all.
func (w *world) waitPins(inUse, all int) {
	w.t.Helper()
	sandbox.Eventually(w.t, fmt.Sprintf("at most %d pins, %d in use", all, inUse), func(ctx context.Context) error {
		pins, err := w.storedPins(ctx)
		found := len(pins)
		pins = slices.DeleteFunc(pins, func(pin corev1.ConfigMap) bool { return pin.Annotations["jobcache.dev/unused-since"] != "" })
		if err == nil && (found > all || len(pins) > inUse) {
			err = fmt.Errorf("there are %d, %d in use", found, len(pins))
		}
		return err
	})
}

// outlastRetention returns once a retention of 0 has passed for the pins that are unused now: a lone pod's, made later, has gone.
func (w *world) outlastRetention(jobCache string) {
	w.t.Helper()
	before, err := w.storedPins(w.t.Context())
	require.NoError(w.t, err)
	w.Delete(w.t, w.start("witness", jobCache))
	w.waitPins(len(before), len(before))
}

func (w *world) deletePins() {
	w.t.Helper()
	pins, err := w.storedPins(w.t.Context())
	require.NoError(w.t, err)
	require.NotEmpty(w.t, pins)
	for i := range pins {
		require.NoError(w.t, client.IgnoreNotFound(w.Client.Delete(w.t.Context(), &pins[i])))
	}
}

// waitPod waits for the namespace's one pod that has a label, is not being deleted, and is in a phase.
func (w *world) waitPod(key, value string, phase corev1.PodPhase) (pod *corev1.Pod) {
	w.t.Helper()
	sandbox.Eventually(w.t, fmt.Sprintf("one %s pod with %s=%s", phase, key, value), func(ctx context.Context) error {
		var pods corev1.PodList
		if err := w.Client.List(ctx, &pods, client.InNamespace(w.ns), client.MatchingLabels{key: value}); err != nil {
			return err
		}
		found := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return pod.DeletionTimestamp != nil || pod.Status.Phase != phase })
		if len(found) != 1 {
			return fmt.Errorf("there are %d", len(found))
		}
		pod = &found[0]
		return nil
	})
	return pod
}

func TestSuspendedJobKeepsItsPinAndAFinishedOneLeavesNone(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	jc := w.jobCache("table", unretained(w.origin.Put("v1", []byte("one"))))
	job := sandbox.Job(w.ns, "train", 1, "trap 'exit 1' TERM; until [ -e /tmp/done ]; do sleep 0.2; done", sandbox.Use("table"))
	w.Create(t, job)
	first := w.waitPod(batchv1.JobNameLabel, job.Name, corev1.PodRunning)

	w.edit(job, func() { job.Spec.Suspend = new(true) })
	w.WaitGone(t, first)
	w.edit(jc, func() { jc.Spec = unretained(w.origin.Put("v2", []byte("two"))) })
	w.outlastRetention("table")
	w.edit(job, func() { job.Spec.Suspend = new(false) })
	second := w.waitPod(batchv1.JobNameLabel, job.Name, corev1.PodRunning)
	require.Equal(t, "one", w.Exec(t, second, catTable))

	_, _ = w.TryExec(second, "touch /tmp/done") // The pod may end before the command does.
	w.WaitComplete(t, job)
	w.waitPins(0, 0)
}

func TestSparkApplicationsOfOneNotebookAreSeparateJobs(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	notebook, driver := w.StartPod(t, sandbox.Pod(w.ns, "notebook", sandbox.Idle)), w.start("driver", "table")
	executor := func(name, application string, owner *corev1.Pod) string {
		return w.run(name, "table", catTable, sandbox.Label("spark-app-selector", application), func(pod *corev1.PodTemplateSpec) {
			pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("Pod"))}
		})
	}
	assert.Equal(t, "one", executor("first-1", "first", notebook))
	w.origin.Put("table", []byte("two"))
	assert.Equal(t, "two", executor("second-1", "second", notebook))
	assert.Equal(t, "one", executor("first-2", "first", notebook))
	assert.Equal(t, "one", executor("third-1", "third", driver), "its driver reads the same files")
}

func TestDeletedPinIsRecoveredFromAPod(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	jc := w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	old := w.start("old-1", "table", inJob("old"), sandbox.At("n1"))
	w.origin.Put("table", []byte("two"))
	current := w.start("new", "table")
	w.deletePins()
	require.Equal(t, "one", w.run("old-2", "table", catTable, inJob("old"), sandbox.At("n2")))

	sandbox.Eventually(t, "status to show both revisions", func(context.Context) error {
		var report status.Report
		out, err := sandbox.Run("env", "PATH="+sandbox.RepositoryPath("bin")+":"+os.Getenv("PATH"),
			"kubectl", "jobcache", "status", jc.Name, "--namespace", w.ns, "-o", "json")
		if err != nil || json.Unmarshal([]byte(out), &report) != nil {
			return fmt.Errorf("%s: %w", out, err)
		}
		shown, versions := map[string][]string{}, map[string]bool{}
		for _, revision := range report.Revisions {
			shown[revision.ID] = revision.Pods
			for _, item := range revision.Items {
				versions[item.Version] = true
			}
		}
		want := map[string][]string{old.Labels[v1alpha1.LabelRevision]: {old.Name}, current.Labels[v1alpha1.LabelRevision]: {current.Name}}
		if len(want) != 2 || len(versions) != 2 || !assert.ObjectsAreEqual(want, shown) {
			return fmt.Errorf("it shows %+v, and the pods' labels say %v", report.Revisions, want)
		}
		return nil
	})
}

func TestDeletedPinIsRecoveredFromANodesReference(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	node, there := w.ownNode()
	uri := w.origin.Put("v1", []byte("one"))
	jc := w.jobCache("table", files(uri+"#table"))
	cutOff := w.start("old-1", "table", inJob("old"), there)
	w.waitRefs(node, uri, 1)
	w.StopNode(t, node)
	require.NoError(t, w.Client.Delete(t.Context(), cutOff, client.GracePeriodSeconds(0)))
	w.edit(jc, func() { jc.Spec = files(w.origin.Put("v2", []byte("two")) + "#table") })
	w.waitPins(0, 1)
	w.deletePins()
	assert.Equal(t, "one", w.run("old-2", "table", catTable, inJob("old"), sandbox.At("n1")))
}

func TestPinnedJobIsToldThatAnItemWithADigestHasChanged(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	uri := w.origin.Put("table", []byte(w.ns))
	spec := files(uri)
	spec.Files[0].SHA256 = sha256Of([]byte(w.ns))
	w.jobCache("table", spec)
	require.Equal(t, w.ns, w.run("old-1", "table", catTable, inJob("old"), sandbox.At("n1")))
	w.origin.Put("table", []byte(strings.ToUpper(w.ns)))
	w.purge(uri, "n1")
	w.waiting("SourceChanged", "old-2", "table", catTable, inJob("old"), sandbox.At("n1"))
}
