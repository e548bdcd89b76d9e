package controllers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/inject"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
)

// awaitVerdict waits until a pod has lost its gates or has failed, and leaves it in pod.
func (tn *tenant) awaitVerdict(pod *corev1.Pod) {
	tn.Helper()
	eventually(tn.T, func(c *assert.CollectT) {
		var now corev1.Pod
		require.NoError(c, cluster.api.Get(tn.Context(), client.ObjectKeyFromObject(pod), &now))
		require.True(c, len(now.Spec.SchedulingGates) == 0 || now.Status.Phase == corev1.PodFailed, "gates: %v", now.Spec.SchedulingGates)
		*pod = now
	})
}

func TestAPodWaitsForItsJobCache(t *testing.T) {
	t.Parallel()
	same := func(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec { return spec }
	at := func(mountPath string) func(v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
		return func(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec { return mountedAt(mountPath, spec) }
	}
	also := []podOption{using("first"), annotated(v1alpha1.AnnotationAlsoUse, "data")}
	ownMount := func(pod *corev1.Pod) {
		pod.Spec.Volumes = []corev1.Volume{{Name: "scratch"}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "scratch", MountPath: "/jobcache"}}
	}
	for name, c := range map[string]struct {
		pod  []podOption
		spec func(v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec
		// files is empty if the pod must end.
		files string
	}{
		"the default path":     {nil, same, "/jobcache/a"},
		"a workflow's pod":     {[]podOption{ownedBy("Workflow", "w")}, same, "/jobcache/a"},
		"the default is taken": {[]podOption{ownMount}, at("/data"), "/data/a"},
		"also-use":             {also, at("/data"), "/jobcache/b,/data/a"},
		"also-use elsewhere":   {also, at("/other"), ""},
		"another path":         {nil, at("/other"), ""},
		"links":                {[]podOption{workingIn("/work")}, linked, ""},
		"a class path":         {nil, onClasspath, ""},
		"a mount per item":     {[]podOption{annotated(inject.UntrustedWorkload, "true")}, same, ""},
	} {
		t.Run(name, func(t *testing.T) {
			tn := newTenant(t)
			a := tn.agent()
			tn.jobCache("first", files(tn.serve("b", "two")))
			options := append([]podOption{using("data")}, c.pod...)
			gated, bound := newPod("gated", options...), tn.pod("bound", append(options, on(a))...)
			gated.Namespace = tn.namespace
			warnings, err := tn.warned(func(c client.Client) error { return c.Create(t.Context(), gated) })
			require.NoError(t, err)
			assert.Contains(t, warnings, `there is no JobCache "data"`)
			assert.Contains(t, tn.awaitEvent(gated, string(fault.NotFound)).Note, `there is no JobCache "data"`)
			tn.reload(gated)
			assert.Len(t, gated.Spec.SchedulingGates, 2)
			assert.Equal(t, fault.NotFound, fault.ReasonOf(a.assignFor(bound, "data")))

			tn.jobCache("data", c.spec(files(tn.serve("a", "one"))))
			tn.awaitVerdict(gated)
			err = a.assignFor(bound, "data")
			tn.reload(bound)
			if c.files == "" {
				assert.Equal(t, corev1.PodFailed, gated.Status.Phase)
				assert.Equal(t, string(inject.LayoutChanged), gated.Status.Reason)
				assert.Equal(t, inject.LayoutChanged, fault.ReasonOf(err))
				assert.Equal(t, new(int64(1)), bound.Spec.ActiveDeadlineSeconds)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.files, environment(gated, 0)["JOBCACHE_FILES"])
			assert.Equal(t, c.files, environment(bound, 0)["JOBCACHE_FILES"])
			assert.NotContains(t, gated.Annotations, v1alpha1.AnnotationEnvironmentChanged, "it need not wait for kubelet")
			assert.Contains(t, bound.Annotations, v1alpha1.AnnotationEnvironmentChanged)
		})
	}
}

func (a *agent) assignFor(pod *corev1.Pod, jobCache string) error {
	claim := claimOf(pod)
	claim.JobCache = jobCache
	return a.call(brokerapi.PathAssign, brokerapi.AssignmentRequest{Claim: claim}, &brokerapi.Assignment{})
}

func TestAnEarlyPodWaitsUntilTheSpecIsValid(t *testing.T) {
	tn := newTenant(t)
	pod := tn.pod("pod", using("data"))
	jc := tn.jobCache("data", files("no-scheme"))
	assert.Contains(t, tn.awaitEvent(pod, string(fault.InvalidSpec)).Note, "files[0]")
	tn.edit(jc, func() { jc.Spec = files(tn.serve("a", "one")) })
	tn.awaitVerdict(pod)
	assert.Equal(t, "/jobcache/a", environment(pod, 0)["JOBCACHE_FILES"])
}

func TestARestoredPodKeepsItsLayout(t *testing.T) {
	tn := newTenant(t)
	spec := mountedAt("/data", linked(onClasspath(files(tn.serve("a.jar", "one")))))
	libs := mountedAt("/opt/libs", files(tn.serve("b", "two")))
	tn.jobCache("data", spec)
	tn.jobCache("libs", libs)
	const excludes = "backup.velero.io/backup-volumes-excludes"
	saved, _ := tn.agent().start("pod", using("data"), inJob("run"), workingIn("/work"), ownedBy("ReplicaSet", "gone"),
		annotated(v1alpha1.AnnotationAlsoUse, "libs"), annotated(excludes, "mine,"))
	tn.reload(saved)
	assert.Equal(t, "mine,jobcache-items,jobcache-items-2", saved.Annotations[excludes])

	target, restored := anotherTenant(t), saved.DeepCopy()
	restored.ObjectMeta = metav1.ObjectMeta{Name: "pod", Labels: restored.Labels, Annotations: restored.Annotations, OwnerReferences: restored.OwnerReferences}
	restored.Spec.NodeName, restored.Spec.SchedulingGates = "", []corev1.PodSchedulingGate{{Name: v1alpha1.GatePlacement}}
	target.create(restored)
	target.jobCache("data", spec)
	eventually(t, func(c *assert.CollectT) {
		var events corev1.EventList
		require.NoError(c, cluster.api.List(t.Context(), &events, client.InNamespace(target.namespace)))
		require.Contains(c, events.String(), `there is no JobCache "libs"`)
	})
	target.jobCache("libs", libs)
	target.awaitVerdict(restored)
	assert.Equal(t, corev1.PodPending, restored.Status.Phase, restored.Status.Message)
	assert.Equal(t, mounts(saved, 0), mounts(restored, 0))
	assert.Equal(t, environment(saved, 0), environment(restored, 0))
	assert.Equal(t, saved.Annotations[excludes], restored.Annotations[excludes])
	assert.NotContains(t, restored.Labels, v1alpha1.LabelRevision)
}

func TestACopyOfAWaitingPodLosesItsGuess(t *testing.T) {
	tn := newTenant(t)
	waiting := tn.pod("waiting", using("data"))
	tn.jobCache("data", mountedAt("/other", files(tn.serve("a", "one"))))
	copied := tn.copyOf(waiting)
	assert.Equal(t, map[string]string{"/other": "data/"}, mounts(copied, 0))
	assert.NotContains(t, copied.Spec.SchedulingGates, corev1.PodSchedulingGate{Name: v1alpha1.GateJobCache})
	assert.NotContains(t, copied.Annotations, v1alpha1.AnnotationAwaited)
}
