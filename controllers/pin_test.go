package controllers_test

import (
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

func failed(assignment brokerapi.Assignment, reason fault.Reason) *brokerapi.Failure {
	return &brokerapi.Failure{Serial: assignment.Serial, Reason: reason}
}

func (a *agent) assignAfter(pod *corev1.Pod, failure *brokerapi.Failure) brokerapi.Assignment {
	a.tn.Helper()
	assignment, err := a.tryAssign(pod, failure)
	require.NoError(a.tn, err)
	return assignment
}

// assignAtOnce asks for all the pods' assignments together, each from its own node.
func assignAtOnce(t *testing.T, pods map[*corev1.Pod]*agent) []brokerapi.Assignment {
	var (
		group       sync.WaitGroup
		mu          sync.Mutex
		assignments []brokerapi.Assignment
	)
	for pod, a := range pods {
		group.Go(func() {
			assignment, err := a.tryAssign(pod, nil)
			assert.NoError(t, err)
			mu.Lock()
			defer mu.Unlock()
			assignments = append(assignments, assignment)
		})
	}
	group.Wait()
	return assignments
}

func TestAJobKeepsItsRevision(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*tenant, *v1alpha1.JobCache){
		"the source changes": func(tn *tenant, _ *v1alpha1.JobCache) { tn.serve("a", "two") },
		"the source goes":    func(tn *tenant, _ *v1alpha1.JobCache) { tn.origin.Delete("a") },
		"the spec is edited": func(tn *tenant, jc *v1alpha1.JobCache) {
			tn.edit(jc, func() { jc.Spec.Files, jc.Spec.MountPath = files(tn.serve("b", "other")).Files, "/elsewhere" })
			tn.awaitReady(jc, v1alpha1.ReasonResolved)
		},
		"the JobCache is deleted": func(tn *tenant, jc *v1alpha1.JobCache) { tn.remove(jc) },
	} {
		t.Run(name, func(t *testing.T) {
			tn := newTenant(t)
			first, second := tn.agents()
			jc := tn.resolved("data", files(tn.serve("a", "one")))
			_, pinned := first.start("first", using("data"), ownedBy("Job", "j"))
			require.Equal(t, jc.Status.Revision, pinned.Revision.ID)

			change(tn, jc)
			for i, a := range []*agent{first, second} {
				pod, assignment := a.start(fmt.Sprint("later-", i), using("data"), ownedBy("Job", "j"))
				assert.Equal(t, pinned.Revision, assignment.Revision)
				assert.False(t, assignment.MustCommit)
				assert.Zero(t, assignment.Delay)
				assert.Equal(t, "/jobcache/a", pod.Annotations[v1alpha1.AnnotationFiles])
				assert.Equal(t, pinned.Revision, a.assignAfter(pod, failed(assignment, fault.SourceChanged)).Revision, "it waits rather than see other bytes")
			}
		})
	}
}

func TestANewJobGetsTheCurrentRevision(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	jc := tn.resolved("data", files(tn.serve("a", "one"), tn.serve("same", "same")))
	_, old := first.start("old", using("data"))

	tn.serve("a", "second")
	_, current := second.start("new", using("data"))
	assert.EqualValues(t, len("second"), current.Revision.Items[0].Size)
	assert.NotEqual(t, old.Revision.Items[0].Key, current.Revision.Items[0].Key)
	assert.Equal(t, old.Revision.Items[1].Key, current.Revision.Items[1].Key)
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		assert.Equal(c, current.Revision.ID, status.Revision)
	})
}

func TestReplicasThatRaceAgreeOnOnePin(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	tn.jobCache("data", files(tn.serve("a", "one")))
	pods := map[*corev1.Pod]*agent{}
	for i := range 8 {
		a := []*agent{first, second}[i%2]
		pods[tn.pod(fmt.Sprint("pod-", i), using("data"), inJob("j"), on(a))] = a
	}
	assignments := assignAtOnce(t, pods)
	for _, assignment := range assignments {
		assert.Equal(t, assignments[0], assignment)
	}
}

func TestAJobThatHasSeenNothingMovesOn(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	pod, other := tn.pod("pod", using("data"), inJob("j"), on(first)), tn.pod("other", using("data"), inJob("j"), on(second))
	tentative := first.assign(pod)
	require.True(t, tentative.MustCommit)
	assert.Equal(t, tentative, first.assignAfter(pod, failed(tentative, fault.BadArchive)), "nothing has been mended yet")

	tn.origin.Delete("a")
	_, err := first.tryAssign(pod, failed(tentative, fault.SourceChanged))
	assert.Equal(t, fault.NotFound, fault.ReasonOf(err), err)

	tn.edit(jc, func() { jc.Spec.Files = files(tn.serve("renamed", "two")).Files })
	moved := first.assignAfter(pod, failed(tentative, fault.SourceChanged))
	assert.Equal(t, "renamed", moved.Revision.Items[0].Name)
	tn.reload(pod)
	assert.Equal(t, "/jobcache/renamed", pod.Annotations[v1alpha1.AnnotationFiles])
	assert.Positive(t, moved.Delay, "kubelet still has the old environment")

	assert.Equal(t, brokerapi.Superseded, fault.ReasonOf(second.commitPin(other, tentative, "digest")), "a node with the old items may not mount them")
	_, err = second.access(other, tentative.Revision.Items[0].Key)
	assert.Equal(t, brokerapi.Superseded, fault.ReasonOf(err))
	assert.Equal(t, moved.Serial, second.assignAfter(other, failed(tentative, fault.SourceChanged)).Serial, "old news moves nothing")
}

func TestAPinnedJobOutlastsAFailureWithNoJobCache(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	service, committed := a.start("service", using("data"), ownedBy("ReplicaSet", "web"))
	task := tn.pod("task", using("data"), on(a))
	tentative := a.assign(task)

	tn.remove(jc)
	assert.Equal(t, committed.Serial, a.assignAfter(service, failed(committed, fault.AccessDenied)).Serial)
	assert.Equal(t, tentative.Serial, a.assignAfter(task, failed(tentative, fault.NoSpace)).Serial)
}

func TestASourceWithNoVersionIsFetchedForEachJob(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	tn.origin.SetValidators(false)
	spec := files(tn.serve("plain", "one"), tn.serve("summed", "one"))
	spec.Files[1].SHA256 = someDigest
	jc := tn.resolved("data", spec)
	warning := tn.awaitEvent(jc, v1alpha1.ReasonUnversioned)
	assert.Regexp(t, `"plain".*sha256`, warning.Note)

	_, one := first.start("one", using("data"), inJob("one"))
	_, two := first.start("two", using("data"), inJob("two"))
	assert.NotEqual(t, one.Revision.Items[0].Key, two.Revision.Items[0].Key)
	assert.Equal(t, one.Revision.Items[1].Key, two.Revision.Items[1].Key)

	pod := tn.pod("one-again", using("data"), inJob("one"), on(second))
	assignment := second.assign(pod)
	require.Equal(t, one.Revision, assignment.Revision)
	require.True(t, assignment.MustCommit, "each node must show that it got the same bytes")
	err := second.commitPin(pod, assignment, "another digest")
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.ErrorContains(t, err, `item "plain"`)
	assert.NoError(t, second.commitPin(pod, assignment, "digest"))
}

func TestAJobIsPinnedAsItsPodIsBound(t *testing.T) {
	tn := newTenant(t)
	a, spec := tn.agent(), files(tn.serve("a", "one"))
	spec.Placement.Strategy = v1alpha1.NoPreference
	jc := tn.resolved("data", spec)
	pod := tn.pod("pod", using("data"))

	tn.serve("a", "at binding")
	binding := &corev1.Binding{Target: corev1.ObjectReference{Kind: "Node", Name: a.node.Name}}
	require.NoError(t, cluster.api.SubResource("binding").Create(t.Context(), pod, binding))
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) { assert.Len(c, status.Jobs, 1) })
	tn.serve("a", "later")
	assert.EqualValues(t, len("at binding"), a.assign(pod).Revision.Items[0].Size)
}
