//go:build e2e

// Package e2e tests the chart and the image on the sandbox. Tests that disturb the whole cluster
// run one at a time; the others run together, those that disturb a node on one of their own.
package e2e

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/job"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	mib = 1 << 20
	// storeDir is the store on a node's default disk.
	storeDir = "/var/lib/jobcache/store-v1"
)

// installed is whether the chart is installed with the usual values.
var installed struct {
	sync.Mutex
	usual bool
}

// world is one test's namespace and HTTP origin, on a cluster that has jobcache.
type world struct {
	*sandbox.Cluster
	t      *testing.T
	ns     string
	origin *origin.Server
	// first and second are two nodes that other tests use too.
	first, second string
}

func newWorld(t *testing.T, namespaceLabels ...map[string]string) *world {
	t.Helper()
	c := sandbox.Connect(t, v1alpha1.AddToScheme)
	installed.Lock()
	defer installed.Unlock()
	if !installed.usual {
		c.Install(t, values(nil))
		installed.usual = true
	}
	return &world{Cluster: c, t: t, ns: c.Namespace(t, namespaceLabels...), origin: c.Origin(t), first: "n1", second: "n2"}
}

// newHarmlessWorld is newWorld for a test that breaks nothing, and needs only the API server, its namespace and its
// origin. hack/test-cluster runs the tests that call it on a user's own cluster, which has jobcache already.
func newHarmlessWorld(t *testing.T, namespaceLabels ...map[string]string) *world {
	t.Helper()
	if !sandbox.OnOwnCluster() {
		return newWorld(t, namespaceLabels...)
	}
	c := sandbox.ConnectToOwnCluster(t, v1alpha1.AddToScheme)
	var nodes corev1.NodeList
	var drivers storagev1.CSINodeList
	require.NoError(t, errors.Join(c.Client.List(t.Context(), &nodes), c.Client.List(t.Context(), &drivers)))
	var usable []string
	for _, node := range nodes.Items {
		hasDriver := func(d storagev1.CSINode) bool { return d.Name == node.Name && job.HasDriver(&d) }
		if len(node.Spec.Taints) == 0 && slices.ContainsFunc(drivers.Items, hasDriver) {
			usable = append(usable, node.Name)
		}
	}
	require.GreaterOrEqual(t, len(usable), 2, "the tests need two nodes with an agent and no taint: install jobcache first")
	return &world{Cluster: c, t: t, ns: c.Namespace(t, namespaceLabels...), origin: c.Origin(t), first: usable[0], second: usable[1]}
}

// values are the usual ones, with some top-level keys replaced.
func values(more sandbox.Values) sandbox.Values {
	all := sandbox.Values{}
	maps.Copy(all, more)
	return all
}

// reinstall changes the chart's values until the next test begins. It is not for parallel tests.
func (w *world) reinstall(more sandbox.Values) {
	w.t.Helper()
	installed.usual = false
	w.Install(w.t, values(more))
}

// files is a spec of these files.
func files(uris ...string) v1alpha1.JobCacheSpec {
	var spec v1alpha1.JobCacheSpec
	for _, uri := range uris {
		spec.Files = append(spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: uri}})
	}
	return spec
}

// withArchives adds archives to a spec.
func withArchives(spec v1alpha1.JobCacheSpec, uris ...string) v1alpha1.JobCacheSpec {
	for _, uri := range uris {
		spec.Archives = append(spec.Archives, v1alpha1.Archive{Item: v1alpha1.Item{URI: uri}})
	}
	return spec
}

func (w *world) jobCache(name string, spec v1alpha1.JobCacheSpec) *v1alpha1.JobCache {
	w.t.Helper()
	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: name}, Spec: spec}
	w.Create(w.t, jc)
	return jc
}

// edit applies change to the newest version of object.
func (w *world) edit(object client.Object, change func()) {
	w.t.Helper()
	require.NoError(w.t, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		w.WaitFor(w.t, object, "to be read", func() error { return nil })
		change()
		return w.Client.Update(w.t.Context(), object)
	}))
}

// waitReason waits until a condition of the current spec has a reason, and returns its message.
func (w *world) waitReason(jc *v1alpha1.JobCache, conditionType, reason string) (message string) {
	w.t.Helper()
	w.WaitFor(w.t, jc, "to have "+conditionType+" for the reason "+reason, func() error {
		found := meta.FindStatusCondition(jc.Status.Conditions, conditionType)
		if found == nil || found.Reason != reason || found.ObservedGeneration != jc.Generation {
			return fmt.Errorf("it is %+v", found)
		}
		message = found.Message
		return nil
	})
	return message
}

// pod builds a pod that uses a JobCache.
func (w *world) pod(name, jobCache, script string, options ...sandbox.Option) *corev1.Pod {
	return sandbox.Pod(w.ns, name, script, append(options, sandbox.Use(jobCache))...)
}

// run runs such a pod, and returns its log.
func (w *world) run(name, jobCache, script string, options ...sandbox.Option) string {
	w.t.Helper()
	return w.RunPod(w.t, w.pod(name, jobCache, script, options...))
}

// start starts such a pod, which runs until it is deleted.
func (w *world) start(name, jobCache string, options ...sandbox.Option) *corev1.Pod {
	w.t.Helper()
	return w.StartPod(w.t, w.pod(name, jobCache, sandbox.Idle, options...))
}

// waiting creates such a pod, and returns it once an event with word says why it does not start.
func (w *world) waiting(word, name, jobCache, script string, options ...sandbox.Option) *corev1.Pod {
	w.t.Helper()
	pod := w.pod(name, jobCache, script, options...)
	w.Create(w.t, pod)
	w.WaitEvent(w.t, pod, word)
	w.WaitPhase(w.t, pod, corev1.PodPending)
	return pod
}

// output waits until a pod has succeeded, and returns its log.
func (w *world) output(pod *corev1.Pod) string {
	w.t.Helper()
	w.WaitPhase(w.t, pod, corev1.PodSucceeded)
	return w.Logs(w.t, pod)
}

func inJob(id string) sandbox.Option { return sandbox.Label(v1alpha1.LabelJob, id) }

// entries returns a node's CacheEntries that came from uri.
func (w *world) entries(ctx context.Context, node, uri string) ([]v1alpha1.CacheEntry, error) {
	var list v1alpha1.CacheEntryList
	err := w.Client.List(ctx, &list, client.MatchingFields{"spec.nodeName": node})
	return slices.DeleteFunc(list.Items, func(entry v1alpha1.CacheEntry) bool { return entry.Spec.URI != uri }), err
}

// waitEntry waits until a node has one CacheEntry from uri, of which ok holds.
func (w *world) waitEntry(node, uri, what string, ok func(*v1alpha1.CacheEntry) bool) (entry *v1alpha1.CacheEntry) {
	w.t.Helper()
	sandbox.Eventually(w.t, fmt.Sprintf("the entry of %s on %s %s", uri, node, what), func(ctx context.Context) error {
		found, err := w.entries(ctx, node, uri)
		if err != nil {
			return err
		} else if len(found) != 1 {
			return fmt.Errorf("there are %d", len(found))
		}
		if entry = &found[0]; !ok(entry) {
			return fmt.Errorf("its status is %+v", entry.Status)
		}
		return nil
	})
	return entry
}

// waitRefs waits until that entry is ready, and has this many references.
func (w *world) waitRefs(node, uri string, refs int32) *v1alpha1.CacheEntry {
	w.t.Helper()
	return w.waitEntry(node, uri, fmt.Sprintf("to be ready with %d references", refs), func(entry *v1alpha1.CacheEntry) bool {
		return entry.Status.RefCount == refs && meta.IsStatusConditionTrue(entry.Status.Conditions, v1alpha1.ConditionReady)
	})
}

// waitEvicted waits until an entry is gone from the API, and in the sandbox from its node's default disk.
func (w *world) waitEvicted(entry *v1alpha1.CacheEntry) {
	w.t.Helper()
	if !sandbox.OnOwnCluster() {
		w.waitOnNode(entry.Spec.NodeName, "the entry to leave the disk", `! compgen -G "$1/*/$2*"`, storeDir, entry.Spec.Key)
	}
	sandbox.Eventually(w.t, "the CacheEntry to go", func(ctx context.Context) error {
		if err := w.Client.Get(ctx, client.ObjectKeyFromObject(entry), &v1alpha1.CacheEntry{}); err != nil {
			return client.IgnoreNotFound(err)
		}
		return fmt.Errorf("%s exists", entry.Name)
	})
}

// waitOnNode waits until a script succeeds on a node.
func (w *world) waitOnNode(node, what, script string, args ...string) {
	w.t.Helper()
	sandbox.Eventually(w.t, what, func(context.Context) error {
		_, err := w.TryOnNode(node, script, args...)
		return err
	})
}

// mounts returns the lines of a node's mount table for a pod's CSI volumes.
func (w *world) mounts(pod *corev1.Pod) []string {
	w.t.Helper()
	table := w.OnNode(w.t, pod.Spec.NodeName, `grep "$1/volumes/kubernetes.io~csi" /proc/self/mountinfo || true`, string(pod.UID))
	return slices.Collect(strings.Lines(table))
}

// ownNode boots a node that takes only the pods with the returned option.
func (w *world) ownNode(moreTaints ...string) (string, sandbox.Option) {
	w.t.Helper()
	node := w.AddNode(w.t, "--register-with-taints="+strings.Join(append(moreTaints, "own=yes:NoSchedule"), ","))
	return node, onOwnNode(node)
}

func onOwnNode(node string) sandbox.Option {
	return func(pod *corev1.PodTemplateSpec) {
		sandbox.At(node)(pod)
		pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{Key: "own", Operator: corev1.TolerationOpExists})
	}
}

// reached waits until a download has stalled at a gate.
func (w *world) reached(gate *origin.Gate) {
	w.t.Helper()
	select {
	case <-gate.Reached():
	case <-time.After(sandbox.Timeout):
		w.t.Fatal("the download never began")
	}
}

// noise is size bytes that depend on seed.
func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// sum is what `sha256sum <FILE` prints.
func sum(data []byte) string { return fmt.Sprintf("%x  -\n", sha256.Sum256(data)) }

// waitAdmitting waits until the webhook answers, as it may not for a moment after an outage.
func (w *world) waitAdmitting(jobCache string) {
	w.t.Helper()
	sandbox.Eventually(w.t, "the webhook", func(ctx context.Context) error {
		return w.Client.Create(ctx, w.pod("probe", jobCache, "true"), client.DryRunAll)
	})
}
