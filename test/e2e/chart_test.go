//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestChartUpgradeUnderLoad(t *testing.T) {
	w := newWorld(t)
	data := noise(10, mib)
	uri := w.origin.Put("table", data)
	w.jobCache("table", onDemand(files(w.origin.Put("paged", data), uri)))
	check := fmt.Sprintf("echo '%s  /jobcache/table' | sha256sum -c -s", sum(data)[:64])
	// With O_DIRECT, each read of the on-demand item reaches the agent.
	checkBoth := check + fmt.Sprintf(" && dd if=/jobcache/paged iflag=direct bs=64K status=none | sha256sum | grep -q %s", sum(data)[:64])
	reader := w.StartPod(t, w.pod("reader", "table", "trap 'exit 0' TERM; while "+checkBoth+"; do sleep 0.1; done; exit 1", sandbox.At("n1")))
	stream := sandbox.Job(w.ns, "stream", 2, check, sandbox.Use("table"))
	stream.Spec.Completions = new(int32(8))
	before := append(w.Controllers(t), *w.Agent(t, "n1"))

	w.Create(t, stream)
	annotated := sandbox.Values{"podAnnotations": sandbox.Values{"example.org/upgraded": w.ns}}
	sources, tunnels := w.behindProxy()
	w.reinstall(sandbox.Values{
		"agent": annotated, "controller": annotated, "keeper": annotated, "networkPolicy": sandbox.Values{"enabled": true},
		"sources": sources, "cache": sandbox.Values{"minFree": 0, "retention": "2h"},
	})
	w.WaitComplete(t, stream)

	for i := range before {
		w.WaitGone(t, &before[i])
	}
	w.KillAgent(t, "n1")
	w.Exec(t, reader, checkBoth)
	w.WaitPhase(t, reader, corev1.PodRunning)
	assert.Len(t, w.mounts(reader), 2)
	assert.NotContains(t, w.Kubectl(t, "events", "--namespace", w.ns), "FailedCreate", "the webhook always answered")
	assert.Less(t, w.origin.SentByClient("table")[w.NodeAddress(t, "n1")].Bytes, int64(len(data)+16))
	w.waitRefs("n1", uri, 1)
	w.WaitReady(t)

	step(t, "the new values hold", func() {
		w.jobCache("relative", files("/table"))
		w.run("proxied", "relative", check, sandbox.At("n2"))
		assert.GreaterOrEqual(t, tunnels.Load(), int32(2), "a controller's and an agent's")
		entry := w.waitRefs("n2", sources["baseURI"].(string)+"/table", 0)
		assert.WithinDuration(t, time.Now().Add(2*time.Hour), entry.Status.EvictionTime.Time, 10*time.Minute)
		outside := w.jobCache("outside", files("http://"+w.NodeAddress(t, "n1")+":1/table"))
		assert.Contains(t, w.waitReason(outside, v1alpha1.ConditionResolved, "AddressDenied"), "sources.allow")
	})
}

// behindProxy serves the origin's files over HTTPS too, with a private CA, and returns the chart's
// sources values that lead there through a proxy, and that proxy's count of tunnels.
func (w *world) behindProxy() (sandbox.Values, *atomic.Int32) {
	secure, ca := startTLS(w.t, w.origin)
	var tunnels atomic.Int32
	proxy := unstartedServer(w.t, http.HandlerFunc(func(response http.ResponseWriter, _ *http.Request) {
		far, err := net.Dial("tcp", secure.Listener.Addr().String())
		if !assert.NoError(w.t, err) {
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(response).Hijack()
		if !assert.NoError(w.t, err) {
			return
		}
		defer near.Close()
		tunnels.Add(1)
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near) }()
		_, _ = io.Copy(near, far)
	}))
	proxy.Start()
	direct := strings.Trim(strings.TrimPrefix(w.origin.URL(""), "http:"), "/")
	return sandbox.Values{"baseURI": secure.URL, "caBundle": string(ca), "proxy": proxy.URL, "noProxy": direct, "allow": []string{sandbox.Address}}, &tunnels
}

func TestChartWithAWrongKubeletDirFailsLoudly(t *testing.T) {
	w := newWorld(t)
	installed.usual = false
	require.NoError(t, w.TryInstall(t, values(sandbox.Values{"kubeletDir": "/var/lib/not-kubelet"})))
	sandbox.Eventually(t, "an agent to say what is wrong", func(context.Context) error {
		said := w.Kubectl(t, "get", "pods", "--namespace", sandbox.Release, "--output", "jsonpath={..terminated.message}")
		if !strings.Contains(said, "kubeletDir, /var/lib/not-kubelet,") {
			return fmt.Errorf("they say %q", said)
		}
		return nil
	})
}

func TestChartUninstallStrandsNothing(t *testing.T) {
	w := newWorld(t)
	uri := w.origin.Put("table", []byte("rows"))
	w.jobCache("table", files(uri))
	pod := w.start("user", "table", sandbox.At("n1"))
	installed.usual = false
	w.deleteTLSSecret(func() {}) // Helm must remove the one that the controller makes, too.

	_, err := sandbox.Run("helm", "uninstall", sandbox.Release, "--namespace", sandbox.Release)
	require.Error(t, err)
	assert.ErrorContains(t, err, w.ns+"/user")
	rollback := regexp.MustCompile(`helm (rollback jobcache \d+ --namespace jobcache)`).FindStringSubmatch(err.Error())
	require.NotNil(t, rollback, "Helm printed no remedy: %v", err)
	w.Helm(t, strings.Fields(rollback[1])...)
	w.reinstall(nil)
	assert.Equal(t, "rows", w.Exec(t, pod, "cat /jobcache/table"))

	w.Delete(t, pod)
	w.WaitNoUsers(t)
	w.Helm(t, "uninstall", sandbox.Release, "--namespace", sandbox.Release)
	sandbox.Eventually(t, "only the JobCaches to be left", func(context.Context) error {
		left := w.Kubectl(t, "get", "--output", "name", "--namespace", sandbox.Release,
			"all,secrets,configmaps,controllerrevisions,leases,roles,clusterroles,clusterrolebindings,crds,csidrivers,"+
				"mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings")
		for name := range strings.Lines(left) {
			if !strings.Contains(name, "/jobcaches.") && (strings.Contains(name, "jobcache") || strings.Contains(name, "/pin-") || strings.Contains(name, "/revision-")) {
				return fmt.Errorf("%s is left", name)
			}
		}
		return nil
	})
	assert.Equal(t, "ok\n", w.RunPod(t, w.pod("labelled", "table", "echo ok")), "no webhook is left to refuse it")
	w.OnNode(t, "n1", "! grep jobcache/store /proc/self/mountinfo")

	// The documented way to clear a disk, and a new install over the JobCaches that were kept.
	w.OnNode(t, "n2", "rm -rf /var/lib/jobcache")
	w.origin.ResetCounts()
	w.reinstall(nil)
	installed.usual = true
	assert.Equal(t, "rows", w.run("cleared", "table", "cat /jobcache/table", sandbox.At("n2")))
	w.waitRefs("n1", uri, 0)
}

func TestChartPutsTheControllerOnTheHostNetwork(t *testing.T) {
	w := newWorld(t)
	w.reinstall(sandbox.Values{"controller": sandbox.Values{
		"hostNetwork": true, "ports": sandbox.Values{"https": 19443, "metrics": 19080, "probes": 19081},
	}})
	for _, controller := range w.Controllers(t) {
		assert.Equal(t, controller.Status.HostIP, controller.Status.PodIP)
	}
	w.jobCache("data", files(w.origin.Put("table", []byte("rows"))))
	w.waitAdmitting("data")
	assert.Equal(t, "rows", w.run("task", "data", "cat /jobcache/table"))
}
