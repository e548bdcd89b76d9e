package cloud

import (
	"crypto/sha1"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/kubernetes"

	"github.com/jobcache/jobcache/test/s3server"
)

// AWSAudience is what STS wants of a Kubernetes token.
const AWSAudience = "sts.amazonaws.com"

// AWS is a MinIO whose STS verifies a cluster's tokens with that cluster's public keys.
type AWS struct {
	*s3server.Server
	// Role may read all buckets, but only for the Subject that StartAWS was given. MinIO has no trust policies, so any
	// other ServiceAccount can assume it too, and is then denied everything.
	Role string
}

// StartAWS starts one.
func (s *Site) StartAWS(cluster kubernetes.Interface, subject string) *AWS {
	// MinIO cannot sign in to the API server, so the keys are published here, as EKS publishes them.
	keys, err := cluster.Discovery().RESTClient().Get().AbsPath("/openid/v1/jwks").DoRaw(s.t.Context())
	require.NoError(s.t, err)
	issuer := &httptest.Server{Listener: s.listen(), Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/keys" {
				_, _ = w.Write(keys)
				return
			}
			writeJSON(w, http.StatusOK, object{"jwks_uri": "http://" + r.Host + "/keys"})
		}),
	}}
	issuer.Start()
	s.t.Cleanup(issuer.Close)

	server := s3server.Start(s.t, s3server.Options{Host: s.host, Env: []string{
		"MINIO_IDENTITY_OPENID_CONFIG_URL=" + issuer.URL + "/.well-known/openid-configuration",
		"MINIO_IDENTITY_OPENID_CLIENT_ID=" + AWSAudience, "MINIO_IDENTITY_OPENID_ROLE_POLICY=reader",
	}})
	policy, err := json.Marshal(object{"Version": "2012-10-17", "Statement": []object{{
		"Effect": "Allow", "Action": []string{"s3:*"}, "Resource": []string{"arn:aws:s3:::*"},
		"Condition": object{"StringEquals": object{"jwt:sub": subject}},
	}}})
	require.NoError(s.t, err)
	file := filepath.Join(s.t.TempDir(), "policy.json")
	require.NoError(s.t, os.WriteFile(file, policy, 0o600))
	server.Client(s.t, "admin", "policy", "create", "server", "reader", file)
	id := sha1.Sum([]byte(AWSAudience)) // This is how MinIO names the role.
	return &AWS{Server: server, Role: "arn:minio:iam:::role/" + base64.RawURLEncoding.EncodeToString(id[:])}
}

// Values returns the chart's workloadIdentity.aws.
func (a *AWS) Values() map[string]any {
	return object{"enabled": true, "audience": AWSAudience, "stsEndpoint": a.URL, "storageEndpoint": a.URL}
}
