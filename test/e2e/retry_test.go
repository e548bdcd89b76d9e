//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// waitFetching waits until a node is downloading uri for this many jobs.
func (w *world) waitFetching(node, uri string, refs int32) *v1alpha1.CacheEntry {
	w.t.Helper()
	return w.waitEntry(node, uri, "to be fetching", func(entry *v1alpha1.CacheEntry) bool {
		status := entry.Status
		return status.RefCount == refs && status.FetchedBytes > 0 && status.Conditions[0].Reason == v1alpha1.ReasonFetching
	})
}

func TestDownloadOutlivesItsPod(t *testing.T) {
	t.Parallel()
	data := noise(4, 24*mib)
	for name, c := range map[string]struct {
		archive bool
		read    string
	}{
		"a file":     {false, "sha256sum </jobcache/item"},
		"an archive": {true, "sha256sum </jobcache/item/data"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newHarmlessWorld(t)
			uri := w.origin.Put("item", data)
			spec := files(uri)
			if c.archive {
				spec = withArchives(files(), w.origin.Put("item", tarOfOneFile(t, "data", data)))
			}
			w.jobCache("item", spec)
			gate := w.origin.Hold("item", 12*mib)

			// As a launcher does: each try is a new pod, and so a new job. The second takes the download over.
			for _, name := range []string{"first", "second"} {
				pod := w.pod(name, "item", c.read, sandbox.At(w.first))
				w.Create(t, pod)
				w.reached(gate)
				w.waitFetching(w.first, uri, 1)
				w.Delete(t, pod)
				assert.NotNil(t, w.waitFetching(w.first, uri, 0).Status.EvictionTime)
				gate = w.origin.Hold("item", mib) // progress, so that the source is not given up
			}
			gate.Release()
			w.waitRefs(w.first, uri, 0)
			assert.Equal(t, sum(data), w.run("third", "item", c.read, sandbox.At(w.first)))
			assert.InEpsilon(t, len(data), w.origin.Sent("item").Bytes, 0.25)
		})
	}
}

func TestDownloadThatOutlivedItsPodGivesWayAndCanBePurged(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.origin.SetRate(64 << 10)
	uri := w.origin.Put("model", noise(5, 64*mib))
	w.jobCache("model", files(uri))
	pod := w.pod("task", "model", "true", sandbox.At("n2"))
	w.Create(t, pod)
	w.waitFetching("n2", uri, 1)
	w.WaitPhase(t, pod, corev1.PodPending)
	w.Delete(t, pod)

	entry := w.waitFetching("n2", uri, 0)

	w.jobCache("urgent", files(w.origin.Put("urgent", noise(6, 4*mib))))
	urgent := w.pod("urgent", "urgent", "true", sandbox.At("n2"))
	w.Create(t, urgent)
	waitUntilSending := func(what string, want bool) {
		sandbox.Eventually(t, what, func(context.Context) error {
			before := w.origin.Sent("model").Bytes
			time.Sleep(time.Second)
			if sent := w.origin.Sent("model").Bytes - before; sent > 0 != want {
				return fmt.Errorf("%d bytes were sent in a second", sent)
			}
			return nil
		})
	}
	w.waitFetching("n2", w.origin.URL("urgent"), 1)
	waitUntilSending("the download to pause", false)
	w.Delete(t, urgent)
	waitUntilSending("the download to go on", true)

	require.NoError(t, w.Client.Delete(t.Context(), entry))
	w.waitEvicted(entry)
}
