//go:build bench

package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	csi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

const longRetention = time.Hour

// uptime reads a clock that this process and the pods share.
func (r *rig) uptime(procUptime string) time.Duration {
	return time.Duration(r.number(strings.Fields(procUptime)[0]) * float64(time.Second))
}

// podStart is the time from a pod's creation to its first instruction. Each pod is a new job.
func (r *rig) podStart(options ...sandbox.Option) time.Duration {
	pod := sandbox.Pod(r.ns, r.name(), "cat /proc/uptime", options...)
	created, err := os.ReadFile("/proc/uptime")
	require.NoError(r.b, err)
	took := r.uptime(r.RunPod(r.b, pod)) - r.uptime(string(created))
	r.Delete(r.b, pod)
	return took
}

// smallFiles returns the name of a JobCache of count new files.
func (r *rig) smallFiles(count int) string {
	spec := v1alpha1.JobCacheSpec{Retention: &metav1.Duration{Duration: longRetention}}
	prefix := r.name()
	for i := range count {
		uri := r.origin.Put(fmt.Sprintf("%s/%d.jar", prefix, i), make([]byte, 4096))
		spec.Files = append(spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: uri}})
	}
	return r.jobCache(spec)
}

// withToken leaves Kubernetes to mount the service account's token, as it does in any pod that does not opt out.
// A pod with no mount at all is spared kubelet's poll for volumes, which comes every 300 ms.
func withToken(pod *corev1.PodTemplateSpec) { pod.Spec.AutomountServiceAccountToken = nil }

func BenchmarkWarmStart(b *testing.B) {
	r := newRig(b)
	here := sandbox.At(node)
	sides := []side{
		{"no volume", func() time.Duration { return r.podStart(here, withToken) }},
		{"no volume, and no token either", func() time.Duration { return r.podStart(here) }},
	}
	for _, count := range []int{1, 100} {
		use := sandbox.Use(r.smallFiles(count))
		warm := side{fmt.Sprintf("jobcache, %d of 4 KiB", count), func() time.Duration {
			defer r.waitReported()
			return r.podStart(here, withToken, use)
		}}
		warm.run()
		sides = append(sides, warm)
	}
	compare("A warm pod, from its creation to its first instruction", 11, sides...)
	metrics := r.Metrics(b, r.Agent(b, node))
	fmt.Printf("  of which the agent's part is %.0f ms on average\n",
		1000*metrics[`jobcache_publish_duration_seconds_sum{cache="hit"}`]/metrics[`jobcache_publish_duration_seconds_count{cache="hit"}`])
}

// waitReported keeps our status writes from slowing the next side's pod.
func (r *rig) waitReported() {
	sandbox.Eventually(r.b, "the agent to have nothing left to report", func(context.Context) error {
		writes := func() float64 {
			return r.Metrics(r.b, r.Agent(r.b, node)).Sum("rest_client_requests_total", `method="PUT"`)
		}
		before := writes()
		time.Sleep(2100 * time.Millisecond) // longer than the agent holds a write back
		if writes() != before {
			return errors.New("it still writes")
		}
		return nil
	})
}

func BenchmarkRestart(b *testing.B) {
	r := newRig(b)
	const jobCaches, items = 80, 125
	own := r.AddNode(b)
	var use sandbox.Option
	for range jobCaches {
		use = sandbox.Use(r.smallFiles(items))
		r.Create(b, sandbox.Pod(r.ns, r.name(), "true", use, sandbox.At(own)))
	}
	sandbox.EventuallyWithin(b, 20*time.Minute, "the entries to be fetched", func(context.Context) error {
		_, err := r.TryOnNode(own, `sleep 1; [ "$(ls /var/lib/jobcache/store-v1/entries | wc -l)" = "$1" ]`, strconv.Itoa(jobCaches*items))
		return err
	})

	var mounted []time.Duration
	compare(fmt.Sprintf("An agent with %d entries is killed", jobCaches*items), rounds, side{"until its successor answers CSI", func() time.Duration {
		r.Delete(b, r.Agent(b, own)) // kubelet backs off before it restarts a container for the second time
		r.KillAgent(b, own)
		killed := time.Now()
		sandbox.Eventually(b, "the agent to answer", func(ctx context.Context) error { return probe(ctx, r.CSISocket(own)) })
		took := time.Since(killed)
		mounted = append(mounted, took+r.podStart(use, func(pod *corev1.PodTemplateSpec) { pod.Spec.NodeName = own }))
		return took
	}})
	fmt.Printf("  and until a pod created then has started: %v\n  its peak resident memory: %.0f MiB\n", mounted, r.PeakMiB(b, r.Agent(b, own)))
}

func probe(ctx context.Context, socket string) error {
	connection, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer connection.Close()
	_, err = csi.NewIdentityClient(connection).Probe(ctx, &csi.ProbeRequest{})
	return err
}
