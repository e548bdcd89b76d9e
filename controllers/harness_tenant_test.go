package controllers_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/envtest"
	"github.com/jobcache/jobcache/test/origin"
)

// tenant is one test's namespace, with an HTTP source of its own.
type tenant struct {
	*testing.T
	namespace string
	origin    *origin.Server
}

// newTenant makes the test parallel.
func newTenant(t *testing.T) *tenant {
	t.Parallel()
	return anotherTenant(t)
}

func anotherTenant(t *testing.T) *tenant {
	startCluster(t)
	server, err := origin.Start(loopback + ":0")
	require.NoError(t, err)
	tn := &tenant{T: t, namespace: envtest.Namespace(t), origin: server}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(strings.Join(logged(tn.namespace), "\n"))
		}
		server.Down()
	})
	return tn
}

// try creates an object in the tenant's namespace.
func (tn *tenant) try(object client.Object) error {
	object.SetNamespace(tn.namespace)
	return cluster.api.Create(tn.Context(), object)
}

func (tn *tenant) create(object client.Object) {
	tn.Helper()
	require.NoError(tn, tn.try(object))
}

// remove deletes at once, as no kubelet would finish a pod's deletion.
func (tn *tenant) remove(object client.Object) {
	tn.Helper()
	require.NoError(tn, cluster.api.Delete(tn.Context(), object, client.GracePeriodSeconds(0)))
}

func (tn *tenant) reload(object client.Object) {
	tn.Helper()
	require.NoError(tn, cluster.api.Get(tn.Context(), client.ObjectKeyFromObject(object), object))
}

// edit reloads object, calls change and stores the result.
func (tn *tenant) edit(object client.Object, change func()) {
	tn.Helper()
	tn.reload(object)
	before := object.DeepCopyObject().(client.Object)
	change()
	require.NoError(tn, cluster.api.Patch(tn.Context(), object, client.MergeFrom(before)))
}

// files is a spec with these URIs as its files.
func files(uris ...string) v1alpha1.JobCacheSpec {
	var spec v1alpha1.JobCacheSpec
	for _, uri := range uris {
		spec.Files = append(spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: uri}})
	}
	return spec
}

// serve publishes a new version of a file, and returns its URL.
func (tn *tenant) serve(path, data string) string { return tn.origin.Put(path, []byte(data)) }

func (tn *tenant) jobCache(name string, spec v1alpha1.JobCacheSpec) *v1alpha1.JobCache {
	tn.Helper()
	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}
	tn.create(jc)
	return jc
}

// awaitStatus waits until the status is of the present spec and passes check, and leaves it in jc.
func (tn *tenant) awaitStatus(jc *v1alpha1.JobCache, check func(c *assert.CollectT, status v1alpha1.JobCacheStatus)) {
	tn.Helper()
	eventually(tn.T, func(c *assert.CollectT) {
		var now v1alpha1.JobCache
		require.NoError(c, cluster.api.Get(tn.Context(), client.ObjectKeyFromObject(jc), &now))
		require.Equal(c, now.Generation, now.Status.ObservedGeneration)
		check(c, now.Status)
		*jc = now
	})
}

// awaitReady waits for the Ready condition to have reason, and returns it.
func (tn *tenant) awaitReady(jc *v1alpha1.JobCache, reason string) metav1.Condition {
	tn.Helper()
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		ready := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady)
		require.NotNil(c, ready)
		require.Equal(c, reason, ready.Reason, ready.Message)
	})
	return *meta.FindStatusCondition(jc.Status.Conditions, v1alpha1.ConditionReady)
}

// resolved creates a JobCache and waits for its first revision.
func (tn *tenant) resolved(name string, spec v1alpha1.JobCacheSpec) *v1alpha1.JobCache {
	tn.Helper()
	jc := tn.jobCache(name, spec)
	tn.awaitReady(jc, v1alpha1.ReasonResolved)
	return jc
}

// awaitEvent waits for an event about object.
func (tn *tenant) awaitEvent(object client.Object, reason string) (found eventsv1.Event) {
	tn.Helper()
	eventually(tn.T, func(c *assert.CollectT) {
		var list eventsv1.EventList
		require.NoError(c, cluster.api.List(tn.Context(), &list, client.InNamespace(tn.namespace),
			client.MatchingFields{"regarding.uid": string(object.GetUID()), "reason": reason}))
		require.NotEmpty(c, list.Items, "no event %s", reason)
		found = list.Items[0]
	})
	return found
}

type podOption func(*corev1.Pod)

func newPod(name string, options ...podOption) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "task", Image: "task"}}},
	}
	for _, option := range options {
		option(pod)
	}
	return pod
}

// pod creates a pod, and returns it as admitted.
func (tn *tenant) pod(name string, options ...podOption) *corev1.Pod {
	tn.Helper()
	pod := newPod(name, options...)
	tn.create(pod)
	return pod
}

func labelled(key, value string) podOption {
	return func(pod *corev1.Pod) { metav1.SetMetaDataLabel(&pod.ObjectMeta, key, value) }
}

func using(jobCache string) podOption { return labelled(v1alpha1.LabelUse, jobCache) }

func inJob(id string) podOption { return labelled(v1alpha1.LabelJob, id) }

// ownedBy gives the pod a controller, which need not exist.
func ownedBy(kind, name string) podOption {
	return func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: kind, Name: name, UID: types.UID(kind + "-" + name), Controller: new(true)}}
	}
}

// on binds the pod to an agent's node.
func on(a *agent) podOption { return func(pod *corev1.Pod) { pod.Spec.NodeName = a.node.Name } }
