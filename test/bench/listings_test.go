//go:build bench

package bench

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

// BenchmarkListings mounts twenty directories of a million files on one node, all at once, on demand: the node has
// too few inodes for their files. Ten are in one JobCache, and ten in one each. Meanwhile it starts small pods.
func BenchmarkListings(b *testing.B) {
	if os.Getenv("BENCH_LISTINGS") == "" {
		b.Skip("it takes ten minutes or more: run `make bench-listings`")
	}
	r := newRig(b)
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(b, err)
	source := &s3server.Synthetic{}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: source}}
	server.Start()
	b.Cleanup(server.Close)
	secret := r.secret(map[string][]byte{"AWS_ENDPOINT_URL": []byte(server.URL)})

	// podFor returns a pod that compares the last file of each directory with what it should hold.
	podFor := func(policy v1alpha1.FetchPolicy, count, files int) *corev1.Pod {
		jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: r.ns, Name: r.name()}}
		jc.Spec.MaxAge = &metav1.Duration{Duration: time.Hour}
		script := "true"
		for range count {
			dir := s3server.Directory{Name: r.name(), Files: files}
			jc.Spec.Files = append(jc.Spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: dir.URI(), SecretRef: secret}, FetchPolicy: policy})
			script += fmt.Sprintf(` && [ "$(cat /jobcache/%s/%s)" = %[2]s ]`, dir.Name, dir.Path(files-1))
		}
		r.Create(b, jc)
		return sandbox.Pod(r.ns, jc.Name, script, sandbox.Use(jc.Name), sandbox.At(node))
	}
	began := time.Now()
	var waiting []*corev1.Pod
	for _, count := range append([]int{10}, slices.Repeat([]int{1}, 10)...) {
		pod := podFor(v1alpha1.OnDemand, count, content.MaxFiles)
		r.Create(b, pod)
		waiting = append(waiting, pod)
	}

	var smallPods []time.Duration
	for len(waiting) > 0 {
		started := time.Now()
		r.RunPod(b, podFor(v1alpha1.Eager, 1, 10))
		smallPods = append(smallPods, time.Since(started))
		round, cancel := context.WithDeadline(b.Context(), started.Add(20*time.Second))
		<-round.Done()
		cancel()
		waiting = slices.DeleteFunc(waiting, func(pod *corev1.Pod) bool {
			require.NoError(b, r.Client.Get(b.Context(), client.ObjectKeyFromObject(pod), pod))
			require.NotEqual(b, corev1.PodFailed, pod.Status.Phase)
			return pod.Status.Phase == corev1.PodSucceeded
		})
		var peaks []float64
		for _, pod := range append(r.Controllers(b), *r.Agent(b, node)) {
			require.Zero(b, pod.Status.ContainerStatuses[0].RestartCount, pod.Name)
			peaks = append(peaks, r.PeakMiB(b, &pod))
		}
		fmt.Printf("after %s: %d pages listed, %d pods wait, a small pod took %s; peaks of the controllers and the agent: %.0f MiB\n",
			time.Since(began).Round(time.Second), source.Pages.Load(), len(waiting), smallPods[len(smallPods)-1].Round(time.Millisecond), peaks)
	}
	slices.Sort(smallPods)
	b.ReportMetric(smallPods[len(smallPods)/2].Seconds(), "small-pod-median-s")
	b.ReportMetric(smallPods[len(smallPods)-1].Seconds(), "small-pod-most-s")
	r.reportMemory()
}
