//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestUnderABandwidthCapAPodGoesBeforeAPrefetch(t *testing.T) {
	w := newWorld(t)
	w.reinstall(sandbox.Values{"agent": sandbox.Values{"bandwidth": "16Mi"}})
	data := noise(50, 48*mib)
	large := w.origin.Put("large", noise(51, 256*mib))
	spec := files(large)
	spec.Retention = &metav1.Duration{}
	spec.Prefetch = &v1alpha1.Prefetch{NodeSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"kubernetes.io/hostname": "n1"}}}
	w.jobCache("later", spec)
	w.waitEntry("n1", large, "to be under way", func(e *v1alpha1.CacheEntry) bool { return e.Status.FetchedBytes > 0 })

	gate := w.origin.Hold("model", mib)
	w.jobCache("model", files(w.origin.Put("model", data)))
	pod := w.pod("task", "model", "sha256sum </jobcache/model", sandbox.At("n1"))
	w.Create(t, pod)
	w.reached(gate)
	received := func() sandbox.Metrics { return w.Metrics(t, w.Agent(t, "n1")) }
	before := received()
	prefetched := w.origin.Sent("large").Requests
	gate.Release()
	sandbox.Eventually(t, "the pod's file to be sent", func(context.Context) error {
		if sent := w.origin.Sent("model").Bytes; sent < int64(len(data)) {
			return fmt.Errorf("%d bytes are sent", sent)
		}
		return nil
	})
	assert.Less(t, w.origin.Sent("large").Requests-prefetched, int64(8), "with equal parts it would get 12 ranges too")
	assert.Equal(t, sum(data), w.output(pod))
	after := received()
	grown := func(name string, labels ...string) float64 {
		return after.Sum(name, labels...) - before.Sum(name, labels...)
	}

	const stages = "jobcache_fill_stage_seconds_total"
	assert.Greater(t, grown("jobcache_fetch_duration_seconds_sum"), 2.5, "48 MiB take 3 s")
	assert.Greater(t, grown(stages, `stage="bandwidth"`), 2.0)
	assert.Positive(t, grown(stages, `stage="flushing"`))
}

func TestAServerThatTakesFourConnectionsIsNotFlooded(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	data := noise(52, 96*mib)
	w.origin.Put("model", data)
	w.origin.SetRate(8 * mib)
	var open, refused atomic.Int64
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(out http.ResponseWriter, request *http.Request) {
		defer open.Add(-1)
		if open.Add(1) > 4 {
			refused.Add(1)
			out.WriteHeader(http.StatusTooManyRequests)
			return
		}
		w.origin.ServeHTTP(out, request)
	})}
	go func() { _ = server.Serve(listener) }() // ends with Close
	t.Cleanup(func() { _ = server.Close() })

	w.jobCache("model", files("http://"+listener.Addr().String()+"/model"))
	assert.Equal(t, sum(data), w.run("task", "model", "sha256sum </jobcache/model"))
	assert.Less(t, refused.Load(), int64(24), "it is asked for 24 ranges")
}
