//go:build bench

package bench

import (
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

	// declare makes a JobCache, and returns a script that compares each directory's last file with what it should hold.
	declare := func(policy v1alpha1.FetchPolicy, count, files int) (jc *v1alpha1.JobCache, script string) {
		jc = &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: r.ns, Name: r.name()}}
		jc.Spec.MaxAge = &metav1.Duration{Duration: time.Hour}
		script = "true"
		for range count {
			dir := s3server.Directory{Name: r.name(), Files: files}
			jc.Spec.Files = append(jc.Spec.Files, v1alpha1.File{Item: v1alpha1.Item{URI: dir.URI(), SecretRef: secret}, FetchPolicy: policy})
			script += fmt.Sprintf(` && [ "$(cat /jobcache/%s/%s)" = %[2]s ]`, dir.Name, dir.Path(files-1))
		}
		r.Create(b, jc)
		return jc, script
	}
	podOf := func(jc *v1alpha1.JobCache, script string) *corev1.Pod {
		return sandbox.Pod(r.ns, jc.Name, script, sandbox.Use(jc.Name), sandbox.At(node))
	}
	began := time.Now()
	unresolved := map[*v1alpha1.JobCache]string{}
	for _, count := range append([]int{10}, slices.Repeat([]int{1}, 10)...) {
		jc, script := declare(v1alpha1.OnDemand, count, content.MaxFiles)
		unresolved[jc] = script + " && echo read || exit 1; " + sandbox.Idle // so that all are mounted together
	}

	var waiting []*corev1.Pod
	var smallPods []time.Duration
	for rounds := time.Tick(15 * time.Second); len(unresolved)+len(waiting) > 0; {
		started := time.Now()
		r.RunPod(b, podOf(declare(v1alpha1.Eager, 1, 10)))
		smallPods = append(smallPods, time.Since(started))
		<-rounds
		for jc, script := range unresolved {
			if require.NoError(b, r.Client.Get(b.Context(), client.ObjectKeyFromObject(jc), jc)); jc.Status.Revision != "" {
				waiting = append(waiting, podOf(jc, script))
				r.Create(b, waiting[len(waiting)-1])
				delete(unresolved, jc)
			}
		}
		waiting = slices.DeleteFunc(waiting, func(pod *corev1.Pod) bool {
			require.NoError(b, r.Client.Get(b.Context(), client.ObjectKeyFromObject(pod), pod))
			require.NotEqual(b, corev1.PodFailed, pod.Status.Phase)
			return pod.Status.Phase == corev1.PodRunning && r.Logs(b, pod) == "read\n"
		})
		var peaks []float64
		for _, pod := range append(r.Controllers(b), *r.Agent(b, node)) {
			require.Zero(b, pod.Status.ContainerStatuses[0].RestartCount, pod.Name)
			peaks = append(peaks, r.PeakMiB(b, &pod))
		}
		fmt.Printf("after %s: %d pages listed, %d JobCaches and %d pods wait, a small pod took %s; peaks of the controllers and the agent: %.0f MiB\n",
			time.Since(began).Round(time.Second), source.Pages.Load(), len(unresolved), len(waiting),
			smallPods[len(smallPods)-1].Round(time.Millisecond), peaks)
	}
	slices.Sort(smallPods)
	b.ReportMetric(smallPods[len(smallPods)/2].Seconds(), "small-pod-median-s")
	b.ReportMetric(smallPods[len(smallPods)-1].Seconds(), "small-pod-most-s")
	r.reportMemory()
}
