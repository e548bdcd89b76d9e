package identity_test

import (
	"encoding/json"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/controllers/identity"
	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/cloud"
	"github.com/jobcache/jobcache/test/envtest"
)

func TestMain(m *testing.M) { envtest.Main(m) }

// world is a namespace on a real API server, and a site for the clouds' servers.
type world struct {
	*cloud.Site
	t         *testing.T
	namespace string
	api       client.Client
	cluster   kubernetes.Interface
	exchanger *identity.Exchanger
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	cluster, err := kubernetes.NewForConfig(envtest.Config(t))
	require.NoError(t, err)
	return &world{Site: cloud.NewSite(t, "127.0.0.1"), t: t, namespace: envtest.Namespace(t), api: envtest.Client(t), cluster: cluster}
}

type values = map[string]any

// tryEnable makes a new exchanger, with the chart's values for one cloud.
func (w *world) tryEnable(name string, chart values) (err error) {
	var config identity.Config
	encoded, err := json.Marshal(values{name: chart})
	require.NoError(w.t, err)
	require.NoError(w.t, json.Unmarshal(encoded, &config))
	network, err := source.NewNetwork(source.Policy{CABundle: w.CA, Allow: []string{"nothing.invalid"}, Deny: []string{"*.com", "*.net"}})
	require.NoError(w.t, err)
	w.exchanger, err = identity.New(config, kube.Client{Client: w.api, Live: w.api, Namespace: "jobcache"}, network)
	return err
}

func (w *world) enable(name string, chart values) { require.NoError(w.t, w.tryEnable(name, chart)) }

// account creates a ServiceAccount, and returns its subject. annotations has keys and values in turns.
func (w *world) account(name string, annotations ...string) string {
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: w.namespace, Name: name}}
	for i := 0; i < len(annotations); i += 2 {
		metav1.SetMetaDataAnnotation(&account.ObjectMeta, annotations[i], annotations[i+1])
	}
	require.NoError(w.t, w.api.Create(w.t.Context(), account))
	return cloud.Subject(w.namespace, name)
}

func (w *world) parse(uri string) *url.URL {
	parsed, _, err := source.ParseURI(uri, "")
	require.NoError(w.t, err)
	return parsed
}

func (w *world) trySecret(name, uri string, settings source.Secret) (source.Secret, error) {
	account, err := w.exchanger.Account(w.t.Context(), w.namespace, name, w.parse(uri))
	if err != nil {
		return nil, err
	}
	return w.exchanger.Secret(w.t.Context(), account, w.parse(uri), settings)
}

// secret returns what an agent would be given for a URI.
func (w *world) secret(name, uri string) source.Secret {
	w.t.Helper()
	secret, err := w.trySecret(name, uri, nil)
	require.NoError(w.t, err)
	return secret
}

// fetch reads a URI with a Secret, which may have been made for another.
func (w *world) fetch(uri string, secret source.Secret) (map[string]string, error) {
	trusting := source.NewSecret(secret, nil)
	if trusting["ca.crt"] == nil {
		trusting["ca.crt"] = w.CA
	}
	return sourcetest.Fetch(w.t, sourcetest.MustOpen(w.t, schemes.New, uri, trusting))
}

// requireReads checks that an account reads a URI, which has one file with this text.
func (w *world) requireReads(name, uri string) source.Secret {
	w.t.Helper()
	secret := w.secret(name, uri)
	files, err := w.fetch(uri, secret)
	require.NoError(w.t, err, uri)
	require.Len(w.t, files, 1)
	for _, got := range files {
		require.Equal(w.t, "data", got)
	}
	return secret
}

// requireDenied checks that a Secret reads none of these URIs.
func (w *world) requireDenied(secret source.Secret, uris ...string) {
	w.t.Helper()
	for _, uri := range uris {
		_, err := w.fetch(uri, secret)
		require.Equal(w.t, fault.AccessDenied, fault.ReasonOf(err), "%s: %v", uri, err)
	}
}
