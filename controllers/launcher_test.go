package controllers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func inJobSet(uid string) podOption { return labelled("jobset.sigs.k8s.io/jobset-uid", uid) }

func inSparkApplication(id string) podOption { return labelled("spark-app-selector", id) }

func inLeaderWorkerSet(hash string) podOption {
	return func(pod *corev1.Pod) {
		labelled("leaderworkerset.sigs.k8s.io/name", "llm")(pod)
		labelled("leaderworkerset.sigs.k8s.io/template-revision-hash", hash)(pod)
	}
}

func TestALaunchersLabelsMarkOneRun(t *testing.T) {
	t.Parallel()
	for name, run := range map[string]func(string) podOption{"JobSet": inJobSet, "Spark": inSparkApplication, "LeaderWorkerSet": inLeaderWorkerSet} {
		t.Run(name, func(t *testing.T) {
			tn := newTenant(t)
			first, second := tn.agents()
			tn.resolved("data", files(tn.serve("a", "one")))
			_, launcher := first.start("launcher", using("data"), run("one"), ownedBy("Part", "launcher"))
			tn.serve("a", "second")
			_, worker := second.start("worker", using("data"), run("one"), ownedBy("Part", "worker"))
			assert.Equal(t, launcher.Revision, worker.Revision)
			_, next := second.start("next", using("data"), run("two"), ownedBy("Part", "launcher"))
			assert.EqualValues(t, len("second"), next.Revision.Items[0].Size, "another run under the same owner")
			_, named := second.start("named", using("data"), run("one"), inJob("mine"))
			assert.Equal(t, "mine", named.Job.Name)
		})
	}
}

func TestAnOwningPodsPinWinsOnlyForWhatItMounts(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	other := files(tn.serve("b", "one"))
	other.MountPath = "/other"
	tn.resolved("other", other)
	notebook, mounted := a.start("notebook", using("data"))
	_, before := a.start("first", using("other"), childOf(notebook), inSparkApplication("one"))

	tn.serve("a", "second")
	tn.serve("b", "second")
	_, executor := a.start("executor", using("data"), childOf(notebook), inSparkApplication("two"))
	assert.Equal(t, mounted.Job, executor.Job)
	assert.Equal(t, mounted.Revision, executor.Revision)
	_, after := a.start("second", using("other"), childOf(notebook), inSparkApplication("two"))
	assert.NotEqual(t, before.Revision.ID, after.Revision.ID)

	_, both := a.start("both", using("data"), childOf(notebook), inSparkApplication("three"), func(pod *corev1.Pod) {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationAlsoUse, "other")
	})
	assert.Equal(t, "SparkApplication", both.Job.Kind)
	assert.Equal(t, mounted.Revision, both.Revision)
}

func TestALeaderWorkerSetThatIsCreatedAgainIsANewRun(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", files(tn.serve("a", "one")))
	leaders, run := tn.statefulSet("llm"), inLeaderWorkerSet("same")
	leader, old := a.start("llm-0", using("data"), run, controlledBy(leaders))
	workers := tn.statefulSet("llm-0", referenceTo(leader))
	tn.serve("a", "second")
	_, worker := a.start("llm-0-1", using("data"), run, controlledBy(workers))
	assert.Equal(t, old.Revision, worker.Revision)

	tn.remove(leaders)
	tn.remove(leader) // Its worker has yet to be collected.
	_, again := a.start("llm-0", using("data"), run, controlledBy(tn.statefulSet("llm")))
	assert.Equal(t, old.Job, again.Job)
	assert.EqualValues(t, len("second"), again.Revision.Items[0].Size)
}
