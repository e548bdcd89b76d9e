package controllers_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/controllers/pin"
	"github.com/jobcache/jobcache/controllers/revision"
)

// awaitPins waits until the tenant's pins are those of these jobs' names, each with whether it is in use.
func (tn *tenant) awaitPins(want map[string]bool) {
	tn.Helper()
	eventually(tn.T, func(c *assert.CollectT) {
		var list corev1.ConfigMapList
		require.NoError(c, cluster.api.List(tn.Context(), &list, client.InNamespace(ownNamespace), client.MatchingLabels{kube.LabelKind: pin.Kind}))
		got := map[string]bool{}
		for _, object := range list.Items {
			pinned, err := pin.Decode(&object)
			require.NoError(c, err)
			if pinned.Job.Namespace == tn.namespace {
				got[pinned.Job.Name] = !metav1.HasAnnotation(object.ObjectMeta, kube.AnnotationUnusedSince)
			}
		}
		assert.Equal(c, want, got)
	})
}

func revisionObject(jc *v1alpha1.JobCache, id string) *appsv1.ControllerRevision {
	return &appsv1.ControllerRevision{ObjectMeta: metav1.ObjectMeta{Namespace: ownNamespace, Name: revision.ObjectName(client.ObjectKeyFromObject(jc), id)}}
}

func (tn *tenant) awaitGone(object client.Object) {
	tn.Helper()
	eventually(tn.T, func(c *assert.CollectT) {
		assert.ErrorContains(c, cluster.api.Get(tn.Context(), client.ObjectKeyFromObject(object), object), "not found")
	})
}

func TestAPinLastsThroughAGapInItsPods(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	tn.resolved("data", files(tn.serve("a", "one")))
	pod, pinned := first.start("first", using("data"), inJob("j"))
	tn.remove(pod)
	tn.awaitPins(map[string]bool{"j": false})

	tn.serve("a", "second")
	_, assignment := second.start("second", using("data"), inJob("j"))
	assert.Equal(t, pinned.Revision, assignment.Revision)
	tn.awaitPins(map[string]bool{"j": true})
}

func TestUnusedPinsAndRevisionsAreCollected(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	spec := files(tn.serve("a", "one"))
	spec.Retention = &metav1.Duration{Duration: 2 * time.Second}
	jc := tn.resolved("data", spec)
	finished, kept := a.start("finished", using("data"), inJob("kept"))
	assert.Equal(t, spec.Retention.Duration, kept.Revision.Retention)
	tn.setPhase(finished, corev1.PodSucceeded)

	tn.serve("a", "two")
	pod, dropped := a.start("deleted", namingData, inJob("dropped"))
	tn.serve("a", "three")
	deleted := time.Now()
	tn.remove(pod)
	tn.awaitPins(map[string]bool{"kept": true})
	assert.GreaterOrEqual(t, time.Since(deleted), spec.Retention.Duration)

	pod, current := a.start("again", using("data"), inJob("dropped"))
	assert.EqualValues(t, len("three"), current.Revision.Items[0].Size, "after the retention it is a new job")
	tn.remove(pod)
	tn.awaitGone(revisionObject(jc, dropped.Revision.ID))
	tn.awaitPins(map[string]bool{"kept": true})
	tn.reload(revisionObject(jc, current.Revision.ID))

	tn.remove(jc)
	tn.awaitGone(revisionObject(jc, current.Revision.ID))
	tn.reload(revisionObject(jc, kept.Revision.ID))
	tn.remove(finished)
	tn.awaitGone(revisionObject(jc, kept.Revision.ID))
}

func TestALostRevisionIsRecordedAgain(t *testing.T) {
	tn := newTenant(t)
	jc := tn.resolved("data", files(tn.serve("a", "one")))
	object := revisionObject(jc, jc.Status.Revision)
	tn.remove(object)
	eventually(t, func(c *assert.CollectT) {
		assert.NoError(c, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(object), object))
	})
}
