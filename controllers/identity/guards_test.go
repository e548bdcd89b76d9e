package identity_test

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/cloud"
)

// token returns one of an account's. With no audience, it is for the API server.
func (w *world) readerToken(audiences ...string) *authenticationv1.TokenRequest {
	token, err := w.cluster.CoreV1().ServiceAccounts(w.namespace).CreateToken(w.t.Context(), "reader",
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: audiences}}, metav1.CreateOptions{})
	require.NoError(w.t, err)
	return token
}

func TestNothingThatATenantWritesLeadsACredentialElsewhere(t *testing.T) {
	w := newWorld(t)
	endpoint := w.Serve(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s was asked", r.URL) }))
	w.account("reader", roleKey, "arn:aws:iam::123456789012:role/reader", clientKey, "client")
	w.account("bare")
	w.account("sly", emailKey, "a/../../x@p.iam.gserviceaccount.com", clientKey, "client", "azure.workload.identity/tenant-id", "../x")
	charts := map[string]values{
		"aws":   {"enabled": true, "audience": cloud.AWSAudience, "stsEndpoint": endpoint},
		"gcp":   {"enabled": true, "audience": "//iam.googleapis.com/provider", "stsEndpoint": endpoint},
		"azure": {"enabled": true, "audience": cloud.AzureAudience, "authority": endpoint, "tenantID": cloud.AzureTenant},
	}
	for _, c := range []struct {
		cloud, account, uri, key, says string
	}{
		{"aws", "reader", "s3://team/file", "AWS_ENDPOINT_URL", "may hold only"},
		{"aws", "reader", "s3://team/file", "ca.crt", "may hold only"},
		{"aws", "reader", "s3://team/file", "S3_VERIFY_SSL", "may hold only"},
		{"aws", "reader", "s3://team/file", "AWS_REGION", "not a region's name"},
		{"aws", "reader", "https://team.s3.amazonaws.com/file", "", "is only for"},
		{"aws", "reader", "oci://123456789012.dkr.ecr.eu-west-1.amazonaws.com.evil.invalid/model", "", "is only for"},
		{"aws", "reader", "oci://123456789012.dkr.ecr.s3.amazonaws.com/model", "", "is only for"},
		{"aws", "reader", "oci://123456789012.dkr.ecr.eu-west-1.amazonaws.com/model", "OCI_PLAIN_HTTP", "may hold only"},
		{"aws", "reader", "gs://team/file", "", "workloadIdentity.gcp.enabled"},
		{"aws", "bare", "s3://team/file", "", "no valid annotation " + roleKey},
		{"aws", "absent", "s3://team/file", "", "there is no ServiceAccount"},
		{"gcp", "reader", "gs://team/file", "STORAGE_EMULATOR_HOST", "may hold only"},
		{"gcp", "reader", "oci://evil.invalid/europe-docker.pkg.dev/model", "", "is only for"},
		{"gcp", "sly", "gs://team/file", "", "no valid annotation " + emailKey},
		{"azure", "reader", "az://data/file", "AZURE_STORAGE_CONNECTION_STRING", "may hold only"},
		{"azure", "reader", "az://data/file", "AZURE_STORAGE_ACCOUNT", "names the storage account"},
		{"azure", "reader", "abfss://data@team.dfs.evil.invalid/file", "", "used nowhere else"},
		{"azure", "reader", "abfss://data@team.dfs.core.windows.net:8443/file", "", "used nowhere else"},
		{"azure", "reader", "oci://team.azurecr.io.evil.invalid/model", "", "is only for"},
		{"azure", "sly", "az://data@team/file", "", "no valid annotation azure.workload.identity/tenant-id"},
	} {
		w.enable(c.cloud, charts[c.cloud])
		var settings source.Secret
		if c.key != "" {
			settings = source.Secret{c.key: []byte("evil.invalid/")}
		}
		_, err := w.trySecret(c.account, c.uri, settings)
		assert.ErrorContains(t, err, c.says, "%+v", c)
	}
	_, err := w.exchanger.Account(t.Context(), "jobcache", "jobcache-controller", w.parse("az://data@team/file"))
	require.ErrorContains(t, err, "jobcache's own namespace")

	charts["aws"]["audience"] = w.readerToken().Spec.Audiences[0]
	w.enable("aws", charts["aws"])
	_, err = w.trySecret("reader", "s3://team/file", nil)
	require.ErrorContains(t, err, "the API server accepts tokens for the audience")
}

func TestWhatSTSAnswersDecidesTheReason(t *testing.T) {
	w := newWorld(t)
	elsewhere := w.Serve(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a token followed a redirect") }))
	type answer struct {
		status int
		code   string
	}
	var next atomic.Value
	w.enable("aws", values{"enabled": true, "audience": cloud.AWSAudience, "stsEndpoint": w.Serve(http.HandlerFunc(
		func(rw http.ResponseWriter, r *http.Request) {
			rw.Header().Set("Location", elsewhere)
			rw.WriteHeader(next.Load().(answer).status)
			_, _ = rw.Write([]byte("<ErrorResponse><Error><Code>" + next.Load().(answer).code + "</Code><Message>Not for " +
				r.FormValue("WebIdentityToken") + "</Message></Error></ErrorResponse>"))
		}))})
	w.account("reader", roleKey, "arn:aws:iam::123456789012:role/reader")
	for given, reason := range map[answer]fault.Reason{
		{403, "AccessDenied"}: fault.AccessDenied, {400, "InvalidIdentityToken"}: fault.AccessDenied,
		{400, "Throttling"}: fault.SourceUnavailable, {400, "IDPCommunicationError"}: fault.SourceUnavailable,
		{400, "InvalidIdentityToken: cannot retrieve verification key"}: fault.SourceUnavailable,
		{503, "ServiceUnavailable"}:                                     fault.SourceUnavailable, {307, "Moved"}: fault.SourceUnavailable,
	} {
		next.Store(given)
		_, err := w.trySecret("reader", "s3://team/file", nil)
		assert.Equal(t, reason, fault.ReasonOf(err), given)
		assert.Regexp(t, `"reader".* arn:aws:iam::123456789012:role/reader.*`+given.code+` Not for \*\*\*`, err)
	}
}

func TestWrongValuesStopTheController(t *testing.T) {
	w := newWorld(t)
	for name, c := range map[string]struct {
		chart values
		says  string
	}{
		"aws":   {values{"enabled": true, "audience": "a", "stsEndpoint": "ftp://sts"}, "workloadIdentity.aws: stsEndpoint is not"},
		"gcp":   {values{"enabled": true, "audience": cloud.GooglePool}, "workloadIdentity.gcp: on GKE, set"},
		"azure": {values{"enabled": true, "audience": "a", "storageEndpoint": "https://blobs"}, "lacks {account}"},
	} {
		assert.ErrorContains(t, w.tryEnable(name, c.chart), c.says)
	}
}
