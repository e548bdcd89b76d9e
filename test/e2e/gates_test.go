//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/test/sandbox"
)

func gatedBy(names ...string) sandbox.Option {
	return func(pod *corev1.PodTemplateSpec) {
		for _, name := range names {
			pod.Spec.SchedulingGates = append(pod.Spec.SchedulingGates, corev1.PodSchedulingGate{Name: name})
		}
	}
}

// liftWhenLast acts as a gate controller that lifts its gate only when the pod has no other, as Volcano does.
func (w *world) liftWhenLast(pod *corev1.Pod, gate string) {
	w.t.Helper()
	w.WaitFor(w.t, pod, "to have only the gate "+gate, func() error {
		if gates := pod.Spec.SchedulingGates; !slices.Equal(gates, []corev1.PodSchedulingGate{{Name: gate}}) {
			return fmt.Errorf("it has %v", gates)
		}
		return nil
	})
	w.edit(pod, func() { pod.Spec.SchedulingGates = nil })
}

func TestOtherSchedulingGates(t *testing.T) {
	t.Parallel()
	const kueue, volcano, unknown = "kueue.x-k8s.io/admission", "scheduling.volcano.sh/queue-allocation-gate", "example.org/last"
	w := newWorld(t)
	uri := w.origin.Put("model", noise(1, mib))
	spec := files(uri)
	spec.Placement.MaxPodsPerNode, spec.Placement.MaxPendingPodsPerNode = 1000, 1000 // Other tests' pods count too.
	w.jobCache("model", spec)
	w.run("warms", "model", "true", sandbox.At("n2"))
	w.waitRefs("n2", uri, 0)

	queued := w.pod("queued", "model", "true", gatedBy(kueue, volcano))
	w.Create(t, queued)
	for i, gate := range []string{volcano, unknown} {
		pod := w.pod(fmt.Sprint("last-", i), "model", "true", gatedBy(gate))
		w.Create(t, pod)
		w.liftWhenLast(pod, gate)
		w.WaitPhase(t, pod, corev1.PodSucceeded)
		assert.NotNil(t, pod.Spec.Affinity, gate)
		assert.Contains(t, preferredBy(pod), "n2", gate)
	}

	// By now Kueue has held its pod for longer than any other gate is waited for.
	w.edit(queued, func() {
		assert.Len(t, queued.Spec.SchedulingGates, 3)
		queued.Spec.SchedulingGates = queued.Spec.SchedulingGates[1:]
		queued.Spec.NodeSelector = map[string]string{corev1.LabelHostname: "n1"}
	})
	w.liftWhenLast(queued, volcano)
	w.WaitPhase(t, queued, corev1.PodSucceeded)
	assert.NotContains(t, preferredBy(queued), "n2", "the ranking saw the selector")
}
