//go:build upgrade

package upgrade

import (
	"context"
	"fmt"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/sandbox"
)

// Halfway through the upgrade, one node has the new agent and the other still has the release's.
const newNode, oldNode = "n1", "n2"

// halfway has the JobCaches that are read while the two nodes have different agents.
type halfway struct {
	*cluster
	server *origin.Server
	// onNew and onOld are each cached on that node alone. The files of rotten are damaged on newNode.
	onNew, onOld, rotten *jobCache
}

// prepareHalfway has the release fill the caches.
func (s *sources) prepareHalfway() *halfway {
	h := &halfway{cluster: s.cluster, server: s.Origin(s.t)}
	oneFile := func(name string) *jobCache {
		j := &jobCache{sources: s, files: map[string][]byte{}}
		j.object = &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: s.ns, Name: name}}
		j.addFile(j.overHTTP("file", h.server, "", false, j.newFile))
		return j
	}
	h.onNew, h.onOld, h.rotten = oneFile("on-new"), oneFile("on-old"), oneFile("rotten")
	h.rotten.addFile(h.rotten.s3Directory("directory", "private"))
	h.Create(h.t, h.onNew.object, h.onOld.object, h.rotten.object)
	h.expectJobs("fill", map[*jobCache]string{h.onNew: newNode, h.onOld: oldNode, h.rotten: newNode})
	return h
}

// expectJobs runs a new job for each JobCache on its node, all at once, and deletes them.
func (h *halfway) expectJobs(prefix string, nodes map[*jobCache]string) {
	pods := map[*jobCache][]*corev1.Pod{}
	for cache, node := range nodes {
		pods[cache] = h.runNewJob(prefix+"-"+cache.object.Name, cache, node)
	}
	for cache, started := range pods {
		h.expectContents(started, cache.contents())
		require.NoError(h.t, h.Client.Delete(h.t.Context(), started[0]))
	}
}

// rot overwrites three bytes in each entry of rotten, once no pod has it. A check then evicts it and fetches nothing.
func (h *halfway) rot() {
	var keys []string
	h.waitEntries(newNode, "to be unused if it is to rot", func(entry v1alpha1.CacheEntry) bool {
		return !isRotten(entry) || entry.Status.RefCount == 0
	})
	for _, entry := range h.entries(newNode) {
		if isRotten(entry) {
			keys = append(keys, entry.Spec.Key)
		}
	}
	require.Len(h.t, keys, 2)
	h.OnNode(h.t, newNode, `for key; do
		file=$(find /var/lib/jobcache/store-v1/entries/"$key"*/data -type f -print -quit)
		modified=$(stat -c %y "$file")
		printf rot | dd of="$file" bs=1 seek=1000 conv=notrunc status=none
		touch -d "$modified" "$file"
	done`, keys...)
}

func isRotten(entry v1alpha1.CacheEntry) bool { return strings.Contains(entry.Spec.URI, "/rotten/") }

// upgrade replaces the controllers and the agent of newNode.
func (h *halfway) upgrade(valuesFlag string) {
	h.setAgentStrategy("OnDelete")
	h.helmUpgrade(valuesFlag)
	h.Delete(h.t, h.Agent(h.t, newNode))
	h.waitUpgraded(h.Agent(h.t, oldNode).Name)
	require.Equal(h.t, "jobcache:released", h.Agent(h.t, oldNode).Spec.Containers[0].Image)
}

// finish replaces the agent of oldNode.
func (h *halfway) finish() {
	h.setAgentStrategy("RollingUpdate")
	h.waitUpgraded("")
}

func (h *halfway) setAgentStrategy(strategy string) {
	h.Kubectl(h.t, "patch", "daemonset", "jobcache-agent", "--namespace", sandbox.Release,
		"--patch", fmt.Sprintf(`{"spec": {"updateStrategy": {"type": %q}}}`, strategy))
}

// expectManifestsAndRot expects the new agent to learn of both from its disk alone.
func (h *halfway) expectManifestsAndRot() {
	h.waitForManifests(newNode)
	agent := h.Agent(h.t, newNode)
	sandbox.Eventually(h.t, "both rotten entries to be found", func(context.Context) error {
		if found := h.Metrics(h.t, agent).Sum("jobcache_damaged_entries_total"); found < 2 {
			return fmt.Errorf("%v are", found)
		}
		return nil
	})
	metrics := h.Metrics(h.t, agent)
	assert.EqualValues(h.t, 2, metrics.Sum("jobcache_damaged_entries_total"))
	assert.Zero(h.t, metrics.Sum(fetchedBytes))
}

// expectOriginInPlaceOfPeers gives each node a pod whose file only the other node has.
func (h *halfway) expectOriginInPlaceOfPeers() {
	h.server.ResetCounts()
	h.expectJobs("halfway", map[*jobCache]string{h.onNew: oldNode, h.onOld: newNode, h.rotten: newNode})
	for name, node := range map[string]string{"on-new/file": oldNode, "on-old/file": newNode} {
		sent := h.server.SentByClient(name)[h.NodeAddress(h.t, node)]
		assert.GreaterOrEqual(h.t, sent.Bytes, int64(fileSize), "bytes of %s that the origin sent to %s", name, node)
	}
	agent := h.Agent(h.t, newNode)
	h.fetchedHalfway[agent.UID] = h.Metrics(h.t, agent).Sum(fetchedBytes)
}

func (c *cluster) waitForManifests(node string) {
	c.waitEntries(node, "to have a manifest", func(entry v1alpha1.CacheEntry) bool {
		return isRotten(entry) || entry.Status.ManifestDigest != ""
	})
}

func (c *cluster) waitEntries(node, what string, done func(v1alpha1.CacheEntry) bool) {
	sandbox.Eventually(c.t, "each entry on "+node+" "+what, func(context.Context) error {
		for _, entry := range c.entries(node) {
			if !done(entry) {
				return fmt.Errorf("%s has the status %+v", entry.Spec.URI, entry.Status)
			}
		}
		return nil
	})
}

func (c *cluster) entries(node string) []v1alpha1.CacheEntry {
	var list v1alpha1.CacheEntryList
	require.NoError(c.t, c.Client.List(c.t.Context(), &list, client.MatchingFields{"spec.nodeName": node}))
	require.NotEmpty(c.t, list.Items)
	return list.Items
}
