package controllers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/placement"
)

func TestPlacementRemovesOnlyItsOwnGateWhenOthersStay(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{}, 1)
	p.awaitPreference(p.names(1))
	for _, others := range [][]string{
		{"scheduling.volcano.sh/queue-allocation-gate"},
		{"example.org/first", "kueue.x-k8s.io/not-one-of-kueues"},
	} {
		pod := p.draft(gatedBy(others...))
		p.create(pod)
		eventually(t, func(c *assert.CollectT) {
			pod = &corev1.Pod{ObjectMeta: pod.ObjectMeta}
			require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(pod), pod))
			require.False(c, placement.Gated(pod))
		})
		assert.Equal(t, newPod("", gatedBy(others...)).Spec.SchedulingGates, pod.Spec.SchedulingGates)
		assert.Equal(t, p.names(1), preferenceOf(pod))
	}
}
