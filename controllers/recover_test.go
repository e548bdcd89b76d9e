package controllers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

// pins returns the tenant's pins.
func (tn *tenant) pins() (objects []corev1.ConfigMap) {
	var list corev1.ConfigMapList
	require.NoError(tn, cluster.api.List(tn.Context(), &list, client.InNamespace(ownNamespace), client.MatchingLabels{kube.LabelKind: pin.Kind}))
	for _, object := range list.Items {
		if pinned, err := pin.Decode(&object); err == nil && pinned.Job.Namespace == tn.namespace {
			objects = append(objects, object)
		}
	}
	return objects
}

// losePins deletes the tenant's pins, once the status shows that many jobs.
func (tn *tenant) losePins(jc *v1alpha1.JobCache, jobs int32) {
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) { assert.Equal(c, jobs, status.JobCount) })
	for _, object := range tn.pins() {
		tn.remove(&object)
	}
}

func TestALostPinAndRevisionAreRestoredWhileAPodRuns(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	tn.origin.SetValidators(false)
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	pod, old := first.start("running", using("data"), inJob("j"))
	tn.reload(pod)
	assert.Equal(t, old.Revision.ID, pod.Labels[v1alpha1.LabelRevision])

	tn.edit(jc, func() { jc.Spec = files(tn.serve("b", "second")) })
	tn.losePins(jc, 1)
	record := revisionObject(jc, old.Revision.ID)
	tn.awaitPins(map[string]bool{"j": true})
	eventually(t, func(c *assert.CollectT) {
		require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(record), record))
		require.NotContains(c, record.Annotations, kube.AnnotationUnusedSince)
		require.NoError(c, cluster.api.Delete(t.Context(), record, client.Preconditions{ResourceVersion: &record.ResourceVersion}))
	})
	eventually(t, func(c *assert.CollectT) {
		assert.NoError(c, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(record), record))
	})

	next := tn.pod("next", using("data"), inJob("j"), on(second))
	assignment := second.assign(next)
	assert.Equal(t, old.Revision, assignment.Revision, "the key of an unversioned item too")
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(second.commitPin(next, assignment, "another digest")))
}

func TestAPodWaitsIfItsJobsRevisionCannotBeRecovered(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	finished, old := a.start("finished", using("data"), inJob("j"))
	tn.setPhase(finished, corev1.PodSucceeded)
	tn.edit(jc, func() { jc.Spec = files(tn.serve("b", "second")) })
	tn.losePins(jc, 1)
	tn.awaitGone(revisionObject(jc, old.Revision.ID))

	next := tn.pod("next", using("data"), inJob("j"), on(a))
	_, err := a.tryAssign(next, nil)
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.ErrorContains(t, err, old.Revision.ID+", which this job is pinned to, was deleted; start a new job")

	tn.edit(jc, func() { jc.Spec = files(tn.origin.URL("a")) })
	assert.Equal(t, old.Revision, a.assign(next).Revision, "the same spec and source give the same revision")
}

// hold reports that the agent's node holds an assignment's first item for its job.
func (a *agent) hold(assignment brokerapi.Assignment) *v1alpha1.CacheEntry {
	entry := a.report(assignment.Revision.Items[0].Entry, v1alpha1.ReasonCached, "")
	entry.Status.Jobs = []v1alpha1.JobReference{{ID: assignment.Job.ID, Revisions: map[string]string{"data": assignment.Revision.ID}}}
	require.NoError(a.tn, cluster.api.Status().Update(a.tn.Context(), entry))
	return entry
}

func TestALostPinIsRecoveredFromANodesReference(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	jc := tn.resolved("data", noRetention(files(tn.serve("a", "one"))))
	pod, old := first.start("cut-off", using("data"), inJob("j"))
	entry := first.hold(old)
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		assert.EqualValues(c, 1, status.NodeCounts.Ready)
	})
	tn.remove(pod)
	tn.awaitPins(map[string]bool{"j": false})
	tn.losePins(jc, 0)

	tn.serve("a", "second")
	pod, assignment := second.start("next", using("data"), inJob("j"))
	assert.Equal(t, old.Revision, assignment.Revision)
	tn.remove(pod)
	tn.remove(entry)
	tn.awaitPins(map[string]bool{})
}

func TestARunningPodThatNamesNoRevisionKeepsItsJobFromNewBytes(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	pod, _ := a.start("stripped", using("data"), inJob("j"))
	tn.edit(pod, func() { delete(pod.Annotations, v1alpha1.AnnotationPinPrefix+"data") })
	tn.setPhase(pod, corev1.PodRunning)
	tn.losePins(jc, 1)
	_, err := a.tryAssign(tn.pod("next", using("data"), inJob("j"), on(a)), nil)
	assert.ErrorContains(t, err, "its running pod stripped does not say which revision it has")
}

func TestAnOwnerThatAdoptsPodsKeepsTheirBytes(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	orphaned := tn.statefulSet("db")
	pod, old := a.start("db-0", using("data"), controlledBy(orphaned))
	tn.remove(orphaned)
	adopter := tn.statefulSet("db")
	tn.edit(pod, func() { controlledBy(adopter)(pod) })

	tn.serve("a", "second")
	_, copied := a.start("copy", using("data"), func(copied *corev1.Pod) {
		copied.ObjectMeta = metav1.ObjectMeta{Name: copied.Name, Labels: pod.DeepCopy().Labels, Annotations: pod.DeepCopy().Annotations}
	})
	assert.NotEqual(t, old.Revision.ID, copied.Revision.ID, "a copy of a pod is a job of its own")
	_, assignment := a.start("db-1", using("data"), controlledBy(adopter))
	assert.Equal(t, old.Revision, assignment.Revision)
}

func TestARunningPodGetsItsRevisionFromItsNode(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	pod, assignment := a.start("stripped", using("data"), inJob("j"))
	tn.edit(pod, func() {
		delete(pod.Annotations, v1alpha1.AnnotationPinPrefix+"data")
		delete(pod.Labels, v1alpha1.LabelRevision)
	})
	tn.setPhase(pod, corev1.PodRunning)
	a.hold(assignment)
	tn.losePins(jc, 1)
	eventually(t, func(c *assert.CollectT) {
		tn.reload(pod)
		assert.Equal(c, assignment.Revision.ID, pod.Labels[v1alpha1.LabelRevision])
	})
}

func TestARunKeepsThePinThatItsOwnerHadBeforeItsLauncherWasKnown(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	job := tn.batchJob("workers")
	pod, old := a.start("before", using("data"), controlledBy(job))
	tn.remove(pod)
	tn.awaitPins(map[string]bool{"workers": false})
	tn.serve("a", "second")
	_, resumed := a.start("resumed", using("data"), controlledBy(job), inJobSet("uid"))
	assert.Equal(t, old.Revision, resumed.Revision)
}

func TestARollbackWithNoPinIsToldThatItGetsTheCurrentBytes(t *testing.T) {
	tn := newTenant(t)
	tn.resolved("data", files(tn.serve("a", "one")))
	set := tn.replicaSet("web")
	tn.edit(set, func() { set.Annotations = map[string]string{"deployment.kubernetes.io/revision-history": "1"} })
	pod, assignment := tn.agent().start("undone", using("data"), controlledBy(set))
	assert.Contains(t, tn.awaitEvent(pod, string(fault.SourceChanged)).Note, "gets the current one, "+assignment.Revision.ID)
}
