// Package s3server runs MinIO for a test.
package s3server

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/need"
)

// Options says how to run the server.
type Options struct {
	// Host is the IP address to listen on, at a free port. The default is 127.0.0.1.
	Host string
	// Region, if set, is the only one whose signatures are accepted.
	Region string
	// Env has more of MinIO's settings.
	Env []string
}

// Server is a running MinIO.
type Server struct {
	// URL is the endpoint, in plain HTTP.
	URL string
	// Admin is a client that may do anything.
	Admin *minio.Client

	accessKey, secretKey string
	transport            *http.Transport
}

// Start runs the minio on PATH until the test, or its process, ends.
func Start(t testing.TB, options Options) *Server {
	t.Helper()
	program, dir := need.Program(t, "minio"), t.TempDir()
	listener, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(options.Host, "127.0.0.1"), "0"))
	require.NoError(t, err)
	address := listener.Addr().String()
	require.NoError(t, listener.Close())

	s := &Server{
		URL: "http://" + address, accessKey: "admin", secretKey: rand.Text(),
		transport: &http.Transport{MaxIdleConnsPerHost: 64},
	}
	t.Cleanup(s.transport.CloseIdleConnections)
	s.Admin, err = minio.New(address, &minio.Options{
		Creds: credentials.NewStaticV4(s.accessKey, s.secretKey, ""), Region: options.Region, Transport: s.transport,
	})
	require.NoError(t, err)

	cmd := exec.Command(program, "server", "--quiet", "--address", address, filepath.Join(dir, "data"))
	cmd.Env = []string{
		"HOME=" + dir, "MINIO_ROOT_USER=" + s.accessKey, "MINIO_ROOT_PASSWORD=" + s.secretKey, "MINIO_SITE_REGION=" + options.Region,
		// Turn off the update check, the telemetry and the web console.
		"MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off",
	}
	cmd.Env = append(cmd.Env, options.Env...)
	daemon.Run(t, cmd, func() bool {
		resp, err := (&http.Client{Transport: s.transport, Timeout: time.Second}).Get(s.URL + "/minio/health/cluster")
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	})
	return s
}

// Secret returns the data of a Secret that may do anything.
func (s *Server) Secret() map[string][]byte {
	secret := s.Anonymous()
	secret["AWS_ACCESS_KEY_ID"], secret["AWS_SECRET_ACCESS_KEY"] = []byte(s.accessKey), []byte(s.secretKey)
	return secret
}

// Anonymous returns the data of a Secret that only names the server.
func (s *Server) Anonymous() map[string][]byte {
	return map[string][]byte{"AWS_ENDPOINT_URL": []byte(s.URL)}
}

// User returns the data of a Secret with new keys and a session token. They allow only the given actions on bucket,
// such as s3:GetObject.
func (s *Server) User(t testing.TB, bucket string, actions ...string) map[string][]byte {
	t.Helper()
	return s.temporaryKeys(t, bucket, policy(t, bucket, map[string]any{"Action": actions}))
}

// temporaryKeys returns the data of a Secret with new keys that are limited by a policy, given in JSON.
func (s *Server) temporaryKeys(t testing.TB, bucket, policyJSON string) map[string][]byte {
	t.Helper()
	role := credentials.STSAssumeRole{
		Client: &http.Client{Transport: s.transport}, STSEndpoint: s.URL,
		Options: credentials.STSAssumeRoleOptions{
			AccessKey: s.accessKey, SecretKey: s.secretKey, Policy: policyJSON, DurationSeconds: 12 * 3600,
		},
	}
	role.Options.Location, _ = s.Admin.GetBucketLocation(t.Context(), bucket)
	keys, err := role.RetrieveWithCredContext(nil)
	require.NoError(t, err)
	secret := s.Anonymous()
	secret["AWS_ACCESS_KEY_ID"], secret["AWS_SECRET_ACCESS_KEY"] = []byte(keys.AccessKeyID), []byte(keys.SecretAccessKey)
	secret["AWS_SESSION_TOKEN"] = []byte(keys.SessionToken)
	return secret
}

// MakeBucket creates a bucket, on which anyone may do publicActions.
func (s *Server) MakeBucket(t testing.TB, bucket string, publicActions ...string) {
	t.Helper()
	require.NoError(t, s.Admin.MakeBucket(t.Context(), bucket, minio.MakeBucketOptions{}))
	if len(publicActions) > 0 {
		public := policy(t, bucket, map[string]any{"Action": publicActions, "Principal": "*"})
		require.NoError(t, s.Admin.SetBucketPolicy(t.Context(), bucket, public))
	}
}

func policy(t testing.TB, bucket string, statement map[string]any) string {
	t.Helper()
	statement["Effect"] = "Allow"
	statement["Resource"] = []string{"arn:aws:s3:::" + bucket, "arn:aws:s3:::" + bucket + "/*"}
	text, err := json.Marshal(map[string]any{"Version": "2012-10-17", "Statement": []any{statement}})
	require.NoError(t, err)
	return string(text)
}

// Put creates or overwrites an object.
func (s *Server) Put(t testing.TB, bucket, key string, data []byte) minio.UploadInfo {
	t.Helper()
	info, err := s.Admin.PutObject(t.Context(), bucket, key, bytes.NewReader(data), int64(len(data)),
		minio.PutObjectOptions{DisableContentSha256: true})
	require.NoError(t, err)
	return info
}

// Client runs mc, MinIO's own client. Its arguments can refer to this server by the alias "server".
func (s *Server) Client(t testing.TB, args ...string) {
	t.Helper()
	cmd := exec.Command(need.Program(t, "mc"), append([]string{"--quiet"}, args...)...)
	cmd.Env = []string{
		"HOME=" + t.TempDir(),
		"MC_HOST_server=http://" + s.accessKey + ":" + s.secretKey + "@" + s.Admin.EndpointURL().Host,
	}
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// Delete removes an object.
func (s *Server) Delete(t testing.TB, bucket, key string) {
	t.Helper()
	require.NoError(t, s.Admin.RemoveObject(t.Context(), bucket, key, minio.RemoveObjectOptions{}))
}
