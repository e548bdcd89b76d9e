package identity_test

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/AzureAD/microsoft-authentication-library-for-go/apps/confidential"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2/google/downscope"
	"golang.org/x/oauth2/google/externalaccount"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/gcs"
	"github.com/jobcache/jobcache/internal/source/oauth"
	"github.com/jobcache/jobcache/test/cloud"
)

// The token services in package cloud are our own. These tests show that the vendors' clients take them for the real ones.

// onlyTo sends every request to one server, since the vendors' clients have some hosts built in.
type onlyTo struct {
	url  string
	next http.RoundTripper
}

func (o onlyTo) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.URL.Host = strings.TrimPrefix(o.url, "https://")
	return o.next.RoundTrip(r)
}

type subjectToken string

func (s subjectToken) SubjectToken(context.Context, externalaccount.SupplierOptions) (string, error) {
	return string(s), nil
}

func TestGooglesClientAcceptsTheTestServer(t *testing.T) {
	const email = "reader@project.iam.gserviceaccount.com"
	w := newWorld(t)
	storage := w.StartGCS()
	google := w.StartGoogle(storage, w.cluster)
	storage.MakeBucket(t, "team", false)
	storage.Put(t, "team", "file", []byte("data"))
	google.Allow(w.account("reader"), email)
	google.Allow(email, "team")
	ctx := oauth.Context(t.Context(), &http.Client{Transport: onlyTo{google.URL, w.Client.Transport}})
	narrowed := func(token string) (source.Secret, error) {
		whole, err := externalaccount.NewTokenSource(ctx, externalaccount.Config{
			Audience: cloud.GoogleProvider, TokenURL: google.URL + "/v1/token", Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"},
			SubjectTokenType: "urn:ietf:params:oauth:token-type:jwt", SubjectTokenSupplier: subjectToken(token),
			ServiceAccountImpersonationURL: google.URL + "/v1/projects/-/serviceAccounts/" + email + ":generateAccessToken",
		})
		require.NoError(t, err)
		narrow, err := downscope.NewTokenSource(ctx, downscope.DownscopingConfig{RootSource: whole, Rules: []downscope.AccessBoundaryRule{{
			AvailableResource: "//storage.googleapis.com/projects/_/buckets/team", AvailablePermissions: []string{"inRole:roles/storage.objectViewer"},
		}}})
		require.NoError(t, err)
		got, err := narrow.Token()
		if err != nil {
			return nil, err
		}
		return source.Secret{gcs.EndpointKey: []byte(google.URL), gcs.TokenKey: []byte(got.AccessToken)}, nil
	}
	secret, err := narrowed(w.readerToken(cloud.GooglePool).Status.Token)
	require.NoError(t, err)
	_, err = w.fetch("gs://team/file", secret)
	require.NoError(t, err)
	_, err = narrowed(w.readerToken().Status.Token)
	assert.ErrorContains(t, err, "invalid_grant")
}

func TestMicrosoftsClientAcceptsTheTestServer(t *testing.T) {
	w := newWorld(t)
	entra := w.StartEntra(w.cluster)
	entra.Trust("client", w.account("reader"))
	signIn := func(token string) (confidential.AuthResult, error) {
		credential := confidential.NewCredFromAssertionCallback(func(context.Context, confidential.AssertionRequestOptions) (string, error) {
			return token, nil
		})
		client, err := confidential.New(entra.URL+"/"+cloud.AzureTenant, "client", credential,
			confidential.WithInstanceDiscovery(false), confidential.WithHTTPClient(&http.Client{Transport: onlyTo{entra.URL, w.Client.Transport}}))
		require.NoError(t, err)
		return client.AcquireTokenByCredential(t.Context(), []string{"https://storage.azure.com/.default"})
	}
	got, err := signIn(w.readerToken(cloud.AzureAudience).Status.Token)
	require.NoError(t, err)
	assert.Equal(t, "https://storage.azure.com", entra.ScopeOf(got.AccessToken))
	_, err = signIn(w.readerToken().Status.Token)
	assert.ErrorContains(t, err, "AADSTS700213")
}
