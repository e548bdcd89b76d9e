package cloud

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/daemon"
	"github.com/jobcache/jobcache/test/need"
)

// GCS is a running fake-gcs-server, which keeps its objects in memory and lets anyone do anything.
type GCS struct {
	// URL is in plain HTTP.
	URL string

	site *Site
}

// StartGCS runs the fake-gcs-server on PATH.
func (s *Site) StartGCS() *GCS {
	address, port := s.freeAddress()
	g := &GCS{URL: "http://" + address, site: s}
	cmd := exec.Command(need.Program(s.t, "fake-gcs-server"), "-backend", "memory", "-scheme", "http",
		"-host", s.host, "-port", port, "-external-url", g.URL, "-log-level", "error")
	cmd.Env = []string{"HOME=" + s.t.TempDir()}
	daemon.Run(s.t, cmd, func() bool { return s.answers(g.URL + "/storage/v1/b") })
	return g
}

// Secret returns the data of a Secret that names the server.
func (g *GCS) Secret() map[string][]byte {
	return map[string][]byte{"STORAGE_EMULATOR_HOST": []byte(g.URL)}
}

// MakeBucket creates a bucket, which keeps old generations if versioned is set.
func (g *GCS) MakeBucket(t testing.TB, bucket string, versioned bool) {
	t.Helper()
	g.site.send(t, http.MethodPost, g.URL+"/storage/v1/b", fmt.Appendf(nil, `{"name":%q,"versioning":{"enabled":%t}}`, bucket, versioned))
}

// Put creates or overwrites an object, and returns its generation.
func (g *GCS) Put(t testing.TB, bucket, name string, data []byte) string {
	t.Helper()
	return g.PutEncoded(t, bucket, name, data, "")
}

// PutEncoded is Put for an object with a Content-Encoding.
func (g *GCS) PutEncoded(t testing.TB, bucket, name string, data []byte, encoding string) string {
	t.Helper()
	query := url.Values{"uploadType": {"media"}, "name": {name}, "contentEncoding": {encoding}}
	var stored struct{ Generation string }
	answer := g.site.send(t, http.MethodPost, g.URL+"/upload/storage/v1/b/"+bucket+"/o?"+query.Encode(), data)
	require.NoError(t, json.Unmarshal(answer, &stored))
	return stored.Generation
}

// Delete removes an object.
func (g *GCS) Delete(t testing.TB, bucket, name string) {
	t.Helper()
	g.site.send(t, http.MethodDelete, g.URL+"/storage/v1/b/"+bucket+"/o/"+url.PathEscape(name), nil)
}
