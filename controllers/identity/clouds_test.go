package identity_test

import (
	"encoding/json"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/azure"
	"github.com/jobcache/jobcache/internal/source/gcs"
	"github.com/jobcache/jobcache/test/cloud"
	"github.com/jobcache/jobcache/test/registry"
)

const (
	roleKey   = "eks.amazonaws.com/role-arn"
	emailKey  = "iam.gke.io/gcp-service-account"
	clientKey = "azure.workload.identity/client-id"
	// oddName has characters with a meaning in a policy, a condition or a signature.
	oddName = `模型 "a*") || true+${x}`
)

func TestAWS(t *testing.T) {
	w := newWorld(t)
	aws := w.StartAWS(w.cluster, cloud.Subject(w.namespace, "reader"))
	w.account("reader", roleKey, aws.Role+"\n")
	w.account("stranger", roleKey, aws.Role)
	w.account("lost", roleKey, "arn:minio:iam:::role/other")
	w.enable("aws", aws.Values())
	long := strings.Repeat(strings.Repeat("é", 100)+"/", 4)
	for _, bucket := range []string{"team", "other"} {
		aws.MakeBucket(t, bucket)
		for _, key := range []string{"dir/a", "dir-2/a", "file", "file-2", oddName + "/a", long + "a"} {
			aws.Put(t, bucket, key, []byte("data"))
		}
	}

	forDirectory := w.requireReads("reader", "s3://team/dir/")
	w.requireDenied(forDirectory, "s3://team/", "s3://team/dir-2/", "s3://team/file", "s3://other/dir/")
	w.requireDenied(w.requireReads("reader", "s3a://team/file"), "s3://team/file-2", "s3://team/dir/")
	w.requireDenied(w.requireReads("reader", "s3://team/"+oddName+"/"), "s3://team/file")
	w.requireDenied(w.requireReads("reader", "s3://team/"+long), "s3://team/file")
	w.requireDenied(w.secret("stranger", "s3://team/dir/"), "s3://team/dir/")

	writer, err := minio.New(strings.TrimPrefix(aws.URL, "http://"), &minio.Options{Region: "us-east-1", Creds: credentials.NewStaticV4(
		forDirectory.Text("AWS_ACCESS_KEY_ID"), forDirectory.Text("AWS_SECRET_ACCESS_KEY"), forDirectory.Text("AWS_SESSION_TOKEN"))})
	require.NoError(t, err)
	require.ErrorContains(t, writer.RemoveObject(t.Context(), "team", "dir/a", minio.RemoveObjectOptions{}), "Access Denied", "the role may")

	_, err = w.trySecret("lost", "s3://team/file", nil)
	assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
	assert.Regexp(t, `"lost" cannot act as arn:minio:iam:::role/other.*`+cloud.Subject(w.namespace, "lost")+`.* 400 .*InvalidParameterValue`, err)
}

// MinIO refuses ECR's actions in a session policy, so here STS is a fake too.
func TestECR(t *testing.T) {
	w := newWorld(t)
	server := registry.Start(t, registry.Options{})
	server.PushManifest(t, "team/model", "v1",
		server.PushLayer(t, "team/model", "application/octet-stream", []byte("data"), map[string]string{"org.opencontainers.image.title": "weights"}))
	endpoint := w.Serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Amz-Target") == "" {
			assert.Contains(t, r.FormValue("Policy"), `"arn:aws-cn:ecr:cn-north-1:*:repository/team/model"`)
			_, _ = rw.Write([]byte(`<R><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>id</AccessKeyId><SecretAccessKey>key` +
				`</SecretAccessKey><SessionToken>session</SessionToken></Credentials></AssumeRoleWithWebIdentityResult></R>`))
			return
		}
		assert.Regexp(t, `Credential=id/\d+/cn-north-1/ecr/aws4_request.*x-amz-security-token;x-amz-target`, r.Header.Get("Authorization"))
		_ = json.NewEncoder(rw).Encode(values{"authorizationData": []values{{"authorizationToken": []byte(server.Username + ":" + server.Password)}}})
	}))
	w.enable("aws", values{
		"enabled": true, "audience": cloud.AWSAudience, "region": "cn-north-1", "stsEndpoint": endpoint, "ecrEndpoint": endpoint,
		"registries": []string{server.Address},
	})
	w.account("reader", roleKey, "arn:aws-cn:iam::123456789012:role/reader")
	uri := "oci://" + server.Address + "/team/model:v1"
	files, err := w.fetch(uri, source.NewSecret(map[string][]byte{
		"username": w.secret("reader", uri)["username"], "password": w.secret("reader", uri)["password"], "ca.crt": server.CA,
	}, nil))
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"weights": "data"}, files)
}

func TestGoogle(t *testing.T) {
	const email = "reader@project.iam.gserviceaccount.com"
	w := newWorld(t)
	storage := w.StartGCS()
	google := w.StartGoogle(storage, w.cluster)
	w.enable("gcp", google.Values())
	direct := w.account("direct")
	google.Allow(w.account("acting", emailKey, email), email)
	w.account("stranger", emailKey, email)
	for _, bucket := range []string{"team", "other", cloud.FineGrainedBucket} {
		storage.MakeBucket(t, bucket, false)
		google.Allow(direct, bucket)
		google.Allow(email, bucket)
		for _, name := range []string{"dir/a", "dir-2/a", "file", "file-2", oddName + "/a"} {
			storage.Put(t, bucket, name, []byte("data"))
		}
	}

	for _, name := range []string{"direct", "acting"} {
		w.requireDenied(w.requireReads(name, "gs://team/dir/"), "gs://team/", "gs://team/dir-2/", "gs://team/file", "gs://other/dir/")
		w.requireDenied(w.requireReads(name, "gs://team/file"), "gs://team/file-2", "gs://team/dir/")
		w.requireDenied(w.requireReads(name, "gs://team/"+oddName+"/"), "gs://team/file")
	}
	assert.EqualValues(t, 2, google.Exchanges.Load(), "an account's items share one exchange")

	whole := w.requireReads("acting", "gs://"+cloud.FineGrainedBucket+"/file")
	assert.Equal(t, gcs.ReadScope, google.ScopeOf(whole.Text(gcs.TokenKey)))
	login := w.secret("acting", "oci://europe-docker.pkg.dev/project/models/chat:v1")
	assert.Equal(t, "oauth2accesstoken https://www.googleapis.com/auth/cloud-platform.read-only", login.Text("username")+" "+google.ScopeOf(login.Text("password")))

	_, err := w.trySecret("stranger", "gs://team/file", nil)
	assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
	assert.Regexp(t, `"stranger" cannot act as `+email+`.* 403 .*PERMISSION_DENIED iam.serviceAccounts.getAccessToken`, err)
}

func TestAzure(t *testing.T) {
	w := newWorld(t)
	storage, entra := w.StartAzurite(), w.StartEntra(w.cluster)
	chart := entra.Values(storage)
	acr := strings.TrimPrefix(entra.URL, "https://")
	chart["registries"] = []string{acr}
	w.enable("azure", chart)
	entra.Trust("client", w.account("reader", clientKey, "client"))
	stranger := w.account("stranger", clientKey, "client")
	for _, container := range []string{"data", "other"} {
		storage.MakeContainer(t, container)
		for _, name := range []string{"dir/a", "file", oddName} {
			storage.Put(t, container, name, []byte("data"))
		}
	}

	w.requireDenied(w.requireReads("reader", "abfss://data@team.dfs.core.windows.net/dir/"), "az://other@team/dir/")
	w.requireDenied(w.requireReads("reader", "az://data@team/"+oddName), "az://data@team/file", "az://data@team/dir/")
	named, err := w.trySecret("reader", "az://data/file", source.Secret{"azure-storage-account": []byte("team\n")})
	require.NoError(t, err)
	assert.Equal(t, storage.URL, named.Text(azure.EndpointKey))
	assert.Equal(t, "repository:team/model:pull", entra.ScopeOf(w.secret("reader", "oci://"+acr+"/team/model:v1").Text("token")))

	_, err = w.trySecret("stranger", "az://data@team/file", nil)
	assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err))
	assert.Regexp(t, `"stranger" cannot act as the client client of the tenant `+cloud.AzureTenant+`.*AADSTS700213.*'`+stranger+`'\."\)$`, err)

	// An identity whose role is on one container gets no key to sign with.
	target, err := url.Parse(strings.TrimSuffix(storage.URL, cloud.AzureAccount))
	require.NoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = w.Client.Transport
	chart["storageEndpoint"] = w.Serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			rw.WriteHeader(http.StatusForbidden)
			return
		}
		proxy.ServeHTTP(rw, r)
	})) + "/{account}"
	w.enable("azure", chart)
	assert.NotEmpty(t, w.requireReads("reader", "az://data@team/file").Text(azure.TokenKey))
}
