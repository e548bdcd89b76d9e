package controllers_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
)

// variable is the value that kubelet would give a container's variable.
func variable(pod *corev1.Pod, container corev1.Container, name string) string {
	for _, v := range slices.Backward(container.Env) {
		switch {
		case v.Name != name:
		case v.ValueFrom == nil:
			return v.Value
		default:
			return pod.Annotations[strings.Split(v.ValueFrom.FieldRef.FieldPath, "'")[1]]
		}
	}
	return ""
}

// namingData has a pod name the volume of the JobCache "data" itself.
func namingData(pod *corev1.Pod) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "own", VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
		Driver: v1alpha1.DriverName, ReadOnly: new(true), VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: "data"},
	}}})
}

func childOf(parent *corev1.Pod) podOption {
	return func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: parent.Name, UID: parent.UID, Controller: new(true)}}
	}
}

func TestALabelledPodGetsItsVolumeAndEnvironment(t *testing.T) {
	tn := newTenant(t)
	spec := files(tn.origin.URL("b.dat"), tn.origin.URL("a.dat")+"#look%20up")
	spec.Archives, spec.MountPath = []v1alpha1.Archive{{Item: v1alpha1.Item{URI: tn.origin.URL("env.tgz")}}}, "/mnt/items/"
	tn.jobCache("data", spec) // its sources do not exist, which must not stop admission
	pod := tn.pod("pod", using("data"), func(pod *corev1.Pod) {
		pod.Spec.InitContainers = []corev1.Container{{Name: "init", Image: "init"}}
		pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "MINE", Value: "kept"}, {Name: "JOBCACHE_DIR", Value: "/wrong"}}
	})

	require.Len(t, pod.Spec.Volumes, 1)
	volume := pod.Spec.Volumes[0]
	assert.Equal(t, newPod("", namingData).Spec.Volumes[0].CSI, volume.CSI)
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		assert.Equal(t, []corev1.VolumeMount{{Name: volume.Name, MountPath: "/mnt/items", ReadOnly: true}}, container.VolumeMounts)
		assert.Equal(t, "/mnt/items", variable(pod, container, "JOBCACHE_DIR"))
		assert.Equal(t, "/mnt/items/b.dat,/mnt/items/look up", variable(pod, container, "JOBCACHE_FILES"))
		assert.Equal(t, "/mnt/items/env.tgz", variable(pod, container, "JOBCACHE_ARCHIVES"))
	}
	assert.Equal(t, "kept", variable(pod, pod.Spec.Containers[0], "MINE"))

	copied := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "copy", Labels: pod.DeepCopy().Labels, Annotations: pod.DeepCopy().Annotations}, Spec: *pod.Spec.DeepCopy()}
	tn.create(copied)
	assert.Equal(t, pod.Spec, copied.Spec, "a second pass adds nothing")
	assert.NotEqual(t, pod.Labels[v1alpha1.LabelJobID], copied.Labels[v1alpha1.LabelJobID])
}

func TestAPodThatCannotBeServedIsRefused(t *testing.T) {
	tn := newTenant(t)
	tn.jobCache("data", files(tn.serve("a", "one")))
	anotherTenant(t).jobCache("theirs", files(tn.origin.URL("a")))
	assert.ErrorContains(t, tn.try(newPod("pod", using("theirs"), ownedBy("ReplicaSet", "retries"))), `there is no JobCache "theirs" in namespace "`+tn.namespace)
	assert.ErrorContains(t, tn.try(newPod("pod", using(""))), "set it to the name of a JobCache")
	assert.ErrorContains(t, tn.try(newPod("pod", using("data"), func(pod *corev1.Pod) {
		pod.Spec.Volumes = []corev1.Volume{{Name: "scratch"}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "scratch", MountPath: "/jobcache"}}
	})), "move the mount")
}

func TestPodsFormJobs(t *testing.T) {
	tn := newTenant(t)
	first, second := tn.agents()
	tn.resolved("data", files(tn.serve("a", "one")))
	hash := func(value string) podOption { return labelled(appsv1.ControllerRevisionHashLabelKey, value) }
	driver := tn.pod("driver", using("data"), on(first))
	unlabelledDriver := tn.pod("unlabelled-driver", ownedBy("Job", "spark"))

	// Each job has pods that the webhook sees, and where it can, one that names the volume itself.
	jobs := []struct {
		kind, name string
		pods       [][]podOption
	}{
		{"Label", "x", [][]podOption{{inJob("x")}, {inJob("x"), ownedBy("Job", "a")}, {inJob("x"), childOf(driver)}, {inJob("x"), namingData}}},
		{"Job", "a", [][]podOption{{ownedBy("Job", "a")}, {ownedBy("Job", "a"), namingData}}},
		{"Job", "b", [][]podOption{{ownedBy("Job", "b")}}},
		{"StatefulSet", "s", [][]podOption{{ownedBy("StatefulSet", "s"), hash("1")}, {ownedBy("StatefulSet", "s"), hash("1")}}},
		{"StatefulSet", "s", [][]podOption{{ownedBy("StatefulSet", "s"), hash("2")}}},
		{"Pod", "driver", [][]podOption{{childOf(driver)}, {childOf(driver), namingData}}},
		{"Job", "spark", [][]podOption{{childOf(unlabelledDriver)}, {ownedBy("Job", "spark")}}},
		{"Pod", "", [][]podOption{{}}},
		{"Pod", "", [][]podOption{{namingData}}},
		{"Job", strings.Repeat("n", 253), [][]podOption{{ownedBy("Job", strings.Repeat("n", 999)), namingData}}},
	}
	members, all := make([][]*corev1.Pod, len(jobs)), map[*corev1.Pod]*agent{}
	for i, job := range jobs {
		for n, options := range job.pods {
			a := []*agent{first, second}[n%2]
			pod := newPod("", append(options, on(a))...)
			if pod.GenerateName = "pod-"; len(pod.Spec.Volumes) == 0 {
				using("data")(pod)
			}
			tn.create(pod)
			members[i], all[pod] = append(members[i], pod), a
		}
	}
	assignAtOnce(t, all)

	ids := map[string]bool{}
	for i, job := range jobs {
		want := content.Job{ID: all[members[i][0]].assign(members[i][0]).Job.ID, Namespace: tn.namespace, Kind: job.kind, Name: job.name}
		if job.name == "" {
			want.Name = members[i][0].Name
		}
		ids[want.ID] = true
		for _, pod := range members[i] {
			assert.Equal(t, want, all[pod].assign(pod).Job)
			tn.reload(pod)
			assert.Equal(t, want.ID, pod.Labels[v1alpha1.LabelJobID])
		}
	}
	assert.Len(t, ids, len(jobs))
	assert.Equal(t, members[5][0].Labels[v1alpha1.LabelJobID], first.assign(driver).Job.ID, "the driver is in its executors' job")
}
