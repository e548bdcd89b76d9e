package placement

import (
	"fmt"
	"slices"
	"testing"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
)

func TestARoomTermStaysSmallInALargeCluster(t *testing.T) {
	for full, operator := range map[int]corev1.NodeSelectorOperator{64: "NotIn", 500: "In", 997: "In"} {
		nodes := map[string]*node{}
		for i := range 1000 {
			n := newNode(fmt.Sprint("n", i))
			n.object, n.hasDriver, n.room = &corev1.Node{}, i < full || i%2 == 1, &room{capacity: 100, total: 100, largest: 100}
			if nodes[n.name] = n; i < full {
				n.room.largest = 9
			}
		}
		pod := &corev1.Pod{Spec: corev1.PodSpec{SchedulerName: corev1.DefaultSchedulerName}}
		data := podData{cachedBytes: &cachedBytes{fullNeed: need{10, 10, 10}}, settings: v1alpha1.Placement{MaxPodsPerNode: 1, MaxPendingPodsPerNode: 1}}
		chosen := choose(pod, data, nodes)
		require.Len(t, chosen.roomTerms, 1)
		requirement := chosen.roomTerms[0].Preference.MatchExpressions[0]
		assert.Equal(t, operator, requirement.Operator)
		assert.Len(t, requirement.Values, min(maxNamedForRoom, (1001-full)/2))
		for _, name := range requirement.Values {
			assert.Equal(t, operator == "In", nodes[name].room.largest == 100)
			assert.True(t, nodes[name].hasDriver)
		}
		assert.Equal(t, full == 997, chosen.nominee != "", "the scheduler's sample may miss two nodes")

		data.cachedBytes.nodes = map[string]nodeBytes{"n999": {ready: 1}}
		named := choose(pod, data, nodes).roomTerms[0].Preference.MatchExpressions[0].Values
		assert.Equal(t, operator == "In", slices.Contains(named, "n999"), "the node with the data is never at a loss")
	}
}
