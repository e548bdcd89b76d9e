package placement

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func TestAPodBehindAnotherGateMakesItsNodeBusyOnlyForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newNodeCache()
		pending := func() (count int32) {
			f.assume(&corev1.Pod{}, func(nodes map[string]*node) choice {
				if nodes["warm"] != nil {
					count = nodes["warm"].pending
				}
				return choice{}
			})
			return count
		}
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "queued"}}
		pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.org/queue"}, gate}
		f.updatePod(pod, true)

		pod.Annotations = map[string]string{v1alpha1.AnnotationPreferredNodes: "warm"}
		pod.Spec.SchedulingGates = pod.Spec.SchedulingGates[:1]
		f.updatePod(pod, true)
		assert.EqualValues(t, 1, pending())

		time.Sleep(gatedPodCountsFor + time.Second)
		assert.Zero(t, pending())
		f.updatePod(pod, true)
		assert.Zero(t, pending(), "an update of the pod does not count it again")

		pod.Spec.SchedulingGates = nil
		f.updatePod(pod, true)
		assert.EqualValues(t, 1, pending())
	})
}
