//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestNewJobGetsNoVersionThatCouldNotBeChecked(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	spec := files(w.origin.Put("fixed", []byte("f")), w.origin.Put("limited", []byte("l1")), w.origin.Put("other", []byte("o1")))
	spec.Files[0].SHA256 = fmt.Sprintf("%x", sha256.Sum256([]byte("f")))
	jc := w.jobCache("data", spec)
	const read = "cd /jobcache; cat fixed limited other"
	here := sandbox.At("n2")
	require.Equal(t, "fl1o1", w.run("first", "data", read, here))

	w.origin.ForceStatus("fixed", http.StatusTooManyRequests)
	w.origin.Put("other", []byte("o2"))
	require.Equal(t, "fl1o2", w.run("second", "data", read, here), "an item with a digest serves on, and holds no other back")

	w.origin.ForceStatus("limited", http.StatusTooManyRequests)
	w.origin.Put("other", []byte("o3"))
	pod := w.waiting("SourceUnavailable", "third", "data", read, here)
	w.edit(jc, func() { jc.Spec.StaleIfError = &metav1.Duration{Duration: time.Hour} })
	assert.Equal(t, "fl1o3", w.output(pod))
	assert.Contains(t, w.WaitEvent(t, pod, "staleIfError").Message, `item "limited"`)
}

// The controllers are stopped while it sets the scene, so that it need not wait for hours.
func TestControllersThatStartAfterADay(t *testing.T) {
	w := newWorld(t)
	jc := w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	w.start("old-1", "table", inJob("old"), sandbox.At("n1"))

	installed.usual = false
	w.Kubectl(t, "delete", "deployment", "jobcache-controller", "--namespace", sandbox.Release, "--cascade=foreground")
	w.origin.Put("table", []byte("two"))
	w.deletePins()
	const failing = 300
	var missing *v1alpha1.JobCache
	for i := range failing {
		missing = w.jobCache(fmt.Sprint("missing-", i), files(w.origin.URL("missing")))
		failed := metav1.Condition{
			Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: "NotFound", ObservedGeneration: 1,
			LastTransitionTime: metav1.NewTime(time.Now().Add(-24 * time.Hour)),
		}
		missing.Status = v1alpha1.JobCacheStatus{
			ObservedGeneration: 1, LastCheckTime: new(metav1.NewTime(time.Now().Add(-50 * time.Minute))), Conditions: []metav1.Condition{failed},
		}
		require.NoError(t, w.Client.Status().Update(t.Context(), missing))
	}
	w.reinstall(sandbox.Values{"launchers": []any{sandbox.Values{"kind": "Pipeline", "labels": []string{"example.org/run"}}}})
	w.waitAdmitting("table")

	step(t, "a pin that was deleted meanwhile is recovered", func() {
		assert.Equal(t, "one", w.run("old-2", "table", catTable, inJob("old"), sandbox.At("n1")))
	})
	step(t, "the chart's launchers decide job identity", func() {
		run := sandbox.Label("example.org/run", "7")
		assert.Equal(t, "two", w.run("step-1", "table", catTable, run, sandbox.At("n1")))
		w.origin.Put("table", []byte("three"))
		assert.Equal(t, "two", w.run("step-2", "table", catTable, run, sandbox.At("n1")))
	})
	step(t, "a JobCache that has long been failing is checked once an hour, or when a pod or an edit asks", func() {
		w.edit(jc, func() { jc.Spec = files(w.origin.URL("absent")) })
		w.waitReason(jc, v1alpha1.ConditionReady, "NotFound") // so the leader has been through those before it
		assert.Zero(t, w.origin.Sent("missing").Requests)

		w.origin.Put("missing", []byte("found"))
		assert.Equal(t, "found", w.run("asks", "missing-0", "cat /jobcache/missing"))
		w.edit(missing, func() { missing.Spec.Files[0].Name = "edited" })
		w.waitReason(missing, v1alpha1.ConditionReady, v1alpha1.ReasonResolved)
	})
}
