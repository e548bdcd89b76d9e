//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/cloud"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

// asReader is a spec of these files, which the ServiceAccount "reader" reaches. Each is named after its scheme.
func asReader(uris ...string) v1alpha1.JobCacheSpec {
	spec := files(uris...)
	for i := range spec.Files {
		spec.Files[i].ServiceAccountName = "reader"
		spec.Files[i].Name, _, _ = strings.Cut(uris[i], ":")
	}
	return spec
}

func TestCloudIdentitiesAndDefaultEndpoints(t *testing.T) {
	const email, read = "reader@project.iam.gserviceaccount.com", "cd /jobcache; for f in */*; do sha256sum <$f; done"
	w, other, site := newWorld(t), newWorld(t), cloud.NewSite(t, sandbox.Address)
	subject := cloud.Subject(w.ns, "reader")
	aws, gcs, azurite, entra := site.StartAWS(w.Clientset, subject), site.StartGCS(), site.StartAzurite(), site.StartEntra(w.Clientset)
	google := site.StartGoogle(gcs, w.Clientset)
	google.Allow(subject, email)
	google.Allow(email, "team")
	entra.Trust("client", subject)
	mirror, shared := hub.Start(t, hub.Options{Host: sandbox.Address}), s3server.Start(t, s3server.Options{Host: sandbox.Address})

	data := noise(70, 9*mib)
	aws.MakeBucket(t, "team")
	aws.Put(t, "team", "model/weights", data)
	gcs.MakeBucket(t, "team", false)
	gcs.Put(t, "team", "model/weights", data)
	azurite.MakeContainer(t, "team")
	azurite.Put(t, "team", "model/weights", data)
	uris := []string{"s3://team/model/", "gs://team/model/", "abfss://team@team.dfs.core.windows.net/model/"}
	account := func(namespace string) *corev1.ServiceAccount {
		return &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "reader", Annotations: map[string]string{
			"eks.amazonaws.com/role-arn": aws.Role, "iam.gke.io/gcp-service-account": email, "azure.workload.identity/client-id": "client",
		}}}
	}

	off := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: "off"}, Spec: asReader(uris[0])}
	require.ErrorContains(t, w.Client.Create(t.Context(), off), "workloadIdentity.aws.enabled")
	w.reinstall(sandbox.Values{
		"workloadIdentity": sandbox.Values{"aws": aws.Values(), "gcp": google.Values(), "azure": entra.Values(azurite)},
		"sources": sandbox.Values{
			"caBundle":  string(site.CA),
			"endpoints": sandbox.Values{"s3": shared.URL, "hf": string(mirror.Secret("")["HF_ENDPOINT"])},
		},
	})

	step(t, "a pod reads a directory from each cloud, with no Secret", func() {
		jc := w.jobCache("models", asReader(uris...))
		w.waitReason(jc, v1alpha1.ConditionResolved, "ServiceAccountNotFound")
		w.Create(t, account(w.ns))
		assert.Equal(t, strings.Repeat(sum(data), 3), w.run("reader", "models", read, sandbox.At("n1")))
		for _, uri := range uris {
			assert.Equal(t, w.ns, w.waitEntry("n1", uri, "to exist", func(*v1alpha1.CacheEntry) bool { return true }).Spec.TenantNamespace)
		}
		var secrets corev1.SecretList
		require.NoError(t, w.Client.List(t.Context(), &secrets, client.InNamespace(w.ns)))
		assert.Empty(t, secrets.Items)
	})

	step(t, "another namespace with the same URIs and annotations gets nothing", func() {
		other.Create(t, account(other.ns))
		var pods []*corev1.Pod
		for i, uri := range uris {
			name := fmt.Sprint("cloud-", i)
			other.jobCache(name, asReader(uri))
			pods = append(pods, other.pod(name, name, read, sandbox.At("n1")))
			other.Create(t, pods[i])
		}
		for i, role := range []string{aws.Role, email, "the client client"} {
			assert.Regexp(t, `ServiceAccount "reader".* `+role+`.* answered `, other.WaitEvent(t, pods[i], "AccessDenied").Message)
			other.WaitPhase(t, pods[i], corev1.PodPending)
		}
	})

	step(t, "a mount outlasts its credentials", func() {
		google.Lifetime.Store(3)
		brief := account(w.ns)
		brief.Name, brief.Annotations = "brief", nil
		w.Create(t, brief)
		google.Allow(cloud.Subject(w.ns, "brief"), "team")
		spec := onDemand(asReader("gs://team/model/weights"))
		spec.Files[0].ServiceAccountName = "brief"
		w.jobCache("pages", spec)
		// The tokens end within the sleep.
		const script = "dd if=/jobcache/gs bs=4k count=1 status=none | wc -c; sleep 4; sha256sum </jobcache/gs"
		assert.Equal(t, "4096\n"+sum(data), w.run("pages", "pages", script, sandbox.At("n2")))
		assert.Positive(t, google.Expired.Load())
	})

	step(t, "public items at the default endpoints are shared by all namespaces", func() {
		shared.MakeBucket(t, "open", "s3:GetObject", "s3:ListBucket")
		shared.Put(t, "open", "data/rows", data)
		mirror.Commit("team/open", "main", map[string][]byte{"weights": data})
		for _, tenant := range []*world{w, other} {
			tenant.jobCache("open", files("s3://open/data/", "hf://team/open"))
			assert.Equal(t, sum(data)+sum(data), tenant.Exec(t, tenant.start("open", "open", sandbox.At("n1")), read))
		}
		for _, uri := range []string{"s3://open/data/", "hf://team/open"} {
			assert.Equal(t, v1alpha1.Public, w.waitRefs("n1", uri, 2).Spec.Visibility)
		}
	})
}
