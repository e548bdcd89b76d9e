//go:build bench

package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// BenchmarkLoad follows one agent from idle, through eight large fetches at once, to idle again.
func BenchmarkLoad(b *testing.B) {
	r := newRig(b)
	here, cached := sandbox.At(node), sandbox.Use(r.smallFiles(100))
	starts := []side{
		{"no volume", func() time.Duration { return r.podStart(here, withToken) }},
		{"warm, 100 of 4 KiB", func() time.Duration { return r.podStart(here, withToken, cached) }},
		{"cold, 1 of 4 KiB", func() time.Duration { return r.podStart(here, withToken, sandbox.Use(r.smallFiles(1))) }},
	}
	starts[1].run()
	r.reportIdle("with 100 entries")
	compare("A pod's start, on a quiet node", rounds, starts...)

	// One tenant alone would get only seven turns.
	tenants := []*rig{r, {Cluster: r.Cluster, b: b, ns: r.Namespace(b)}}
	compareDuring(func(round func()) { r.underLoad(tenants, round) },
		"The same, beside 4 files of 2 GiB and 4 conda environments that are being fetched", rounds, starts...)
	r.reportMemory()
	r.reportIdle("after those fetches")
	r.empty()
}

// underLoad calls measure while the tenants have eight large fetches under way. What they fetched does not stay.
func (r *rig) underLoad(tenants []*rig, measure func()) {
	var loaders []*corev1.Pod
	for i, name := range []string{"model.bin", "model.bin", "model.bin", "model.bin", "env.tar.gz", "env.tar.gz", "env.tar.zst", "env.zip"} {
		uri, tenant := r.origin.PutFile(r.name(), input(r.b, name)), tenants[i%len(tenants)]
		spec := archive(uri)
		if name == "model.bin" {
			spec = file(uri, nil)
		}
		spec.Retention = &metav1.Duration{}
		loaders = append(loaders, sandbox.Pod(tenant.ns, tenant.name(), "true", sandbox.At(node), sandbox.Use(tenant.jobCache(spec))))
	}
	for _, pod := range loaders {
		r.Create(r.b, pod)
	}
	sandbox.Eventually(r.b, "all eight to be fetching", func(ctx context.Context) error { return r.fetching(ctx, len(loaders)) })
	measure()
	require.NoError(r.b, r.fetching(r.b.Context(), 1), "the load did not outlast the measurement")
	for _, pod := range loaders {
		r.WaitPhase(r.b, pod, corev1.PodSucceeded)
	}
	sandbox.Eventually(r.b, "the load to leave the disk", func(context.Context) error {
		_, err := r.TryOnNode(node, `[ "$(du -sm /var/lib/jobcache | cut -f1)" -lt 100 ]`)
		return err
	})
}

// fetching fails unless at least that many entries are being received.
func (r *rig) fetching(ctx context.Context, least int) error {
	var entries v1alpha1.CacheEntryList
	err := r.Client.List(ctx, &entries, client.MatchingFields{"spec.nodeName": node})
	count := 0
	for _, entry := range entries.Items {
		if entry.Status.ReadyTime == nil && entry.Status.FetchedBytes > 0 {
			count++
		}
	}
	if err == nil && count < least {
		return fmt.Errorf("%d are", count)
	}
	return err
}

// reportIdle watches the agent for a minute.
func (r *rig) reportIdle(when string) {
	const span = time.Minute
	r.waitReported()
	agent := r.Agent(r.b, node)
	before := r.Metrics(r.b, agent)
	time.Sleep(span)
	after := r.Metrics(r.b, agent)
	fmt.Printf("\nThe idle agent, %s: %.2f%% of a core over a minute, and then %.0f MiB resident\n", when,
		100*(after["process_cpu_seconds_total"]-before["process_cpu_seconds_total"])/span.Seconds(), after["process_resident_memory_bytes"]/(1<<20))
}

func BenchmarkTenfold(b *testing.B) {
	r := newRig(b)
	fetch := func(title, name string, spec func(string) v1alpha1.JobCacheSpec) side {
		return side{title, r.ours(spec(r.origin.PutFile(name, input(b, name)))).run}
	}
	plain := func(uri string) v1alpha1.JobCacheSpec { return file(uri, nil) }
	compare("Ten times the bytes", rounds, fetch("a file of 205 MiB", "tenth.bin", plain), fetch("a file of 2 GiB", "model.bin", plain))
	compare("Ten times the files", rounds, fetch("10,000 of 1 KiB, as .tar.gz", "10000.tar.gz", archive), fetch("100,000", "100000.tar.gz", archive))
	use := sandbox.Use(r.smallFiles(1))
	r.jobStart(2, use)
	compare("Ten times the pods, warm", rounds,
		side{"a Job of 6", func() time.Duration { return r.jobStart(6, use) }}, side{"a Job of 60", func() time.Duration { return r.jobStart(60, use) }})
	r.reportMemory()
}
