//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func TestPrefetchKeepsNodesFilled(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	old, next := w.origin.Put("old", noise(20, mib)), w.origin.Put("next", noise(21, mib))
	w.origin.RequireToken("open-sesame")
	w.Create(t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: "token"}, StringData: map[string]string{"token": "open-sesame\n"}})
	spec := files(old + "#model")
	spec.Files[0].SecretRef = &v1alpha1.SecretReference{Name: "token"}
	spec.Retention = &metav1.Duration{}
	spec.Prefetch = &v1alpha1.Prefetch{
		NodeSelector: &metav1.LabelSelector{MatchLabels: map[string]string{w.ns: "yes"}},
		Tolerations:  []corev1.Toleration{{Key: "own", Operator: corev1.TolerationOpExists}},
	}
	jc := w.jobCache("model", spec)
	w.waitReason(jc, v1alpha1.ConditionPrefetched, v1alpha1.ReasonTooFewNodes)
	held := func(nodes int32) {
		w.WaitFor(t, jc, fmt.Sprintf("to be on %d nodes", nodes), func() error {
			if jc.Status.NodeCounts != (v1alpha1.NodeCounts{Ready: nodes}) {
				return fmt.Errorf("its counts are %+v", jc.Status.NodeCounts)
			}
			return nil
		})
		w.waitReason(jc, v1alpha1.ConditionPrefetched, v1alpha1.ReasonCached)
	}

	var added string
	step(t, "a node that comes to match is filled, and so is a new one", func() {
		w.Kubectl(t, "label", "node", "n1", w.ns+"=yes")
		t.Cleanup(func() { w.Kubectl(t, "label", "node", "n1", w.ns+"-") })
		held(1)
		added = w.AddNode(t, "--register-with-taints=own=yes:NoSchedule", "--node-labels="+w.ns+"=yes")
		held(2)
		entry := w.waitRefs(added, old, 0)
		assert.Equal(t, []v1alpha1.JobCacheReference{{Namespace: w.ns, Name: "model"}}, entry.Spec.RequestedBy)
		assert.Nil(t, entry.Status.EvictionTime)
	})

	step(t, "a pod finds it there, even after the agent's restart", func() {
		w.origin.ResetCounts()
		w.Delete(t, w.Agent(t, added))
		w.Agent(t, added)
		assert.Equal(t, sum(noise(20, mib)), w.run("task", "model", "sha256sum </jobcache/model", func(pod *corev1.PodTemplateSpec) { pod.Spec.NodeName = added }))
		assert.Less(t, w.origin.Sent("").Bytes, int64(mib/64), "a check reads at most the file's head")
		assert.Zero(t, w.Metrics(t, w.Agent(t, added)).Sum("jobcache_read_external_bytes_total"))
	})

	step(t, "the old revision stays until the new one is whole", func() {
		gate := w.origin.Hold("next", 1000)
		w.edit(jc, func() { jc.Spec.Files[0].URI = next + "#model" })
		w.reached(gate)
		w.waitEntry("n1", next, "to be under way", func(entry *v1alpha1.CacheEntry) bool { return len(entry.Status.Conditions) > 0 })
		w.waitReason(jc, v1alpha1.ConditionPrefetched, v1alpha1.ReasonFetching)
		older := w.waitRefs("n1", old, 0)
		assert.NotEmpty(t, older.Spec.RequestedBy)
		gate.Release()
		held(2)
		w.waitEvicted(older)
	})

	step(t, "nodeCount follows nodes as they go, and deletion lets go", func() {
		w.RemoveNode(t, added)
		w.edit(jc, func() { jc.Spec.Prefetch = &v1alpha1.Prefetch{NodeCount: new(int32(1))} })
		held(1)
		kept := w.waitRefs("n1", next, 0)
		assert.NotEmpty(t, kept.Spec.RequestedBy, "a node that holds it is chosen first")
		w.Delete(t, jc)
		w.waitEvicted(kept)
	})
}
