package controllers_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/job"
)

const licenceLabel = "test/licence"

// share creates the private JobCache "model", for the namespaces that license gives it.
func (tn *tenant) share(policy v1alpha1.FetchPolicy) *v1alpha1.JobCache {
	spec := files(tn.serve("weights", "bytes") + "?signature=secret")
	spec.Files[0].FetchPolicy = policy
	spec.ShareWith = &v1alpha1.ShareWith{NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{licenceLabel: tn.namespace}}}
	return tn.resolved("model", spec)
}

func (tn *tenant) license(owner string) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: tn.namespace}}
	tn.edit(namespace, func() { namespace.Labels[licenceLabel] = owner })
}

func usingShared(owner, name string) podOption {
	return func(pod *corev1.Pod) {
		using(name)(pod)
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationNamespace, owner)
	}
}

func namingTheVolume(reference string) podOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Volumes = []corev1.Volume{{Name: "own", VolumeSource: corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{
			Driver: v1alpha1.DriverName, VolumeAttributes: map[string]string{v1alpha1.AttributeJobCache: reference},
		}}}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "own", MountPath: "/own"}}
	}
}

func TestASharedJobCacheServesUntilItsUserIsDropped(t *testing.T) {
	owner, user := newTenant(t), anotherTenant(t)
	jc, node := owner.share(v1alpha1.OnDemand), user.agent()
	early := user.pod("early", usingShared(owner.namespace, "model"))
	user.awaitEvent(early, "NotFound")

	user.license(owner.namespace)
	(&pool{tenant: user}).awaitUngated(early)
	_, own := node.start("own", namingTheVolume(owner.namespace+"/model"), inJob("other"))
	running, assignment := node.start("running", usingShared(" "+owner.namespace+"\n", "model"), inJob("run"))
	item := assignment.Revision.Items[0]
	assert.Equal(t, owner.namespace, item.Namespace)
	assert.Equal(t, own.Revision.Items[0].Key, item.Key)
	user.reload(running)
	assert.Equal(t, jc.Status.Revision, running.Labels[v1alpha1.LabelRevision])
	assert.Equal(t, "/jobcache/weights", running.Annotations[v1alpha1.AnnotationFiles])
	owner.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		require.Equal(c, []v1alpha1.NamespaceJobs{{Name: user.namespace, JobCount: 2}}, status.UsedBy)
		require.Equal(c, user.namespace, status.Jobs[0].Namespace)
	})
	var shown v1alpha1.SharedJobCache
	shownKey := client.ObjectKey{Namespace: user.namespace, Name: owner.namespace + ".model"}
	eventually(t, func(c *assert.CollectT) {
		require.NoError(c, cluster.api.Get(t.Context(), shownKey, &shown))
		require.Equal(c, jc.Status.Revision, shown.Status.Revision)
	})
	assert.Equal(t, "5 B", shown.Status.Size)

	// This pod of the pinned job has its assignment, and is dropped before its mount.
	late := user.pod("late", usingShared(owner.namespace, "model"), inJob("run"), on(node))
	lateAssignment := node.assign(late)
	require.True(t, lateAssignment.MustCommit)
	user.license("none")
	assert.Equal(t, fault.NotShared, fault.ReasonOf(node.commitPin(late, lateAssignment, "digest")))
	_, err := node.tryAssign(late, nil)
	assert.Equal(t, fault.NotShared, fault.ReasonOf(err))
	eventually(t, func(c *assert.CollectT) {
		_, err := node.access(late, item.Key)
		require.True(c, brokerapi.Withdrawn(err))
		require.Equal(c, fault.NotShared, fault.ReasonOf(node.call(brokerapi.PathWanted, claimOf(late), &struct{}{})))
	})
	assert.ErrorContains(t, user.try(newPod("replica", usingShared(owner.namespace, "model"), ownedBy("ReplicaSet", "web"))), "spec.shareWith")

	var access brokerapi.Access
	require.NoError(t, node.call(brokerapi.PathAccess, brokerapi.AccessRequest{Claim: claimOf(running), Key: item.Key, Reading: true}, &access))
	assert.Contains(t, access.URI, "signature=secret", "the running pod reads on")
	eventually(t, func(c *assert.CollectT) {
		require.True(c, apierrors.IsNotFound(cluster.api.Get(t.Context(), shownKey, &shown)))
	})
}

func TestAnOutsiderCannotTellWhetherAJobCacheExists(t *testing.T) {
	owner, outsider := newTenant(t), anotherTenant(t)
	jc, node := owner.share(v1alpha1.OnDemand), outsider.agent()
	_, own := owner.agent().start("own", using("model"))
	answers := map[string][]string{}
	for _, name := range []string{"model", "ghost"} {
		reference := owner.namespace + "/" + name
		forged := func(pod *corev1.Pod) {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, job.PinAnnotation(reference), `{"revision":"`+jc.Status.Revision+`","serial":"s"}`)
		}
		byHand := outsider.pod("hand-"+name, namingTheVolume(reference), on(node))
		_, assignErr := node.tryAssign(byHand, nil)
		outsider.edit(byHand, func() { forged(byHand) })
		request := brokerapi.AccessRequest{Claim: claimOf(byHand), Key: own.Revision.Items[0].Key, Reading: true}
		_, accessErr := node.access(byHand, request.Key)
		for _, err := range []error{
			assignErr, accessErr, node.call(brokerapi.PathAccess, request, &brokerapi.Access{}),
			node.commitPin(byHand, own, "digest"),
			outsider.try(newPod("replica", usingShared(owner.namespace, name), ownedBy("ReplicaSet", "web"))),
		} {
			require.Error(t, err)
			answers[name] = append(answers[name], strings.ReplaceAll(err.Error(), name, "NAME"))
		}
		bare := outsider.pod("bare-"+name, usingShared(owner.namespace, name))
		answers[name] = append(answers[name], strings.ReplaceAll(outsider.awaitEvent(bare, "NotFound").Note, name, "NAME"),
			bare.Annotations[v1alpha1.AnnotationFiles])
	}
	assert.Equal(t, answers["ghost"], answers["model"])
}

func TestAPodsOwnNamespaceInAReferenceChangesNothing(t *testing.T) {
	tn := newTenant(t)
	tn.share(v1alpha1.Eager)
	node := tn.agent()
	_, plain := node.start("plain", using("model"), inJob("run"))
	_, annotated := node.start("annotated", usingShared(tn.namespace, "model"), inJob("run"))
	_, byHand := node.start("by-hand", namingTheVolume(tn.namespace+"/model"), inJob("run"))
	assert.Equal(t, []string{plain.Serial, plain.Serial}, []string{annotated.Serial, byHand.Serial})
	assert.ErrorContains(t, tn.try(newPod("capitals", usingShared("Models", "model"))), "in lower case")
}

func TestAnAssignmentHasItsNamespacesQuota(t *testing.T) {
	tn := newTenant(t)
	tn.resolved("data", files(tn.serve("file", "bytes")))
	node := tn.agent()
	other := files(tn.serve("other", "more bytes"))
	other.MountPath = "/other"
	tn.resolved("other", other)
	pod := tn.pod("task", using("data"), split("also-use=other"), on(node))
	assert.Empty(t, node.assign(pod).Quota)
	tn.setQuota("25%")
	eventually(t, func(c *assert.CollectT) { require.Equal(c, amount.Quota("25%"), node.assign(pod).Quota) })
	assert.Equal(t, []int64{10}, slices.Collect(maps.Values(node.assign(pod).Alongside)))
}

func (tn *tenant) setQuota(quota string) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: tn.namespace}}
	tn.edit(namespace, func() { metav1.SetMetaDataAnnotation(&namespace.ObjectMeta, v1alpha1.AnnotationQuota, quota) })
}
