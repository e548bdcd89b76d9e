//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func restartAlways(pod *corev1.PodTemplateSpec) { pod.Spec.RestartPolicy = corev1.RestartPolicyAlways }

// ranAgain is a check for WaitFor.
func ranAgain(pod *corev1.Pod) func() error {
	return func() error {
		if status := pod.Status.ContainerStatuses[0]; status.RestartCount == 0 || status.State.Running == nil {
			return fmt.Errorf("it is %v", status.State)
		}
		return nil
	}
}

// TestNewNode follows a node from its first boot, through its agent's and its kubelet's deaths, to its deletion.
func TestNewNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	table, model := noise(4, mib), noise(5, 96*mib)
	tableURI, modelURI := w.origin.Put("table", table), w.origin.Put("model", model)
	w.jobCache("table", files(tableURI))
	w.jobCache("model", files(modelURI))

	node, there := w.ownNode(v1alpha1.TaintAgentNotReady+"=true:NoSchedule", v1alpha1.TaintAgentNotReadyForAutoscaler+"=true:NoSchedule")
	w.Agent(t, node)
	object := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}
	w.WaitFor(t, object, "to lose the start-up taints alone", func() error {
		if len(object.Spec.Taints) != 1 || object.Spec.Taints[0].Key != "own" {
			return fmt.Errorf("its taints are %v", object.Spec.Taints)
		}
		return nil
	})
	const readTable = "sha256sum </jobcache/table"
	var reader *corev1.Pod

	step(t, "metrics count each pod's bytes", func() {
		reader = w.start("reader", "table", there)
		assert.Equal(t, sum(table), w.run("second", "table", readTable, there))
		metrics := w.Metrics(t, w.Agent(t, node))
		for series, want := range map[string]float64{
			`jobcache_read_cache_bytes_total{fetch="eager"}`:                   mib,
			`jobcache_requested_external_bytes_total{fetch="eager"}`:           mib,
			`jobcache_read_external_bytes_total{fetch="eager", from="origin"}`: mib,
			`jobcache_hit_ratio{fetch="eager"}`:                                0.5,
			`jobcache_publish_duration_seconds_count{cache="hit"}`:             1,
			`jobcache_publish_duration_seconds_count{cache="miss"}`:            1,
			`jobcache_fetch_duration_seconds_count{result="Success"}`:          1,
		} {
			assert.InDelta(t, want, metrics[series], 0, series)
		}
		assert.InEpsilon(t, mib, metrics[`jobcache_space_used_bytes{disk="/var/lib/jobcache"}`], 0.1)
		assert.Positive(t, metrics[`jobcache_space_available_bytes{disk="/var/lib/jobcache"}`])
	})

	step(t, "a killed agent resumes its download, while a pod reads on and another lands", func() {
		gate := w.origin.Hold("model", 88*mib)
		loader := w.pod("loader", "model", "sha256sum </jobcache/model", there)
		w.Create(t, loader)
		w.reached(gate)
		w.waitEntry(node, modelURI, "to get that far", func(entry *v1alpha1.CacheEntry) bool { return entry.Status.FetchedBytes >= 88*mib })
		held := w.waitRefs(node, tableURI, 1)

		w.KillAgent(t, node)
		w.origin.ResetCounts()
		gate.Release()
		w.Delete(t, held)
		early := w.pod("early", "table", readTable, there)
		w.Create(t, early)
		assert.Equal(t, sum(table), w.Exec(t, reader, readTable))

		assert.Equal(t, sum(model), w.output(loader))
		assert.Equal(t, sum(table), w.output(early))
		assert.Less(t, w.origin.Sent("model").Bytes, int64(76*mib), "at most one unfinished piece of each connection is fetched again")
		assert.Less(t, w.origin.Sent("table").Bytes, int64(16))
		w.waitRefs(node, tableURI, 1)
	})

	step(t, "a restarted kubelet makes no extra mount", func() {
		w.RestartKubelet(t, node)
		assert.Equal(t, sum(table), w.run("after-kubelet", "table", readTable, there))
		assert.Len(t, w.mounts(reader), 1)
		w.waitRefs(node, tableURI, 1)
	})

	step(t, "unpublish may come twice, or for an unknown volume", func() {
		target := strings.Fields(w.mounts(reader)[0])[4]
		id := strings.TrimSpace(w.OnNode(t, node, `grep -o 'csi-[0-9a-f]\{64\}' "$1/vol_data.json"`, path.Dir(target)))
		w.Delete(t, reader)
		connection, err := grpc.NewClient("unix://"+w.CSISocket(node), grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(t, err)
		defer connection.Close()
		for _, id := range []string{id, "unknown"} {
			_, err := csi.NewNodeClient(connection).NodeUnpublishVolume(t.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: id, TargetPath: target})
			assert.NoError(t, err)
		}
	})

	step(t, "a deleted node's CacheEntries go", func() {
		pod := w.start("last", "table", there)
		w.waitRefs(node, tableURI, 1)
		w.RemoveNode(t, node)
		sandbox.Eventually(t, "them to go", func(ctx context.Context) error {
			var left v1alpha1.CacheEntryList
			if err := w.Client.List(ctx, &left, client.MatchingFields{"spec.nodeName": node}); err != nil || len(left.Items) == 0 {
				return err
			}
			return fmt.Errorf("%d are left", len(left.Items))
		})
		assert.Empty(t, pod.Finalizers)
	})
}

// step is part of a story in which each builds on the last.
func step(t *testing.T, name string, run func()) {
	t.Helper()
	t.Log("step:", name)
	run()
}

func TestNodeLosesPower(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	archive, digest := packedTree(t, 200)
	data := map[string][]byte{"whole": noise(6, mib), "short": noise(7, mib), "missing": noise(8, mib), "half": noise(9, 16*mib)}
	uris := map[string]string{"env": w.origin.Put("env", archive)}
	for name := range data {
		uris[name] = w.origin.Put(name, data[name])
	}
	w.jobCache("kept", withArchives(files(uris["whole"]), uris["env"]))
	w.jobCache("damaged", files(uris["short"], uris["missing"]))
	w.jobCache("half", files(uris["half"]))
	node, there := w.ownNode()

	service := w.start("service", "kept", there, restartAlways)
	leaver := w.start("leaver", "kept", there)
	hurt := w.start("hurt", "damaged", there, restartAlways)
	gate := w.origin.Hold("half", 8*mib)
	loader := w.pod("loader", "half", "sha256sum </jobcache/half", there)
	w.Create(t, loader)
	w.reached(gate)
	w.waitRefs(node, uris["whole"], 2)
	dataOf := func(name string) string {
		return w.NodeFile(node, storeDir) + "/entries/" + w.waitRefs(node, uris[name], 1).Spec.Key
	}
	short, missing := dataOf("short"), dataOf("missing")

	w.StopNode(t, node)
	_, err := sandbox.Run("bash", "-ec", `truncate --size 1000 "$1"*/data; rm "$2"*/data`, "bash", short, missing)
	require.NoError(t, err)
	require.NoError(t, w.Client.Delete(t.Context(), leaver, client.GracePeriodSeconds(0)))
	w.origin.ResetCounts()
	gate.Release()
	w.StartNode(t, node)

	assert.Equal(t, sum(data["half"]), w.output(loader))
	for _, pod := range []*corev1.Pod{service, hurt} {
		w.WaitFor(t, pod, "to run again", ranAgain(pod))
	}
	assert.Equal(t, sum(data["whole"])+digest, w.Exec(t, service, "sha256sum </jobcache/whole; cd /jobcache/env; "+treeDigest))
	assert.Equal(t, sum(data["short"])+sum(data["missing"]), w.Exec(t, hurt, "sha256sum </jobcache/short; sha256sum </jobcache/missing"))
	assert.Zero(t, w.origin.Sent("whole").Bytes+w.origin.Sent("env").Bytes)
	assert.Equal(t, "service", w.waitRefs(node, uris["whole"], 1).Status.Jobs[0].Name)
	w.waitOnNode(node, "only the running pods' holds to be left", `[ "$(ls "$1/holds" | wc -l)" = "$2" ] && [ -z "$(ls "$1/staging")" ]`,
		storeDir, "2")
	assert.Empty(t, slices.Concat(w.mounts(leaver), w.mounts(loader)))
}
