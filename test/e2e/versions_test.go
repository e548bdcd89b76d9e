//go:build e2e

package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const readTable = `echo "$JOBCACHE_FILES"; cat "$JOBCACHE_FILES"`

func TestJobKeepsItsBytesAndEnvironment(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	jc := w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	const one = "/jobcache/table\none"
	running := w.start("old-1", "table", inJob("old"), sandbox.At(w.first))

	w.edit(jc, func() {
		jc.Spec = files(w.origin.Put("other", []byte("two")))
		jc.Spec.MountPath = "/elsewhere"
	})
	assert.Equal(t, "/elsewhere/other\ntwo", w.run("new", "table", readTable))
	assert.Equal(t, one, w.run("old-2", "table", readTable, inJob("old"), sandbox.At(w.first)))

	w.Delete(t, jc)
	assert.Equal(t, one, w.run("old-3", "table", readTable, inJob("old"), sandbox.At(w.second)), "a cold node, and no JobCache")
	assert.Equal(t, one, w.Exec(t, running, readTable))
}

func TestChangedSourceNeverReachesAnOlderJob(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	const read = "cat /jobcache/table"
	assert.Equal(t, "one", w.run("old-1", "table", read, inJob("old"), sandbox.At("n1")))

	w.origin.Put("table", []byte("two"))
	assert.Equal(t, "two", w.run("new", "table", read, sandbox.At("n1")))
	assert.Equal(t, "one", w.run("old-2", "table", read, inJob("old"), sandbox.At("n1")))
	assert.Equal(t, "one", w.run("old-3", "table", read, inJob("old"), sandbox.At("n2")), "a cold node gets it from a peer")
	w.purge(w.origin.URL("table"), "n1", "n2")
	stuck := w.waiting("SourceChanged", "old-4", "table", read, inJob("old"), sandbox.At("n2"))
	assert.Empty(t, w.mounts(stuck))
	w.Delete(t, stuck)
}

func TestStaleIfErrorCoversAnOutageButNoRefusal(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	spec := files(w.origin.Put("table", []byte("one")))
	spec.StaleIfError = &metav1.Duration{Duration: time.Hour}
	jc := w.jobCache("table", spec)
	const read = "cat /jobcache/table"
	here := sandbox.At(w.second)
	running := w.start("running", "table", here)
	w.waitReason(jc, v1alpha1.ConditionReady, v1alpha1.ReasonResolved)

	w.origin.Down()
	assert.Equal(t, "one", w.run("during-outage", "table", read, here))
	assert.Equal(t, corev1.EventTypeWarning, w.WaitEvent(t, jc, "SourceUnavailable").Type)
	assert.NoError(t, w.origin.Up())

	w.origin.ForceStatus("table", http.StatusForbidden)
	pod := w.waiting("AccessDenied", "refused", "table", read, here)
	w.origin.ForceStatus("table", http.StatusNotFound)
	w.WaitEvent(t, pod, "NotFound")
	assert.Equal(t, "one", w.Exec(t, running, read))
	w.origin.ForceStatus("table", 0)
	assert.Equal(t, "one", w.output(pod))
}

func TestMaxAgeSparesTheSourceUntilTheSpecChanges(t *testing.T) {
	t.Parallel()
	w := newHarmlessWorld(t)
	spec := files(w.origin.Put("table", []byte("one")))
	spec.MaxAge = &metav1.Duration{Duration: time.Hour}
	jc := w.jobCache("table", spec)
	const read = "cat /jobcache/table"
	here := sandbox.At(w.first)
	w.waitReason(jc, v1alpha1.ConditionReady, v1alpha1.ReasonResolved)
	assert.Equal(t, "one", w.run("first", "table", read, here))

	w.origin.Put("table", []byte("two"))
	w.origin.ResetCounts()
	assert.Equal(t, "one", w.run("second", "table", read, here))
	assert.Zero(t, w.origin.Sent("").Requests)
	w.edit(jc, func() { jc.Spec.MaxAge.Duration *= 2 })
	assert.Equal(t, "two", w.run("third", "table", read, here))
}

func TestUnversionedSourceIsFetchedForEachJob(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.origin.SetValidators(false)
	jc := w.jobCache("table", files(w.origin.Put("table", []byte("one"))))
	const read = "cat /jobcache/table"
	assert.Equal(t, "one", w.run("old-1", "table", read, inJob("old"), sandbox.At("n1")))
	assert.Equal(t, corev1.EventTypeWarning, w.WaitEvent(t, jc, "sha256").Type)

	w.origin.Put("table", []byte("longer"))
	assert.Equal(t, "longer", w.run("new", "table", read, sandbox.At("n1")))
	assert.Equal(t, "one", w.run("old-2", "table", read, inJob("old"), sandbox.At("n2")), "a cold node gets it from a peer")
	w.purge(w.origin.URL("table"), "n1", "n2")
	w.waiting("SourceChanged", "old-3", "table", read, inJob("old"), sandbox.At("n2"))
}
