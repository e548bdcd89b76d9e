package controllers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/internal/fault"
)

func (tn *tenant) withRuntime(class string) podOption {
	err := cluster.api.Create(tn.Context(), &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: class}, Handler: "any"})
	require.NoError(tn, client.IgnoreAlreadyExists(err))
	return func(pod *corev1.Pod) { pod.Spec.RuntimeClassName = &class }
}

func withOwnVolume(subPath string) podOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Volumes = []corev1.Volume{volumeOfDriver(v1alpha1.DriverName, new(true))}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "mine", MountPath: "/mine/", SubPath: subPath, ReadOnly: true}}
	}
}

func TestEachItemIsMountedWhereABindMayNotBeRecursive(t *testing.T) {
	tn := newTenant(t)
	a, kata := tn.agent(), tn.withRuntime("kata-qemu")
	tn.jobCache("data", linked(files(tn.serve("a", "one"), tn.serve("b", "two")+"#my%20b")))
	labelled := map[string]string{"/jobcache": "data/", "/work/a": "data/a", "/work/my b": "data/my b"}

	plain, _ := a.start("nvidia", using("data"), workingIn("/work"), tn.withRuntime("nvidia"))
	assert.Equal(t, labelled, mounts(plain, 0))

	labelled["/jobcache/a"], labelled["/jobcache/my b"] = "data/a", "data/my b"
	pod, _ := a.start("kata", using("data"), workingIn("/work"), kata)
	assert.Equal(t, labelled, mounts(pod, 0))
	copied := tn.pod("copy", using("data"), func(copied *corev1.Pod) { copied.Annotations, copied.Spec = pod.Annotations, pod.Spec })
	assert.ElementsMatch(t, pod.Spec.Containers[0].VolumeMounts, copied.Spec.Containers[0].VolumeMounts)

	tn.installLateMutation(cluster.replicas[0])
	for subPath, c := range map[string]struct {
		runtime podOption
		want    map[string]string
	}{
		"":   {kata, map[string]string{"/mine/": "data/", "/mine/a": "data/a", "/mine/my b": "data/my b"}},
		"./": {func(*corev1.Pod) {}, map[string]string{"/mine/": "data/./", "/mine/a": "data/a", "/mine/my b": "data/my b"}},
		"a":  {kata, map[string]string{"/mine/": "data/a"}},
	} {
		eventually(t, func(collect *assert.CollectT) {
			own := newPod("own", withOwnVolume(subPath), c.runtime)
			own.Namespace = tn.namespace
			require.NoError(collect, cluster.api.Create(t.Context(), own, client.DryRunAll))
			assert.Equal(collect, c.want, mounts(own, 0))
		})
	}
}

func TestAPodWithoutAMountForEachItemIsEnded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		pod  podOption
		edit func(*v1alpha1.JobCacheSpec)
	}{
		"an item was added": {using("data"), func(spec *v1alpha1.JobCacheSpec) {
			spec.Files = append(spec.Files, files(spec.Files[0].URI+"#c").Files...)
		}},
		"an item was removed": {using("data"), func(spec *v1alpha1.JobCacheSpec) { spec.Files = spec.Files[:1] }},
		"no webhook saw it":   {withOwnVolume(""), func(*v1alpha1.JobCacheSpec) {}},
	} {
		t.Run(name, func(t *testing.T) {
			tn := newTenant(t)
			a := tn.agent()
			jc := tn.jobCache("data", files(tn.serve("a", "one"), tn.serve("b", "two")))
			pod := tn.pod("pod", c.pod, tn.withRuntime("unknown"), on(a))
			tn.edit(jc, func() { c.edit(&jc.Spec) })
			_, err := a.tryAssign(pod, nil)
			assert.Equal(t, inject.LayoutChanged, fault.ReasonOf(err))
			require.ErrorContains(t, err, `container "task" needs a mount for each item`)
			tn.reload(pod)
			assert.Equal(t, new(int64(1)), pod.Spec.ActiveDeadlineSeconds)
		})
	}
}
