package controllers_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// reportRoom writes the NodeCache of a cache of 100 bytes, of which the pool's own pods hold podBytes.
func (p *pool) reportRoom(index int, room, podBytes int64) {
	object := &v1alpha1.NodeCache{ObjectMeta: metav1.ObjectMeta{Name: p.agents[index].node.Name}}
	_, err := controllerutil.CreateOrUpdate(p.Context(), cluster.api, object, func() error {
		object.Status = v1alpha1.NodeCacheStatus{
			CapacityBytes: 100, RoomBytes: room, LargestRoomBytes: room, ReportTime: metav1.Now(),
			Namespaces: []v1alpha1.NamespaceUsage{{Name: p.namespace, PodBytes: podBytes}},
		}
		return nil
	})
	require.NoError(p, err)
}

// awaitAvoidance waits until a pod with these options is steered away from exactly these nodes.
func (p *pool) awaitAvoidance(nodes []string, options ...podOption) *corev1.Pod {
	p.Helper()
	return p.probe(nodes, func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(softTerms(pod), func(term corev1.PreferredSchedulingTerm) bool {
			expressions := term.Preference.MatchExpressions
			return len(expressions) == 1 && expressions[0].Operator == corev1.NodeSelectorOpNotIn &&
				slices.Equal(expressions[0].Values, slices.Sorted(slices.Values(nodes)))
		})
	}, options...)
}

func TestPlacementAvoidsNodesWithNoRoom(t *testing.T) {
	p := newPool(t, 4)
	p.warm(v1alpha1.Placement{}, 0)
	p.reportRoom(0, 0, 0) // It has the data, so it needs no room.
	p.reportRoom(1, 4, 0)
	p.reportRoom(2, 50, 48)
	placed := p.awaitAvoidance(p.names(1))
	assert.Equal(t, p.names(0), preferenceOf(placed))
	assert.Nil(t, placed.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution)

	p.setQuota("50%")
	spread := func(pod *corev1.Pod) {
		pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{
			{MaxSkew: 1, TopologyKey: corev1.LabelHostname, WhenUnsatisfiable: corev1.ScheduleAnyway},
		}
	}
	assert.Empty(t, preferenceOf(p.awaitAvoidance(p.names(1, 2), spread)))

	own := corev1.PreferredSchedulingTerm{Weight: 100, Preference: corev1.NodeSelectorTerm{MatchFields: []corev1.NodeSelectorRequirement{
		{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: p.names(1)},
	}}}
	placed = p.awaitAvoidance(p.names(1, 2), spread, func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{own},
		}}
	})
	assert.Len(t, softTerms(placed), 4, "room outweighs the pod's own preference")
	copied := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "copy", Labels: placed.Labels, Annotations: placed.Annotations}, Spec: placed.Spec}
	p.create(copied)
	assert.Equal(t, []corev1.PreferredSchedulingTerm{own}, softTerms(copied))
}

func TestAPodThatFitsNowhereIsToldAndUngated(t *testing.T) {
	p := newPool(t, 2)
	p.warm(v1alpha1.Placement{})
	p.reportRoom(0, 0, 0)
	p.awaitAvoidance(p.names(0))
	p.reportRoom(1, 0, 0)
	pod := p.probe("no term", func(pod *corev1.Pod) bool { return len(softTerms(pod)) == 0 })
	assert.Contains(t, p.awaitEvent(pod, v1alpha1.ReasonNoRoom).Note, "can make room for its 5 B of items")
}
