package controllers_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// prefetchNode creates a node that has the driver, and that only this tenant's prefetch selects.
func (tn *tenant) prefetchNode(taints ...corev1.Taint) *agent {
	a := tn.agent()
	tn.edit(a.node, func() { a.node.Labels, a.node.Spec.Taints = map[string]string{tn.namespace: "yes"}, taints })
	require.NoError(tn, cluster.api.Create(tn.Context(), &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: a.node.Name},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: v1alpha1.DriverName, NodeID: a.node.Name}}},
	}))
	return a
}

func (tn *tenant) prefetching(uris ...string) v1alpha1.JobCacheSpec {
	spec := files(uris...)
	spec.Prefetch = &v1alpha1.Prefetch{NodeSelector: &metav1.LabelSelector{MatchLabels: map[string]string{tn.namespace: "yes"}}}
	return spec
}

// awaitRequests waits until exactly these URIs are requested of the node, and returns their CacheEntries in that order.
func (a *agent) awaitRequests(uris ...string) []v1alpha1.CacheEntry {
	a.tn.Helper()
	var list v1alpha1.CacheEntryList
	eventually(a.tn.T, func(c *assert.CollectT) {
		list = v1alpha1.CacheEntryList{}
		require.NoError(c, cluster.api.List(a.tn.Context(), &list, client.MatchingFields{"spec.nodeName": a.node.Name}))
		list.Items = slices.DeleteFunc(list.Items, func(entry v1alpha1.CacheEntry) bool { return len(entry.Spec.RequestedBy) == 0 })
		var asked []string
		for _, entry := range list.Items {
			asked = append(asked, entry.Spec.URI)
		}
		assert.ElementsMatch(c, uris, asked)
	})
	slices.SortFunc(list.Items, func(a, b v1alpha1.CacheEntry) int {
		return slices.Index(uris, a.Spec.URI) - slices.Index(uris, b.Spec.URI)
	})
	return list.Items
}

func (a *agent) answer(entry v1alpha1.CacheEntry, status metav1.ConditionStatus, reason string) {
	a.tn.reload(&entry)
	meta.SetStatusCondition(&entry.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionReady, Status: status, Reason: reason})
	require.NoError(a.tn, cluster.api.Status().Update(a.tn.Context(), &entry))
}

func (tn *tenant) awaitPrefetched(jc *v1alpha1.JobCache, reason string) (message string) {
	tn.Helper()
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		condition := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionPrefetched)
		require.NotNil(c, condition)
		assert.Equal(c, jc.Generation, condition.ObservedGeneration)
		assert.Equal(c, reason, condition.Reason)
		message = condition.Message
	})
	return message
}

func TestPrefetchKeepsAnOlderRevisionUntilItIsInTheWay(t *testing.T) {
	tn := newTenant(t)
	node := tn.prefetchNode()
	one, two := tn.serve("one", "1"), tn.serve("two", "2")
	jc := tn.jobCache("model", tn.prefetching(one, one+"#again"))
	node.answer(node.awaitRequests(one)[0], metav1.ConditionTrue, v1alpha1.ReasonCached)
	tn.awaitPrefetched(jc, v1alpha1.ReasonCached)

	tn.edit(jc, func() { jc.Spec.Files = files(tn.origin.URL("typo")).Files })
	tn.awaitPrefetched(jc, string(fault.NotFound))
	tn.edit(jc, func() { jc.Spec.Files = files(two).Files })
	tn.awaitPrefetched(jc, v1alpha1.ReasonFetching)

	node.answer(node.awaitRequests(one, two)[1], metav1.ConditionFalse, string(fault.NoSpace))
	assert.Contains(t, tn.awaitPrefetched(jc, string(fault.NoSpace)), node.node.Name)
	node.answer(node.awaitRequests(two)[0], metav1.ConditionFalse, string(fault.ChecksumMismatch))
	tn.awaitPrefetched(jc, string(fault.ChecksumMismatch))
	node.awaitRequests() // Otherwise every node would download the bad bytes for ever.

	tn.edit(jc, func() { jc.Spec.Files = files(one).Files })
	node.awaitRequests(one)
	tn.edit(jc, func() { jc.Spec.Prefetch = nil })
	node.awaitRequests()
	tn.awaitStatus(jc, func(c *assert.CollectT, status v1alpha1.JobCacheStatus) {
		assert.Nil(c, meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionPrefetched))
	})
}

func TestPrefetchRespectsTaintsAndSharesAnEntry(t *testing.T) {
	tn := newTenant(t)
	plain, gpu := tn.prefetchNode(), tn.prefetchNode(corev1.Taint{Key: "gpu", Effect: corev1.TaintEffectNoSchedule})
	uri := tn.serve("model", "weights")
	first := tn.jobCache("first", tn.prefetching(uri))
	assert.Contains(t, tn.awaitPrefetched(first, v1alpha1.ReasonFetching), "0 of 1 nodes")
	spec := tn.prefetching(uri)
	spec.Prefetch.Tolerations = []corev1.Toleration{{Key: "gpu", Operator: corev1.TolerationOpExists}}
	second := tn.jobCache("second", spec)
	assert.Equal(t, "second", gpu.awaitRequests(uri)[0].Spec.RequestedBy[0].Name)

	tn.remove(second)
	gpu.awaitRequests()
	eventually(t, func(c *assert.CollectT) {
		assert.Equal(c, []v1alpha1.JobCacheReference{{Namespace: tn.namespace, Name: "first"}}, plain.awaitRequests(uri)[0].Spec.RequestedBy)
	})
}

func TestPrefetchSaysWhatItCannotDo(t *testing.T) {
	tn := newTenant(t)
	tn.prefetchNode()
	tn.origin.SetValidators(false)
	jc := tn.jobCache("model", tn.prefetching(tn.serve("model", "weights")))
	assert.Contains(t, tn.awaitPrefetched(jc, v1alpha1.ReasonUnversioned), "sha256")
	tn.edit(jc, func() { jc.Spec.Prefetch.NodeCount = new(int32(2)) })
	assert.Contains(t, tn.awaitPrefetched(jc, v1alpha1.ReasonTooFewNodes), "only 1 nodes")
	tn.edit(jc, func() {
		jc.Spec.Prefetch.NodeSelector.MatchExpressions = []metav1.LabelSelectorRequirement{{Key: "pool", Operator: "in"}}
	})
	assert.Contains(t, tn.awaitPrefetched(jc, string(fault.InvalidSpec)), "prefetch.nodeSelector")
}

func TestPrefetchGivesAccessOnlyToAChosenNode(t *testing.T) {
	tn := newTenant(t)
	chosen, other := tn.prefetchNode(), tn.agent()
	uri := tn.serve("model", "weights")
	tn.jobCache("model", tn.prefetching(uri))
	tn.resolved("unasked", files(uri))
	key := content.Key(chosen.awaitRequests(uri)[0].Spec.Key)
	ask := func(a *agent, jobCache string) (access brokerapi.Access, err error) {
		claim := brokerapi.Claim{Namespace: tn.namespace, JobCache: jobCache}
		err = a.call(brokerapi.PathAccess, brokerapi.AccessRequest{Claim: claim, Key: key}, &access)
		return access, err
	}

	access, err := ask(chosen, "model")
	require.NoError(t, err)
	assert.Equal(t, uri, access.URI)
	_, err = ask(other, "model")
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(err))
	_, err = ask(chosen, "unasked")
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(err))
}
