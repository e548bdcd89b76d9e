package controllers_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func onDemand(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	spec.Files[0].FetchPolicy = v1alpha1.OnDemand
	return spec
}

func TestWhatCannotBeReadOnDemandIsRefused(t *testing.T) {
	tn := newTenant(t)
	uri := tn.serve("table", "rows")
	whole := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Del("Range")
		tn.origin.ServeHTTP(w, r)
	}))
	defer whole.Close()
	refusal := func(name string, spec v1alpha1.JobCacheSpec) string {
		return tn.awaitReady(tn.jobCache(name, onDemand(spec)), string(fault.InvalidSpec)).Message
	}
	digested := files(uri)
	digested.Files[0].SHA256 = someDigest
	assert.Contains(t, refusal("digested", digested), "sha256 cannot be checked")
	assert.Contains(t, refusal("whole", files(whole.URL+"/table")), "does not serve byte ranges; use Eager")
	tn.origin.SetValidators(false)
	assert.Contains(t, refusal("unversioned", files(uri)), "neither ETag nor Last-Modified")
}

func TestAPodReadsOnDemandUntilItEnds(t *testing.T) {
	tn := newTenant(t)
	a, other := tn.agents()
	spec := onDemand(files(tn.serve("table", "rows"), tn.origin.URL("table")+"#eager"))
	tn.resolved("data", spec)
	pod, assignment := a.start("reader", using("data"), func(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(600)) })
	paged, eager := assignment.Revision.Items[0], assignment.Revision.Items[1]
	require.True(t, paged.OnDemand)
	assert.NotEqual(t, eager.Key, paged.Key)

	require.NoError(t, cluster.api.Delete(t.Context(), pod))
	var access brokerapi.Access
	request := brokerapi.AccessRequest{Claim: claimOf(pod), Key: paged.Key, Reading: true}
	require.NoError(t, a.call(brokerapi.PathAccess, request, &access), "it is terminating")
	assert.Equal(t, brokerapi.Access{URI: spec.Files[0].URI, Tenant: access.Tenant}, access)
	assert.Equal(t, tn.namespace, access.Tenant.Namespace)
	assert.Equal(t, brokerapi.ClaimEnded, fault.ReasonOf(other.call(brokerapi.PathAccess, request, &access)), "it is another node's")
	request.Key = eager.Key
	assert.Equal(t, brokerapi.Superseded, fault.ReasonOf(a.call(brokerapi.PathAccess, request, &access)))
}

func streaming(spec v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec {
	spec.Files[0].FetchPolicy = v1alpha1.Streaming
	return spec
}

func TestAPodStreamsUntilItEnds(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", streaming(files(tn.serve("model", "weights"), tn.serve("code", "eager"))))
	pod, assignment := a.start("reader", using("data"), func(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(600)) })
	require.NoError(t, cluster.api.Delete(t.Context(), pod))
	access := func(item int) error {
		return a.call(brokerapi.PathAccess, brokerapi.AccessRequest{Claim: claimOf(pod), Key: assignment.Revision.Items[item].Key}, &brokerapi.Access{})
	}
	eventually(t, func(c *assert.CollectT) { assert.Equal(c, brokerapi.ClaimEnded, fault.ReasonOf(access(1))) })
	require.NoError(t, access(0))
}

func TestAnItemThatCannotBeStreamedGetsAWarning(t *testing.T) {
	tn := newTenant(t)
	tn.origin.SetValidators(false)
	jc := tn.jobCache("data", streaming(files(tn.serve("model", "weights"))))
	assert.Contains(t, tn.awaitEvent(jc, v1alpha1.ReasonNotStreamed).Note, `item "model" acts as Eager`)
	_, assignment := tn.agent().start("reader", using("data"))
	assert.False(t, assignment.Revision.Items[0].Streaming)
}

func TestAFailedReadIsAnEventAndKeepsAServicesNewPodsWaiting(t *testing.T) {
	t.Run("on demand", func(t *testing.T) { testFailedRead(t, onDemand) })
	t.Run("streaming", func(t *testing.T) { testFailedRead(t, streaming) })
}

func testFailedRead(t *testing.T, policy func(v1alpha1.JobCacheSpec) v1alpha1.JobCacheSpec) {
	tn := newTenant(t)
	a := tn.agent()
	tn.resolved("data", policy(files(tn.serve("table", "old rows"))))
	batch, service := inJob("batch"), ownedBy("ReplicaSet", "service")
	task, old := a.start("task", using("data"), batch)
	server, _ := a.start("server", using("data"), service)
	tn.serve("table", "new rows")
	for _, pod := range []*corev1.Pod{task, server} {
		failure := brokerapi.ReadFailure{Claim: claimOf(pod), Key: old.Revision.Items[0].Key, Reason: fault.SourceChanged, Message: "it has grown"}
		require.NoError(t, a.call(brokerapi.PathReadFailed, failure, &struct{}{}))
	}
	assert.Contains(t, tn.awaitEvent(task, string(fault.SourceChanged)).Note, `EIO: JobCache "data": it has grown`)
	_, later := a.start("later-task", using("data"), batch)
	assert.Equal(t, old.Revision, later.Revision)

	next := tn.pod("next-server", using("data"), service, on(a))
	_, err := a.tryAssign(next, nil)
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err))
	assert.ErrorContains(t, err, "start a new rollout")

	tn.remove(server)
	eventually(t, func(c *assert.CollectT) {
		assignment, err := a.tryAssign(next, nil)
		require.NoError(c, err)
		assert.NotEqual(c, old.Revision.ID, assignment.Revision.ID)
	})
}

func TestOnlyPublicPagesAreSharedBetweenNamespaces(t *testing.T) {
	tn := newTenant(t)
	uri := tn.serve("table", "rows")
	keys := func(tn *tenant) (public, private content.Key) {
		tn.secret("login", map[string]string{"token": "t"})
		tn.jobCache("public", onDemand(files(uri)))
		tn.jobCache("private", withSecret("login", onDemand(files(uri))))
		a := tn.agent()
		_, open := a.start("public", using("public"))
		_, closed := a.start("private", using("private"))
		return open.Revision.Items[0].Key, closed.Revision.Items[0].Key
	}
	ourPublic, ourPrivate := keys(tn)
	theirPublic, theirPrivate := keys(anotherTenant(t))
	assert.Equal(t, ourPublic, theirPublic)
	assert.NotContains(t, []content.Key{theirPublic, theirPrivate}, ourPrivate)
}
