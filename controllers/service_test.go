package controllers_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

// awaitMove reports a failure until the pod's job has left an assignment, and returns the new one.
func (a *agent) awaitMove(pod *corev1.Pod, from brokerapi.Assignment) (moved brokerapi.Assignment) {
	a.tn.Helper()
	eventually(a.tn.T, func(c *assert.CollectT) {
		var err error
		moved, err = a.tryAssign(pod, failed(from, fault.SourceChanged))
		require.NoError(c, err)
		assert.NotEqual(c, from.Serial, moved.Serial)
	})
	return moved
}

func TestAServiceMovesOnOnlyWhenNoPodOfItRuns(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet"} {
		t.Run(kind, func(t *testing.T) {
			tn := newTenant(t)
			first, second := tn.agents()
			tn.resolved("data", files(tn.serve("a", "one")))
			running, old := first.start("old", using("data"), ownedBy(kind, "web"))

			tn.serve("a", "second")
			pod := tn.pod("new", using("data"), ownedBy(kind, "web"), on(second))
			waiting := second.assignAfter(pod, failed(old, fault.SourceChanged))
			require.Equal(t, old.Revision, waiting.Revision)
			assert.Contains(t, waiting.Remedy, "start a new rollout")

			tn.remove(running)
			for _, reason := range []fault.Reason{fault.NoSpace, fault.TooLarge, fault.AddressDenied, fault.SourceUnavailable} {
				require.Equal(t, old.Revision, second.assignAfter(pod, failed(old, reason)).Revision, "%s may be one node's", reason)
			}
			moved := second.awaitMove(pod, old)
			assert.EqualValues(t, len("second"), moved.Revision.Items[0].Size)
			event := tn.awaitEvent(pod, string(fault.SourceChanged))
			assert.Equal(t, corev1.EventTypeWarning, event.Type)
			assert.Contains(t, event.Note, moved.Revision.ID)
			_, later := first.start("later", using("data"), ownedBy(kind, "web"))
			assert.Equal(t, moved.Revision, later.Revision)
		})
	}
}

func TestAServiceMovesOnWhenItsOnlyPodHasLostItsVolume(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	pod, old := a.start("rebooted", using("data"), ownedBy("ReplicaSet", "web"))
	tn.serve("a", "second")
	moved := a.awaitMove(pod, old)
	require.NoError(t, a.commitPin(pod, moved, "digest"))
	tn.reload(pod)
	assert.Equal(t, moved.Revision.ID, pod.Labels[v1alpha1.LabelRevision])
}

func TestARolledBackServiceNeverMovesOn(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	set := tn.replicaSet("web-5d4f")
	hashed := labelled(appsv1.DefaultDeploymentUniqueLabelKey, "5d4f")
	pod, old := a.start("old", using("data"), controlledBy(set), hashed)
	tn.remove(pod)

	tn.serve("a", "second")
	tn.edit(set, func() { set.Annotations = map[string]string{"deployment.kubernetes.io/revision-history": "1"} })
	tn.awaitPins(map[string]bool{"web-5d4f": false})
	waiting := a.assignAfter(tn.pod("undone", using("data"), controlledBy(set), hashed, on(a)), failed(old, fault.SourceChanged))
	assert.Equal(t, old.Revision, waiting.Revision)
	assert.Contains(t, waiting.Remedy, "kubectl rollout restart deployment/web`")
}

// One node is about to mount the old bytes just as another finds them gone. At most one of the two may win.
func TestAMountAndAMoveNeverBothSucceed(t *testing.T) {
	tn := newTenant(t)
	warm, cold := tn.agents()
	tn.resolved("data", files(tn.serve("a", "one")))
	const services = 12
	options := func(i int, a *agent) []podOption {
		return []podOption{using("data"), ownedBy("ReplicaSet", fmt.Sprint("web-", i)), on(a)}
	}
	assignments := make([]brokerapi.Assignment, services)
	mounting, failing := make([]*corev1.Pod, services), make([]*corev1.Pod, services)
	var group sync.WaitGroup
	for i := range services {
		group.Go(func() {
			var first *corev1.Pod
			first, assignments[i] = warm.start(fmt.Sprint("first-", i), options(i, warm)...)
			mounting[i], failing[i] = tn.pod(fmt.Sprint("warm-", i), options(i, warm)...), tn.pod(fmt.Sprint("cold-", i), options(i, cold)...)
			tn.remove(first)
		})
	}
	group.Wait()

	tn.serve("a", "second")
	tn.origin.ResetCounts()
	after := make([]brokerapi.Assignment, services)
	for i := range services {
		group.Go(func() { after[i] = cold.assignAfter(failing[i], failed(assignments[i], fault.SourceChanged)) })
	}
	// The moves follow their check of the source at once.
	require.Eventually(t, func() bool { return tn.origin.Sent("a").Requests > 0 }, patience, time.Millisecond)
	refusals := make([]error, services)
	for i := range services {
		group.Go(func() { refusals[i] = warm.commitPin(mounting[i], assignments[i], "digest") })
	}
	group.Wait()
	for i := range services {
		assert.False(t, refusals[i] == nil && after[i].Serial != assignments[i].Serial, "service %d has two versions", i)
	}
}

func TestAServiceWaitsAWhileForBytesThatAPeerHas(t *testing.T) {
	tn := newTenant(t)
	f := tn.peerGroup(files(tn.serve("a", "one")), "zone", "zone")
	holder, cold := f.nodes[0], f.nodes[1]
	first, old := holder.start("first", using("model"), ownedBy("ReplicaSet", "web"))
	f.join(holder) // Only a node that the controller let fetch an entry may serve it.
	f.finish(holder, "manifest", 0)
	next := tn.pod("next", using("model"), ownedBy("ReplicaSet", "web"), on(cold.agent))
	tn.remove(first)
	f.awaitParents(cold, nil, holder)

	tn.serve("a", "second")
	require.Equal(t, old.Serial, cold.assignAfter(next, failed(old, fault.SourceChanged)).Serial)
	eventually(t, func(c *assert.CollectT) {
		var moved brokerapi.Assignment
		request := brokerapi.AssignmentRequest{Claim: claimOf(next), Failure: failed(old, fault.SourceChanged), Waited: 2 * time.Minute}
		require.NoError(c, cold.call(brokerapi.PathAssign, request, &moved))
		assert.NotEqual(c, old.Serial, moved.Serial)
	})
}
