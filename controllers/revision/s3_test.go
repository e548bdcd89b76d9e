package revision

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/test/s3server"
)

// s3Check checks a JobCache of one item, whose Secret is given. It cannot reach AWS.
type s3Check struct {
	t      *testing.T
	api    client.Client
	access *Access
	jc     *v1alpha1.JobCache
	last   []Item
}

func newS3Check(t *testing.T, uri string, secret *corev1.Secret) *s3Check {
	secret.Namespace, secret.Name = "team", "s3"
	kinds := runtime.NewScheme()
	require.NoError(t, errors.Join(scheme.AddToScheme(kinds), v1alpha1.AddToScheme(kinds)))
	resolver, api := loopbackResolver(t), fake.NewClientBuilder().WithScheme(kinds).WithObjects(secret).Build()
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}, Deny: []string{"*.amazonaws.com"}})
	require.NoError(t, err)
	resolver.Network, resolver.Client = network, kube.Client{Client: api, Live: api, Namespace: "jobcache"}
	jc := &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "data"}}
	jc.Spec.Files = []v1alpha1.File{{Item: v1alpha1.Item{URI: uri, SecretRef: &v1alpha1.SecretReference{Name: "s3"}}}}
	return &s3Check{t: t, api: api, access: NewAccess(resolver), jc: jc}
}

// run returns a stored revision.
func (c *s3Check) run() *Record {
	c.t.Helper()
	resolver := c.access.resolver
	found, err := resolver.resolve(c.t.Context(), c.jc, c.last, nil)
	require.NoError(c.t, err)
	require.NoError(c.t, found.failures[0])
	checker := Checker{Resolver: resolver, Access: c.access, Store: &Store{client: resolver.Client}}
	require.NoError(c.t, checker.save(c.t.Context(), found, nil))
	c.last, c.jc.Status.Revision = found.record.Items, found.record.ID
	return found.record
}

func TestS3Items(t *testing.T) {
	server := s3server.Start(t, s3server.Options{})
	t.Run("KServe's annotations", func(t *testing.T) { kserveAnnotations(t, server) })
	t.Run("uploaded again", func(t *testing.T) { uploadedAgain(t, server) })
}

func kserveAnnotations(t *testing.T, server *s3server.Server) {
	const uri = "s3://models/weights"
	server.MakeBucket(t, "models", "s3:GetObject")
	server.Put(t, "models", "weights", []byte("data"))
	secret := &corev1.Secret{Data: server.Secret(), ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{
		"serving.kserve.io/s3-endpoint": strings.TrimPrefix(server.URL, "http://"),
		"serving.kserve.io/s3-usehttps": "0",
		"serving.kserve.io/s3-region":   "eu-west-1",
		"example.org/note":              "not a setting",
	}}}
	delete(secret.Data, "AWS_ENDPOINT_URL")
	check := newS3Check(t, uri, secret)
	forAgent := func() source.Secret {
		record := check.run()
		access, err := check.access.Credentials(t.Context(), record, &record.Items[0])
		require.NoError(t, err)
		return access.Secret
	}
	signed := forAgent()
	assert.Equal(t, []string{"127.0.0.1"}, schemes.Hosts(uri, "", signed))
	assert.Len(t, signed, 5, "two keys and three settings")

	secret.Annotations["serving.kserve.io/s3-useanoncredential"] = "true"
	require.NoError(t, check.api.Update(t.Context(), secret))
	assert.NotEqual(t, credentials{secret: signed}.key(), credentials{secret: forAgent()}.key())
}

func uploadedAgain(t *testing.T, server *s3server.Server) {
	server.MakeBucket(t, "plain")
	server.MakeBucket(t, "versioned")
	require.NoError(t, server.Admin.EnableVersioning(t.Context(), "versioned"))
	put := func(data string) {
		server.Put(t, "plain", "dir/file", []byte(data))
		server.Put(t, "versioned", "dir/file", []byte(data))
	}
	put("old")
	checks, first := map[string]*s3Check{}, map[string]*Record{}
	for _, uri := range []string{"s3://plain/dir/file", "s3://plain/dir/", "s3://versioned/dir/file", "s3://versioned/dir/"} {
		checks[uri] = newS3Check(t, uri, &corev1.Secret{Data: server.Secret()})
		first[uri] = checks[uri].run()
	}
	time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second))) // Times are in whole seconds.
	put("old")
	for uri, check := range checks {
		assert.Equal(t, first[uri].ID, check.run().ID, uri)
	}
	put("new")
	for uri, check := range checks {
		assert.NotEqual(t, first[uri].Items[0].Key, check.run().Items[0].Key, uri)
	}
}
