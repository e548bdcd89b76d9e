//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/test/sandbox"
)

// service creates a workload of one replica, named web, that uses the JobCache table. It returns its pod template too.
func (w *world) service(kind string) (client.Object, *corev1.PodTemplateSpec) {
	set := sandbox.DaemonSet(w.ns, "web", sandbox.Idle, sandbox.Use("table"), sandbox.At("n1"), sandbox.Label("version", "1"))
	object, template := client.Object(set), &set.Spec.Template
	switch kind {
	case "deployment":
		d := &appsv1.Deployment{ObjectMeta: set.ObjectMeta, Spec: appsv1.DeploymentSpec{Selector: set.Spec.Selector, Template: *template}}
		object, template = d, &d.Spec.Template
	case "statefulset":
		s := &appsv1.StatefulSet{ObjectMeta: set.ObjectMeta, Spec: appsv1.StatefulSetSpec{Selector: set.Spec.Selector, Template: *template}}
		object, template = s, &s.Spec.Template
	}
	w.Create(w.t, object)
	return object, template
}

func TestRolloutUndoBringsTheOldBytesBack(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"deployment", "statefulset", "daemonset"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			v1 := w.origin.Put("v1", []byte("one"))
			jc := w.jobCache("table", unretained(v1))
			object, template := w.service(kind)
			first := w.waitPod("version", "1", corev1.PodRunning)

			w.edit(jc, func() { jc.Spec = unretained(w.origin.Put("v2", []byte("two"))) })
			w.edit(object, func() { template.Labels["version"] = "2" })
			require.Equal(t, "two", w.Exec(t, w.waitPod("version", "2", corev1.PodRunning), catTable))
			w.WaitGone(t, first)
			w.outlastRetention("table")
			w.Kubectl(t, "rollout", "undo", kind+"/web", "--namespace", w.ns)
			undone := w.waitPod("version", "1", corev1.PodRunning)
			require.Equal(t, "one", w.Exec(t, undone, catTable))

			// Now neither the source nor a node has the old bytes, and no pod runs on them.
			w.origin.Delete("v1")
			w.Kubectl(t, "rollout", "undo", kind+"/web", "--namespace", w.ns)
			w.WaitGone(t, undone)
			w.waitPod("version", "2", corev1.PodRunning)
			w.purge(v1, "n1")
			w.Kubectl(t, "rollout", "undo", kind+"/web", "--namespace", w.ns)
			w.WaitEvent(t, w.waitPod("version", "1", corev1.PodPending), "kubectl rollout restart "+kind+"/web")

			w.Delete(t, object)
			w.waitPins(0, 0)
		})
	}
}

// replicaOn has a DaemonSet that selects the namespace's label put a pod on a node, and returns that pod.
func (w *world) replicaOn(node string) *corev1.Pod {
	w.Kubectl(w.t, "label", "node", node, w.ns+"=yes")
	w.t.Cleanup(func() { w.Kubectl(w.t, "label", "node", node, w.ns+"-") })
	var pods corev1.PodList
	sandbox.Eventually(w.t, "a pod on "+node, func(ctx context.Context) error {
		err := w.Client.List(ctx, &pods, client.InNamespace(w.ns), client.MatchingFields{"spec.nodeName": node})
		if err == nil && len(pods.Items) == 0 {
			err = fmt.Errorf("there is none on %s", node)
		}
		return err
	})
	return &pods.Items[0]
}

func (w *world) daemonSetOnLabelledNodes() {
	w.Create(w.t, sandbox.DaemonSet(w.ns, "service", sandbox.Idle, sandbox.Use("table"), func(pod *corev1.PodTemplateSpec) {
		pod.Spec.NodeSelector = map[string]string{w.ns: "yes"}
		pod.Spec.Tolerations = []corev1.Toleration{{Key: "own", Operator: corev1.TolerationOpExists}}
	}))
}

func TestServiceMovesOnOnlyWhenNoPodOfItRuns(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	w.daemonSetOnLabelledNodes()
	first := w.replicaOn("n1")
	w.WaitPhase(t, first, corev1.PodRunning)
	// The pod keeps its link to the file, but no peer can have it.
	w.OnNode(t, "n1", `rm "$1/entries/$2"*/data`, storeDir, w.waitRefs("n1", w.origin.URL("table"), 1).Spec.Key)
	w.origin.Put("table", []byte("two"))

	second := w.replicaOn("n2")
	require.Contains(t, w.WaitEvent(t, second, "SourceChanged").Message, "kubectl rollout restart daemonset/service")
	w.WaitPhase(t, second, corev1.PodPending)
	assert.Equal(t, "one", w.Exec(t, first, catTable))

	w.Kubectl(t, "label", "node", "n1", w.ns+"=no", "--overwrite")
	w.purge(w.origin.URL("table"), "n1")
	assert.Equal(t, corev1.EventTypeWarning, w.WaitEvent(t, second, "moves on").Type)
	w.WaitPhase(t, second, corev1.PodRunning)
	assert.Equal(t, "two", w.Exec(t, second, catTable))
}

func TestTooLargeOnOneNodeDoesNotMoveAService(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	small := w.AddNodeOfSize(t, "1G", "--register-with-taints=own=yes:NoSchedule")
	large := filepath.Join(t.TempDir(), "large")
	require.NoError(t, os.WriteFile(large, nil, 0o600))
	require.NoError(t, os.Truncate(large, 520*mib))
	jc := w.jobCache("table", files(w.origin.PutFile("large", large)+"#table"))
	w.daemonSetOnLabelledNodes()
	first := w.replicaOn("n1")
	w.WaitPhase(t, first, corev1.PodRunning)

	w.edit(jc, func() { jc.Spec = files(w.origin.Put("small", []byte("two")) + "#table") })
	w.WaitEvent(t, w.replicaOn(small), "TooLarge")
	w.Delete(t, first)
	next := w.WaitRunningOn(t, w.ns, "n1")
	assert.Equal(t, fmt.Sprintln(520*mib), w.Exec(t, next, "stat -c %s /jobcache/table"))
}
