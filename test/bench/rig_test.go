//go:build bench

// Package bench times the installed image beside its peers, in turns, on the sandbox. Run it as `make bench`.
package bench

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	// node is where both we and the peers fetch to.
	node = "n1"
	// scratch is the peers' directory, on the filesystem of the node's cache.
	scratch = "/var/lib/bench"
)

// rig is one benchmark's namespace and HTTP origin.
type rig struct {
	*sandbox.Cluster
	b      *testing.B
	ns     string
	origin *origin.Server
	serial int
}

// newRig starts new agents and controllers, so that their peak memory is this benchmark's.
func newRig(b *testing.B) *rig {
	b.Helper()
	c := sandbox.Connect(b, v1alpha1.AddToScheme)
	r := &rig{Cluster: c, b: b, ns: c.Namespace(b), origin: c.Origin(b)}
	fresh := sandbox.Values{"podAnnotations": sandbox.Values{"benchmark": r.ns}}
	c.Install(b, sandbox.Values{"agent": fresh, "controller": fresh})
	c.WaitNoUsers(b)
	r.empty()
	return r
}

// input returns the path of a file that hack/bench-data made.
func input(b *testing.B, name string) string {
	b.Helper()
	dir := os.Getenv("BENCH_DATA")
	if dir == "" {
		need.Missing(b, "BENCH_DATA, which `make bench` sets")
	}
	return filepath.Join(dir, name)
}

func (r *rig) name() string {
	r.serial++
	return "run-" + strconv.Itoa(r.serial)
}

// jobCache returns the name of a new JobCache, once its sources are pinned.
func (r *rig) jobCache(spec v1alpha1.JobCacheSpec) string {
	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: r.ns, Name: r.name()}, Spec: spec}
	r.Create(r.b, jc)
	r.WaitFor(r.b, jc, "to be pinned", func() error {
		if jc.Status.Revision == "" {
			return fmt.Errorf("its conditions are %v", jc.Status.Conditions)
		}
		return nil
	})
	return jc.Name
}

func (r *rig) secret(data map[string][]byte) *v1alpha1.SecretReference {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: r.ns, Name: r.name()}, Data: data}
	r.Create(r.b, secret)
	return &v1alpha1.SecretReference{Name: secret.Name}
}

func file(uri string, secret *v1alpha1.SecretReference) v1alpha1.JobCacheSpec {
	return v1alpha1.JobCacheSpec{Files: []v1alpha1.File{{Item: v1alpha1.Item{URI: uri, Name: "data", SecretRef: secret}}}}
}

func archive(uri string) v1alpha1.JobCacheSpec {
	return v1alpha1.JobCacheSpec{Archives: []v1alpha1.Archive{{Item: v1alpha1.Item{URI: uri, Name: "data"}}}}
}

// ours fetches spec to a cold node. Its time runs from kubelet's request for the volume to the mount, and so includes the flush.
func (r *rig) ours(spec v1alpha1.JobCacheSpec) side {
	spec.MaxAge = &metav1.Duration{Duration: time.Hour}
	return r.oursWithCheck(spec)
}

// oursWithCheck is ours for a spec whose sources each new job checks.
func (r *rig) oursWithCheck(spec v1alpha1.JobCacheSpec) side {
	name := r.jobCache(spec)
	waited := func() float64 {
		return r.Metrics(r.b, r.Agent(r.b, node))[`jobcache_publish_duration_seconds_sum{cache="miss"}`]
	}
	return side{"jobcache", func() time.Duration {
		r.OnNode(r.b, node, "sync -f /var/lib")
		before := waited()
		pod := sandbox.Pod(r.ns, r.name(), "test -e /jobcache/data", sandbox.Use(name), sandbox.At(node))
		r.RunPod(r.b, pod)
		took := waited() - before
		require.Positive(r.b, took, "the node was not cold")
		r.Delete(r.b, pod)
		r.empty()
		return time.Duration(took * float64(time.Second))
	}}
}

// empty evicts all that the nodes hold.
func (r *rig) empty() {
	for _, node := range r.Nodes(r.b) {
		sandbox.Eventually(r.b, "the cache to be empty", func(ctx context.Context) error {
			if err := r.Client.DeleteAllOf(ctx, &v1alpha1.CacheEntry{}, client.MatchingFields{"spec.nodeName": node}); err != nil {
				return err
			}
			_, err := r.TryOnNode(node, `cd /var/lib/jobcache/store-v1; [ -z "$(find entries trash -mindepth 1 -maxdepth 1)" ]`)
			return err
		})
	}
}

// peer runs a script in an empty directory on the node, with args as $1 and on. Its time includes a flush.
func (r *rig) peer(name, script string, args ...string) side {
	return side{name, func() time.Duration {
		printed := r.OnNode(r.b, node, `set -o pipefail; mkdir `+scratch+`; trap 'rm -rf `+scratch+`' EXIT; cd `+scratch+`; sync -f .
			started=$(date +%s%N)
			{ `+script+`; } >&2
			sync -f .
			echo $(($(date +%s%N) - started))`, args...)
		return time.Duration(r.number(printed))
	}}
}

// diskLimit copies the 2 GiB file from the machine's memory.
func (r *rig) diskLimit() side {
	return r.peer("dd conv=fsync", `dd if="$1" of=copy bs=4M conv=fsync status=none`, input(r.b, "model.bin"))
}

func (r *rig) number(text string) float64 {
	number, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	require.NoError(r.b, err)
	return number
}

func (r *rig) reportMemory() {
	controller := 0.0
	for _, pod := range r.Controllers(r.b) {
		controller = max(controller, r.PeakMiB(r.b, &pod))
	}
	fmt.Printf("peak resident memory: agent %.0f MiB, controller %.0f MiB\n", r.PeakMiB(r.b, r.Agent(r.b, node)), controller)
}
