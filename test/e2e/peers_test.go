//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// purge evicts all versions of uri from some nodes, so that no peer has them.
func (w *world) purge(uri string, nodes ...string) {
	w.t.Helper()
	whenUnused := client.RawPatch(types.MergePatchType, []byte(`{"spec":{"evictionPolicy":"WhenUnused"}}`))
	for _, node := range nodes {
		sandbox.Eventually(w.t, uri+" to leave "+node, func(ctx context.Context) error {
			found, err := w.entries(ctx, node, uri)
			for i := range found {
				err = fmt.Errorf("%s is there (%v)", found[i].Name, w.Client.Patch(ctx, &found[i], whenUnused)) //nolint:errorlint // It may be nil.
			}
			return err
		})
	}
}

func (w *world) peerPort(node string) string {
	return net.JoinHostPort(w.Agent(w.t, node).Status.PodIP, "7443")
}

func TestPeers(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	node, there := w.ownNode()
	w.Agent(t, node)
	const read = "sha256sum </jobcache/data"

	step(t, "with the origin down, a new node gets a private archive and a file from a peer", func() {
		archive, digest := packedTree(t, 50)
		data := noise(30, mib)
		env, table := w.origin.Put("env", archive), w.origin.Put("data", data)
		w.jobCache("both", withArchives(files(table), env+"?signature=secret"))
		const script = read + "; cd /jobcache/env; " + treeDigest
		w.run("warm", "both", script, inJob("both"), sandbox.At("n1"))
		held := w.waitRefs("n1", env, 0).Status
		assert.Equal(t, v1alpha1.FetchedFromOrigin, held.FetchedFrom)
		assert.GreaterOrEqual(t, held.PackedBytes, int64(len(archive)))

		w.origin.Down()
		assert.Equal(t, sum(data)+digest, w.run("cold", "both", script, inJob("both"), there))
		require.NoError(t, w.origin.Up())
		assert.Equal(t, v1alpha1.FetchedFromPeer, w.waitRefs(node, env, 0).Status.FetchedFrom)
		metrics := w.Metrics(t, w.Agent(t, node))
		assert.EqualValues(t, len(data)+len(archive), metrics.Sum("jobcache_read_external_bytes_total", `from="peer"`))
		assert.Zero(t, metrics.Sum("jobcache_read_external_bytes_total", `from="origin"`))
	})

	step(t, "a stranger gets nothing from the port", func() {
		address := w.peerPort(node)
		said := w.RunPod(t, sandbox.Pod(w.ns, "stranger", "wget -qO- http://"+address+"/peer/v2/piece?piece=0 2>&1 || true", there))
		assert.Regexp(t, "400 Bad Request|reset by peer", said)
		conn, err := tls.Dial("tcp", address, &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"http/1.1"}})
		require.NoError(t, err)
		defer conn.Close()
		got, err := io.ReadAll(conn)
		assert.ErrorContains(t, err, "certificate required")
		assert.Empty(t, got)
	})

	step(t, "a piece that is damaged on a peer's disk is not mounted elsewhere", func() {
		data := noise(31, 9*mib)
		uri := w.origin.Put("damaged", data)
		w.jobCache("damaged", files(uri+"#data"))
		w.run("holder", "damaged", "true", there)
		w.OnNode(t, node, `printf rot | dd of="$(echo "$1/entries/$2"*/data)" bs=1 seek=5000000 conv=notrunc status=none`, storeDir, w.waitRefs(node, uri, 0).Spec.Key)
		sent := func() float64 { return w.Metrics(t, w.Agent(t, node))["jobcache_sent_peer_bytes_total"] }
		before := sent()
		assert.Equal(t, sum(data), w.run("taker", "damaged", read, sandbox.At("n2")))
		assert.GreaterOrEqual(t, sent()-before, float64(4*mib))
	})

	step(t, "the first node's plug is pulled half way, and the others finish", func() {
		data := noise(32, 24*mib)
		uri := w.origin.Put("model", data)
		w.jobCache("model", files(uri+"#data"))
		gate := w.origin.Hold("model", 12*mib)
		w.Create(t, w.pod("first", "model", read, inJob("all"), there))
		w.reached(gate)
		others := []*corev1.Pod{w.pod("second", "model", read, inJob("all"), sandbox.At("n1")), w.pod("third", "model", read, inJob("all"), sandbox.At("n2"))}
		w.Create(t, others[0], others[1])
		for _, follower := range []string{"n1", "n2"} {
			w.waitEntry(follower, uri, "to be under way", func(entry *v1alpha1.CacheEntry) bool { return entry.Status.FetchedBytes >= 8*mib })
		}

		w.StopNode(t, node)
		w.origin.ResetCounts()
		gate.Release()
		for _, pod := range others {
			assert.Equal(t, sum(data), w.output(pod))
		}
		sent := w.origin.SentByClient("model")
		assert.Less(t, min(sent[w.NodeAddress(t, "n1")].Bytes, sent[w.NodeAddress(t, "n2")].Bytes), int64(16), "only one takes over at the origin")
		w.RemoveNode(t, node)
	})
}
