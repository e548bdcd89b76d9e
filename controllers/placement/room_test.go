package placement

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
)

func TestARoomTermStaysSmallInALargeCluster(t *testing.T) {
	for full, operator := range map[int]corev1.NodeSelectorOperator{64: "NotIn", 500: "In", 997: "In"} {
		nodes := map[string]*node{}
		for i := range 1000 {
			n := newNode(fmt.Sprint("n", i))
			n.object, n.hasDriver, n.room = &corev1.Node{}, true, &room{capacity: 100, total: 100, largest: 100}
			if nodes[n.name] = n; i < full {
				n.room.largest = 9
			}
		}
		pod := &corev1.Pod{Spec: corev1.PodSpec{SchedulerName: corev1.DefaultSchedulerName}}
		chosen := choose(pod, podData{cachedBytes: &cachedBytes{fullNeed: need{total: 10, largest: 10}}}, nodes)
		require.Len(t, chosen.roomTerms, 1)
		requirement := chosen.roomTerms[0].Preference.MatchExpressions[0]
		assert.Equal(t, operator, requirement.Operator)
		assert.Len(t, requirement.Values, min(maxNamedForRoom, 1000-full))
		for _, name := range requirement.Values {
			assert.Equal(t, operator == "In", nodes[name].room.largest == 100)
		}
		assert.Equal(t, full == 997, chosen.nominee != "", "the scheduler's sample may miss three nodes")
	}
}
