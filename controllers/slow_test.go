package controllers_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestASilentServerIsAwaitedUnlessTheLastVersionCanServe(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	var hung atomic.Bool
	hanging := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if hung.Load() {
			<-r.Context().Done()
			return
		}
		tn.origin.ServeHTTP(w, r)
	}))
	t.Cleanup(func() { hanging.CloseClientConnections(); go hanging.Close() })
	tn.serve("a", "one")
	tn.resolved("data", files(hanging.URL+"/a#sha256="+someDigest))
	hung.Store(true)
	pod := tn.pod("pod", using("data"), on(a))

	url, asked, release := tn.stall()
	building := tn.jobCache("building", files(url+"/a"))
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, err := a.tryAssign(pod, nil)
		require.NoError(c, err)
		require.NoError(c, cluster.api.Get(t.Context(), client.ObjectKeyFromObject(building), building))
		ready := meta.FindStatusCondition(building.Status.Conditions, v1alpha1.ConditionReady)
		require.NotNil(c, ready)
		assert.Contains(c, ready.Message, "the check waits")
	}, time.Minute+patience, tick)

	assert.EqualValues(t, 1, asked.Load(), "the server was not made to start over")
	release()
	tn.awaitReady(building, v1alpha1.ReasonResolved)
}

func TestAnEditEndsTheWaitForASilentServer(t *testing.T) {
	tn := newTenant(t)
	url, asked, _ := tn.stall()
	jc := tn.jobCache("data", files(url+"/a"))
	eventually(t, func(c *assert.CollectT) { assert.Positive(c, asked.Load()) })
	tn.edit(jc, func() { jc.Spec = files(tn.serve("a", "one")) })
	tn.awaitReady(jc, v1alpha1.ReasonResolved)
}

func TestChecksHonourRetryAfter(t *testing.T) {
	tn := newTenant(t)
	a := tn.agent()
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.Header().Set("Retry-After", "600")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer server.Close()
	jc := tn.jobCache("data", files(server.URL+"/a"))
	tn.awaitReady(jc, string(fault.SourceUnavailable))
	for i := range 4 {
		assert.Equal(t, fault.SourceUnavailable, a.refusal(fmt.Sprint("pod-", i)))
	}
	assert.LessOrEqual(t, requests.Load(), int64(2), "once for each replica of the controller")

	tn.edit(jc, func() { jc.Spec = files(tn.serve("a", "one")) })
	tn.awaitReady(jc, v1alpha1.ReasonResolved)
}
