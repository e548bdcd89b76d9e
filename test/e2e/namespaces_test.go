//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

// webServer starts a pod that serves text at /x. Whatever the text, the file has one time, and so one ETag for one size.
func (w *world) webServer(name, text string, port int, options ...sandbox.Option) *corev1.Pod {
	w.t.Helper()
	script := fmt.Sprintf("cd /tmp; printf %s >x; touch -d '2020-01-01 00:00' x; httpd -p %d; echo up; sleep 1d", text, port)
	pod := w.StartPod(w.t, sandbox.Pod(w.ns, name, script, append(options, sandbox.Label("app", name))...))
	w.WaitLog(w.t, pod, "up")
	return pod
}

// minioService makes a Service, which unless it is an ExternalName leads from port 80 to the pod "minio".
func (w *world) minioService(name string, spec corev1.ServiceSpec) *corev1.Service {
	w.t.Helper()
	if spec.Type != corev1.ServiceTypeExternalName {
		spec.Selector = map[string]string{"app": "minio"}
		spec.Ports = []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(80)}}
	}
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: name}, Spec: spec}
	w.Create(w.t, service)
	return service
}

func TestTenantReachesOnlyItsOwnPodsAndServices(t *testing.T) {
	t.Parallel()
	w, other := newWorld(t), newWorld(t)
	w.webServer("minio", "mine", 80)
	w.minioService("minio", corev1.ServiceSpec{})
	theirPod := other.webServer("minio", "hers", 80)
	theirService := other.minioService("minio", corev1.ServiceSpec{})
	other.minioService("headless", corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone})
	theirName := "minio." + other.ns + ".svc.cluster.local"
	w.minioService("alias", corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: theirName})
	theirs := "http://" + theirPod.Status.PodIP + "/x"
	redirector := unstartedServer(t, http.RedirectHandler(theirs, http.StatusFound))
	redirector.Start()
	w.secret("s3", map[string][]byte{"AWS_ENDPOINT_URL": []byte("http://" + theirName)})
	inSecret := files("s3://bucket/x")
	inSecret.Files[0].SecretRef = &v1alpha1.SecretReference{Name: "s3"}

	t.Run("another namespace is refused", func(t *testing.T) {
		t.Parallel()
		w := &world{Cluster: w.Cluster, t: t, ns: w.ns}
		var refused []*v1alpha1.JobCache
		for name, spec := range map[string]v1alpha1.JobCacheSpec{
			"pod":        files(theirs),
			"cluster-ip": files("http://" + theirService.Spec.ClusterIP + "/x"),
			"full-name":  files("http://" + theirName + "/x"),
			"short-name": files("http://minio." + other.ns + "/x"),
			"headless":   files("http://headless." + other.ns + ".svc/x"),
			"alias":      files("http://alias/x"),
			"redirect":   files(redirector.URL + "/x"),
			"hdfs":       files("hdfs://" + theirName + ":80/x"),
			"webhdfs":    files("webhdfs://" + theirName + ":80/x"),
			"oci":        files("oci://" + theirName + ":80/x:v1"),
			"in-secret":  inSecret,
			"ours":       files("http://" + w.Agent(t, "n1").Status.PodIP + ":8080/metrics"),
		} {
			refused = append(refused, w.jobCache(name, spec))
		}
		for _, jc := range refused {
			assert.Contains(t, w.waitReason(jc, v1alpha1.ConditionResolved, "AddressDenied"), "sources.namespaces")
		}
		said, _ := sandbox.Run(sandbox.RepositoryPath("bin/kubectl-jobcache"), "doctor", "--output", "json")
		for _, jc := range refused {
			assert.Contains(t, said, w.ns+"/"+jc.Name)
		}
	})

	t.Run("a short name is each tenant's own, and so is the entry", func(t *testing.T) {
		t.Parallel()
		for tenant, want := range map[*world]string{w: "mine", other: "hers"} {
			tenant := &world{Cluster: w.Cluster, t: t, ns: tenant.ns}
			spec := onDemand(files("http://minio/x#paged", "http://minio/x"))
			spec.Prefetch = &v1alpha1.Prefetch{}
			tenant.jobCache("own", spec)
			assert.Equal(t, want+want, tenant.run("own", "own", "cat /jobcache/x /jobcache/paged", sandbox.At("n1")))
		}
	})

	t.Run("a sha256 does not find what came from another namespace's pod", func(t *testing.T) {
		t.Parallel()
		w, other := &world{Cluster: w.Cluster, t: t, ns: w.ns, origin: w.origin}, &world{Cluster: w.Cluster, t: t, ns: other.ns}
		spec := files(theirs)
		spec.Files[0].SHA256 = sum([]byte("hers"))[:64]
		other.jobCache("digest", spec)
		assert.Equal(t, "hers", other.run("digest", "digest", "cat /jobcache/x", sandbox.At("n1")))
		require.Equal(t, other.ns, other.waitRefs("n1", theirs, 0).Spec.TenantNamespace)
		spec.Files[0].URI = w.origin.Put("x", []byte("fake"))
		w.jobCache("digest", spec)
		w.waiting("ChecksumMismatch", "digest", "digest", "cat /jobcache/x", sandbox.At("n1"))
	})

	t.Run("an agent is refused when only it is redirected", func(t *testing.T) {
		t.Parallel()
		w := &world{Cluster: w.Cluster, t: t, ns: w.ns}
		server := unstartedServer(t, http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			if request.Header.Get("Range") != "bytes=0-0" {
				http.Redirect(response, request, theirs, http.StatusFound)
				return
			}
			response.Header().Set("Content-Length", "4")
			_, _ = response.Write([]byte("fake"))
		}))
		server.Start()
		w.jobCache("late", files(server.URL+"/x"))
		w.waiting("sources.namespaces", "late", "late", "cat /jobcache/x", sandbox.At("n2"))
	})

	t.Run("a pod on its node's network is reached as before", func(t *testing.T) {
		t.Parallel()
		w, other := &world{Cluster: w.Cluster, t: t, ns: w.ns}, &world{Cluster: w.Cluster, t: t, ns: other.ns}
		port := 20000 + os.Getpid()%10000
		pod := other.webServer("host", "node", port, func(pod *corev1.PodTemplateSpec) { pod.Spec.HostNetwork = true })
		w.jobCache("node", files(fmt.Sprintf("http://%s:%d/x", pod.Status.PodIP, port)))
		assert.Equal(t, "node", w.run("node", "node", "cat /jobcache/x"))
	})
}

func TestViewerSeesNoCredentialOfAURI(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const password, signature = "cGFzc3dvcmQtb2YtbWluZQ", "c2lnbmF0dXJlLW9mLW1pbmU"
	withPassword := strings.Replace(w.origin.Put("a", []byte("a")), "//", "//me:"+password+"@", 1)
	w.jobCache("signed", files(withPassword, w.origin.Put("b", []byte("b"))+"?sig="+signature))
	assert.Equal(t, "ab", w.Exec(t, w.start("reader", "signed"), "cat /jobcache/a /jobcache/b"))
	w.Kubectl(t, "create", "clusterrolebinding", w.ns, "--clusterrole", "view", "--user", w.ns)
	t.Cleanup(func() { w.Kubectl(t, "delete", "clusterrolebinding", w.ns) })

	_, err := sandbox.Run("kubectl", "get", "jobcaches", "--namespace", w.ns, "--as", w.ns)
	assert.ErrorContains(t, err, "Forbidden")
	for _, namespace := range []string{w.ns, sandbox.Release} {
		seen := w.Kubectl(t, "get", "all,configmaps,controllerrevisions,events", "--namespace", namespace, "--as", w.ns, "--output", "json")
		assert.Contains(t, seen, w.ns)
		assert.False(t, strings.Contains(seen, password) || strings.Contains(seen, signature), "a credential shows in %s", namespace)
	}
}
