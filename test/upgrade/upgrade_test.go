//go:build upgrade

// Package upgrade installs the last release in the sandbox, puts it to work, and upgrades it to this checkout.
package upgrade

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

// fetchedBytes counts what an agent takes from any source or peer.
const fetchedBytes = "jobcache_read_external_bytes_total"

// cluster is the sandbox, with one tenant's namespace.
type cluster struct {
	*sandbox.Cluster
	t  *testing.T
	ns string
	// fetchedHalfway has the bytes that an agent's pod had to fetch while the nodes had different agents.
	fetchedHalfway map[types.UID]float64
}

func TestUpgradeFromTheLastRelease(t *testing.T) {
	c := &cluster{Cluster: sandbox.Connect(t, v1alpha1.AddToScheme), t: t, fetchedHalfway: map[types.UID]float64{}}
	released := c.installRelease()
	c.ns = c.Namespace(t)
	sources := startSources(c)
	// The sources of "changing" get new versions before the upgrade, and those of "steady" never do.
	changing, steady := sources.jobCache("changing"), sources.jobCache("steady")
	changing.addUnversioned()
	c.Create(t, changing.object, steady.object)
	pinned := changing.contents()

	readers := []*corev1.Pod{c.reader("n1", changing), c.reader("n2", steady)}
	jobs := c.pinnedJobs(changing)
	for _, job := range jobs {
		job.start()
	}
	half := sources.prepareHalfway()
	for _, job := range jobs {
		c.expectContents(c.waitPods(job.name, 1), pinned)
	}
	c.expectContents(readers[:1], pinned)
	c.expectContents(readers[1:], steady.contents())
	for _, job := range jobs {
		if job.pause != nil {
			job.pause()
			c.waitPods(job.name, 0)
		}
	}
	half.rot()
	changing.change()
	sources.resetCounts()

	// With --reuse-values the templates see the release's values.yaml, which lacks every value added since.
	half.upgrade("--reuse-values")
	half.expectManifestsAndRot()
	half.expectOriginInPlaceOfPeers()
	for _, job := range jobs {
		job.addPod()
	}
	early := c.runNewJob("early", steady, oldNode) // It may have to wait for the new agent.
	half.finish()
	c.expectContents(early, steady.contents())
	c.waitForManifests(oldNode)
	for _, job := range jobs {
		c.expectContents(c.waitPods(job.name, job.podsAfterUpgrade()), pinned)
	}
	c.expectContents(c.runNewJob("first", steady, "n2"), steady.contents())
	c.expectNoFetch(sources)

	c.helmUpgrade("--reset-then-reuse-values")
	c.waitUpgraded("")
	c.expectContents(c.runNewJob("second", steady, "n2"), steady.contents())
	c.expectNoFetch(sources)

	// The source no longer has the pinned bytes, so only the copies that the release made on n1 can serve n2.
	cold := sandbox.Pod(c.ns, "cold", printContents(eagerOnly), sandbox.Use(changing.object.Name), sandbox.At("n2"), labelledJob)
	c.Create(t, cold)
	c.expectContents([]*corev1.Pod{cold}, withoutOnDemand(pinned))
	assert.Positive(t, c.Metrics(t, c.Agent(t, "n2")).Sum(fetchedBytes, `from="peer"`))
	c.expectContents(c.runNewJob("third", changing, "n1"), changing.contents())

	for _, reader := range readers {
		c.Exec(t, reader, "touch /tmp/stop")
		c.WaitPhase(t, reader, corev1.PodSucceeded)
	}
	assert.NotContains(t, c.Kubectl(t, "events", "--namespace", c.ns), "SourceChanged")
	c.expectExamplesToApply(released)
}

// installRelease removes all that earlier tests left of jobcache, installs the last release, and returns its source tree.
func (c *cluster) installRelease() string {
	printed, err := sandbox.Run(sandbox.RepositoryPath("hack/released"))
	if err != nil {
		need.Missing(c.t, "the last release: "+err.Error())
	}
	released := strings.TrimSpace(printed)
	_, err = sandbox.Run(sandbox.RepositoryPath("hack/sandbox"), "load", filepath.Join(released, "dist/image.tar"))
	require.NoError(c.t, err)

	c.WaitNoUsers(c.t)
	c.Helm(c.t, "uninstall", sandbox.Release, "--namespace", sandbox.Release, "--ignore-not-found", "--wait", "--cascade", "foreground")
	c.Kubectl(c.t, "delete", "crd", "jobcaches.jobcache.dev", "--ignore-not-found")
	for _, node := range c.Nodes(c.t) {
		c.OnNode(c.t, node, "rm -rf /var/lib/jobcache")
	}
	require.NoError(c.t, c.TryInstallReleased(c.t, released, sandbox.Values{}))
	c.WaitReady(c.t)
	return released
}

func (c *cluster) helmUpgrade(valuesFlag string) {
	c.Helm(c.t, "upgrade", sandbox.Release, sandbox.RepositoryPath("charts/jobcache"), "--namespace", sandbox.Release,
		valuesFlag, "--set", "image.tag=dev")
}

// waitUpgraded waits until jobcache is ready, and each of its pods but one runs this checkout's image.
func (c *cluster) waitUpgraded(except string) {
	c.WaitReady(c.t)
	sandbox.Eventually(c.t, "the release's pods to go", func(ctx context.Context) error {
		pods, err := c.Clientset.CoreV1().Pods(sandbox.Release).List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, pod := range pods.Items {
			if image := pod.Spec.Containers[0].Image; image != "jobcache:dev" && pod.Name != except {
				return fmt.Errorf("%s runs %s", pod.Name, image)
			}
		}
		return nil
	})
}

// expectNoFetch asks both the agents and the HTTP origins.
func (c *cluster) expectNoFetch(sources *sources) {
	c.t.Helper()
	for _, node := range []string{"n1", "n2"} {
		agent := c.Agent(c.t, node)
		fetched := c.Metrics(c.t, agent).Sum(fetchedBytes) - c.fetchedHalfway[agent.UID]
		assert.Zero(c.t, fetched, "bytes that the agent on %s fetched", node)
	}
	assert.Positive(c.t, c.Metrics(c.t, c.Agent(c.t, "n2")).Sum("jobcache_read_cache_bytes_total"))
	assert.Less(c.t, sources.sentBytes(), int64(fileSize), "checks read a few bytes of each file, and never a whole one")
}

// expectExamplesToApply has the API server validate and admit them. They name real hosts, so it stores none.
func (c *cluster) expectExamplesToApply(released string) {
	for _, example := range [][]string{
		{"--filename", "config/samples/wordcount.yaml"},
		{"--filename", "examples/hadoop/wordcount.yaml"},
		{"--filename", "examples/pyspark/jobcache.yaml"},
		{"--filename", "examples/pyspark/rbac.yaml"},
		{"--kustomize", "examples/model"},
	} {
		c.Kubectl(c.t, "apply", "--namespace", c.ns, "--dry-run=server", "--validate=strict", "--warnings-as-errors",
			example[0], filepath.Join(released, example[1]))
	}
}
