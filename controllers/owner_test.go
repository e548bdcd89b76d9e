package controllers_test

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

// The owners here are real objects, but no controller makes their pods.

var ownSelector = &metav1.LabelSelector{MatchLabels: map[string]string{"app": "a"}}

func ownTemplate() corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: ownSelector.MatchLabels}, Spec: newPod("").Spec}
}

func (tn *tenant) replicaSet(name string) *appsv1.ReplicaSet {
	set := &appsv1.ReplicaSet{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.ReplicaSetSpec{Selector: ownSelector, Template: ownTemplate()}}
	tn.create(set)
	return set
}

func (tn *tenant) statefulSet(name string, owners ...metav1.OwnerReference) *appsv1.StatefulSet {
	set := &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: name, OwnerReferences: owners},
		Spec:       appsv1.StatefulSetSpec{Selector: ownSelector, Template: ownTemplate()},
	}
	tn.create(set)
	return set
}

func (tn *tenant) batchJob(name string) *batchv1.Job {
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: batchv1.JobSpec{Template: ownTemplate()}}
	job.Spec.Template.Spec.RestartPolicy = corev1.RestartPolicyNever
	tn.create(job)
	return job
}

func (tn *tenant) complete(job *batchv1.Job) {
	now := metav1.Now()
	job.Status = batchv1.JobStatus{StartTime: &now, CompletionTime: &now, Conditions: []batchv1.JobCondition{
		{Type: batchv1.JobSuccessCriteriaMet, Status: corev1.ConditionTrue}, {Type: batchv1.JobComplete, Status: corev1.ConditionTrue},
	}}
	require.NoError(tn, cluster.api.Status().Update(tn.Context(), job))
}

func (tn *tenant) setPhase(pod *corev1.Pod, phase corev1.PodPhase) {
	before := pod.DeepCopy()
	pod.Status.Phase = phase
	require.NoError(tn, cluster.api.Status().Patch(tn.Context(), pod, client.MergeFrom(before)))
}

func referenceTo(owner client.Object) metav1.OwnerReference {
	kind, _ := cluster.api.GroupVersionKindFor(owner) // a built-in type
	return *metav1.NewControllerRef(owner, kind)
}

func controlledBy(owner client.Object) podOption {
	return func(pod *corev1.Pod) { pod.OwnerReferences = []metav1.OwnerReference{referenceTo(owner)} }
}

func noRetention(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	spec.Retention = &metav1.Duration{}
	return spec
}

func TestAPinLastsWhileItsOwnerCanMakeAPod(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", noRetention(files(tn.serve("a", "one"))))
	job, set, stateful := tn.batchJob("suspended"), tn.replicaSet("scaled-down"), tn.statefulSet("stateful")
	template := &appsv1.ControllerRevision{ObjectMeta: metav1.ObjectMeta{Name: "stateful-1"}}
	template.Data.Raw = []byte("{}")
	tn.create(template)
	for i, options := range [][]podOption{
		{controlledBy(job)}, {controlledBy(set)}, {ownedBy("Workflow", "unreadable")}, {inJob("labelled"), controlledBy(job)},
		{controlledBy(stateful), labelled(appsv1.ControllerRevisionHashLabelKey, template.Name)},
	} {
		pod, _ := a.start(fmt.Sprint("pod-", i), append(options, using("data"))...)
		tn.remove(pod)
	}
	tn.awaitPins(map[string]bool{"suspended": false, "scaled-down": false, "stateful": false, "unreadable": false})

	tn.complete(job)
	tn.remove(template)
	tn.awaitPins(map[string]bool{"scaled-down": false, "unreadable": false})
	tn.remove(set)
	tn.awaitPins(map[string]bool{"unreadable": false})
}

// FINISHED_JOBS sets how many.
func TestFinishedJobsLeaveNoPinThoughTheirPodsStay(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	spec := files(tn.serve("a", "one"))
	spec.MaxAge = &metav1.Duration{Duration: time.Hour}
	jc := tn.resolved("data", spec)
	jobs, err := strconv.Atoi(cmp.Or(os.Getenv("FINISHED_JOBS"), "20"))
	require.NoError(t, err)
	var group errgroup.Group
	group.SetLimit(8)
	for i := range jobs {
		group.Go(func() error {
			job := tn.batchJob(fmt.Sprint("job-", i))
			pod, _ := a.start(job.Name, using("data"), controlledBy(job))
			tn.setPhase(pod, corev1.PodSucceeded)
			tn.complete(job)
			return nil
		})
	}
	require.NoError(t, group.Wait())
	tn.awaitPins(map[string]bool{})
	tn.remove(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: tn.namespace, Name: "job-0"}})
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		assert.EqualValues(c, jobs-1, status.JobCount, "a job is shown for as long as it has a pod")
		assert.Empty(c, status.Revisions)
	})
}
