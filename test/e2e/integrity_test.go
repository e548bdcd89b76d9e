//go:build e2e

package e2e

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"lukechampine.com/blake3"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// waitRecorded waits until the controller has recorded the manifest of a node's entry.
func (w *world) waitRecorded(node, uri string) *v1alpha1.CacheEntry {
	w.t.Helper()
	return w.waitEntry(node, uri, "to have a recorded manifest", func(entry *v1alpha1.CacheEntry) bool {
		return entry.Status.ManifestDigest != "" && entry.Annotations["jobcache.dev/manifest"] == entry.Status.ManifestDigest
	})
}

// rot overwrites three bytes of a file in an entry's directory, and makes the entry due for its next check.
func (w *world) rot(entry *v1alpha1.CacheEntry, file string, offset int) {
	w.t.Helper()
	w.OnNode(w.t, entry.Spec.NodeName, `cd "$1/entries/$2"*
		printf rot | dd of="$(compgen -G "$3" | head -n 1)" bs=1 seek="$4" conv=notrunc status=none
		touch -d 2001-01-01 meta/manifest.jsonl`, storeDir, entry.Spec.Key, file, strconv.Itoa(offset))
}

func TestDamageOnDiskIsFoundAndRepaired(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const node, read = "n1", "sha256sum </jobcache/data"
	data := noise(40, 9*mib)
	archive, digest := packedTree(t, 20)
	file, tree, paged := w.origin.Put("file", data), w.origin.Put("tree", archive), w.origin.Put("paged", data)
	w.jobCache("file", oneFile(v1alpha1.Item{URI: file, Name: "data", SHA256: fmt.Sprintf("%x", sha256.Sum256(data))}))
	w.jobCache("tree", withArchives(files(), tree))
	w.jobCache("paged", onDemand(files(paged+"#data")))
	pods := map[string]*corev1.Pod{}
	for _, name := range []string{"file", "tree", "paged"} {
		pods[name] = w.start(name, name, sandbox.At(node))
	}
	require.Equal(t, sum(data), w.Exec(t, pods["paged"], read))
	pages := w.waitEntry(node, paged, "to have all pages", func(entry *v1alpha1.CacheEntry) bool {
		return entry.Status.FetchedBytes >= int64(len(data))
	})

	w.origin.ResetCounts()
	repair := w.origin.Hold("file", 1)
	w.rot(w.waitRefs(node, file, 1), "data", 5*mib)
	w.rot(w.waitRefs(node, tree, 1), "data/bin/hello", 0)
	w.rot(pages, "pages/*", 5)

	step(t, "no new pod gets a file that is known to be damaged, and one piece repairs it for all", func() {
		assert.Contains(t, w.WaitEvent(t, pods["file"], v1alpha1.ReasonCacheDamaged).Message, `item "data"`)
		w.reached(repair)
		next := w.pod("next", "file", read, sandbox.At(node))
		w.Create(t, next)
		w.waitRefsOfAnyState(node, file, 2)
		w.WaitPhase(t, next, corev1.PodPending)
		repair.Release()
		assert.Equal(t, sum(data), w.output(next))
		w.WaitEvent(t, pods["file"], v1alpha1.ReasonCacheRepaired)
		assert.Equal(t, sum(data), w.Exec(t, pods["file"], read))
		assert.InDelta(t, 4*mib, w.origin.Sent("file").Bytes, 64<<10)
	})

	step(t, "an unpacked file is repaired from a new copy of its archive", func() {
		w.WaitEvent(t, pods["tree"], v1alpha1.ReasonCacheRepaired)
		script := "cd /jobcache/tree; " + treeDigest
		assert.Equal(t, digest, w.run("next-tree", "tree", script, sandbox.At(node)))
		assert.Equal(t, "hello\n", w.Exec(t, pods["tree"], "/jobcache/tree/bin/hello"))
	})

	step(t, "a damaged page is dropped and fetched again", func() {
		w.WaitEvent(t, pods["paged"], v1alpha1.ReasonCacheDamaged)
		assert.Equal(t, sum(data), w.run("next-paged", "paged", read, sandbox.At(node)))
		assert.InDelta(t, mib, w.origin.Sent("paged").Bytes, 64<<10)
	})

	step(t, "the checks read at idle priority", func() {
		pid := w.ContainerPID(t, node, sandbox.Release, w.Agent(t, node).Name, "agent")
		assert.Contains(t, w.OnNode(t, node, `ionice -p $(ls "/proc/$1/task") || true`, strconv.Itoa(pid)), "idle")
	})
}

func (w *world) waitRefsOfAnyState(node, uri string, refs int32) {
	w.t.Helper()
	w.waitEntry(node, uri, fmt.Sprintf("to have %d references", refs), func(entry *v1alpha1.CacheEntry) bool {
		return entry.Status.RefCount == refs
	})
}

func TestPeersAreNotTakenAtTheirWord(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const read = "sha256sum </jobcache/data"
	data := noise(41, mib)
	fetchedFrom := func(uri string) any { return w.waitRefs("n2", uri, 0).Status.FetchedFrom }

	step(t, "a node that changes a private item, and its own hashes to match, fools nobody", func() {
		uri := w.origin.Put("forged", data)
		w.jobCache("forged", files(uri+"?signature=private#data"))
		w.start("forger", "forged", sandbox.At("n1"))
		forged := slices.Concat([]byte("rot"), data[3:])
		w.OnNode(t, "n1", `cd "$1/entries/$2"*
			printf rot | dd of=data conv=notrunc status=none
			for file in meta/*.jsonl; do sed "s/$3/$4/" "$file" >/tmp/forged.jsonl; cat /tmp/forged.jsonl >"$file"; done
			grep -q "$4" meta/manifest.jsonl`,
			storeDir, w.waitRecorded("n1", uri).Spec.Key, fmt.Sprintf("%x", blake3.Sum256(data)), fmt.Sprintf("%x", blake3.Sum256(forged)))
		w.origin.ResetCounts()
		assert.Equal(t, sum(data), w.run("victim", "forged", read, sandbox.At("n2")))
		assert.GreaterOrEqual(t, w.origin.Sent("forged").Bytes, int64(len(data)))
	})

	step(t, "a node that reports an entry which the controller did not let it fetch is no peer", func() {
		uri := w.origin.Put("claimed", data)
		w.jobCache("claimed", files(uri+"#data"))
		w.start("claimant", "claimed", sandbox.At("n1"))
		vouched := w.waitRecorded("n1", uri)
		require.NoError(t, w.Client.Delete(t.Context(), vouched))
		w.waitEntry("n1", uri, "to be reported by its agent alone", func(entry *v1alpha1.CacheEntry) bool {
			return entry.UID != vouched.UID && entry.Status.ManifestDigest != ""
		})
		assert.Equal(t, sum(data), w.run("other", "claimed", read, sandbox.At("n2")))
		assert.EqualValues(t, v1alpha1.FetchedFromOrigin, fetchedFrom(uri))
	})
}

func TestAPinnedJobGetsAChangedArchiveUnpackedFromAPeer(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const script = "cd /jobcache/env; " + treeDigest
	archive, digest := packedTree(t, 50)
	uri := w.origin.Put("env", archive)
	w.jobCache("env", withArchives(files(), uri))
	w.start("first", "env", inJob("all"), sandbox.At("n1"))
	w.OnNode(t, "n1", `rm "$1/packed/$2"*/*`, storeDir, w.waitRecorded("n1", uri).Spec.Key)
	other, _ := packedTree(t, 3)
	w.origin.Put("env", other)

	assert.Equal(t, digest, w.run("second", "env", script, inJob("all"), sandbox.At("n2")))
	assert.Equal(t, w.waitRecorded("n1", uri).Status.ManifestDigest, w.waitRecorded("n2", uri).Status.ManifestDigest)
}

func TestATokenThatExpiresDuringADownloadIsRenewed(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	data := noise(42, 80*mib) // more ranges than are open at once
	w.origin.RequireToken("first")
	secret := w.secret("token", map[string][]byte{"token": []byte("first")})
	w.jobCache("model", oneFile(v1alpha1.Item{URI: w.origin.Put("data", data), SecretRef: secret}))
	gate := w.origin.Hold("data", 8*mib)
	pod := w.pod("pod", "model", "sha256sum </jobcache/data")
	w.Create(t, pod)
	w.reached(gate)

	w.origin.RequireToken("second")
	before := w.origin.Sent("data").Requests
	gate.Release()
	sandbox.Eventually(t, "the old token to be refused", func(context.Context) error {
		if w.origin.Sent("data").Requests == before {
			return errors.New("there has been no new request")
		}
		return nil
	})
	w.Kubectl(t, "patch", "secret", secret.Name, "--namespace", w.ns, "--patch", `{"stringData": {"token": "second"}}`)
	assert.Equal(t, sum(data), w.output(pod))
	assert.Less(t, w.origin.Sent("data").Bytes, int64(len(data))*101/100)
}

func TestASourceThatDripsIsGivenUp(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	data := noise(43, mib)
	spec := files(w.origin.Put("data", data))
	spec.MaxAge = &metav1.Duration{Duration: time.Hour} // The job then needs no check of its own.
	w.waitReason(w.jobCache("model", spec), v1alpha1.ConditionResolved, v1alpha1.ReasonResolved)
	w.origin.SetRate(100)
	pod := w.waiting("next to nothing", "pod", "model", "sha256sum </jobcache/data")
	w.origin.SetRate(0)
	assert.Equal(t, sum(data), w.output(pod))
}
