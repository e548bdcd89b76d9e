//go:build bench

package bench

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/test/sandbox"
)

// jobStart is the time from a Job's creation until the last of its pods, which are spread over the nodes, runs its first instruction.
func (r *rig) jobStart(pods int32, options ...sandbox.Option) (took time.Duration) {
	r.OnNode(r.b, node, "sync -f /var/lib")
	job := sandbox.Job(r.ns, r.name(), pods, "cat /proc/uptime; test -e /jobcache/*", append(options, sandbox.Spread(), withToken)...)
	created, err := os.ReadFile("/proc/uptime")
	require.NoError(r.b, err)
	r.Create(r.b, job)
	sandbox.EventuallyWithin(r.b, 20*time.Minute, "the Job's pods to end", r.Completed(job))
	for _, pod := range r.JobPods(r.b, job) {
		took = max(took, r.uptime(r.Logs(r.b, &pod))-r.uptime(string(created)))
		defer r.WaitGone(r.b, &pod)
	}
	r.Delete(r.b, job)
	return took
}

// fetchesForItself gives a pod an init container that fills an emptyDir, with the node's own curl, tar and gzip.
func fetchesForItself(uri string) sandbox.Option {
	return func(pod *corev1.PodTemplateSpec) {
		sandbox.Volume("data", "/jobcache", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})(pod)
		fetcher := *pod.Spec.Containers[0].DeepCopy()
		fetcher.Name = "fetch"
		fetcher.Command = []string{"/usr/bin/bash", "-ec", `PATH=/usr/bin; set -o pipefail; mkdir /jobcache/data; curl -fsS "$0" | tar xz -C /jobcache/data; sync -f /jobcache`, uri}
		fromMachine(pod, &fetcher, "/usr", "/lib", "/lib64")
		pod.Spec.InitContainers = []corev1.Container{fetcher}
	}
}

func BenchmarkSixteenPods(b *testing.B) {
	r := newRig(b)
	uri := r.origin.PutFile("env.tar.gz", input(b, "env.tar.gz"))
	use := sandbox.Use(r.jobCache(archive(uri)))
	compare("16 pods on 2 nodes over the conda environment, until the last has started", rounds,
		side{"jobcache, first run", func() time.Duration { r.empty(); return r.jobStart(16, use) }},
		side{"jobcache, second run", func() time.Duration { return r.jobStart(16, use) }},
		side{"init container, curl | tar xz", func() time.Duration { return r.jobStart(16, fetchesForItself(uri)) }})
}
