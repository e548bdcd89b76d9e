//go:build examples

package examples

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestModel(t *testing.T) {
	u := newUser(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	weights, release := context.WithCancel(t.Context())
	defer release()
	files, mirror := u.Origin(t), hub.Start(t, hub.Options{Host: sandbox.Address, BeforeCDN: func(cdn string) string {
		return holdUntil(t, weights.Done(), cdn)
	}})
	mirror.CommitDir(t, hub.Model, input(t, "all-MiniLM-L6-v2"))
	files.PutFile("embed-env.tar.zst", input(t, "embed-env.tar.zst"))
	u.kubectl("create", "secret", "generic", "mirror", "--from-literal", "HF_ENDPOINT="+mirror.URL)
	dir := u.checkOut("model", map[string]string{
		"      name: model\n": "      name: model\n      secretRef: {name: mirror}\n", "https://files.example.org/": files.URL("/"), "debian:stable-slim": image,
	})

	u.kubectl("apply", "-k", dir)
	u.kubectl("wait", "--for", "create", "pods", "--selector", "app=embed")
	u.kubectl("wait", "--for", "jsonpath={.status.phase}=Running", "pods", "--all", "--timeout", "5m")
	assert.Contains(t, u.kubectl("exec", "deployment/embed", "--", "cat", "/proc/self/mountinfo"), "fuse.jobcache", "it runs before the weights have come")
	release()
	u.kubectl("rollout", "status", "deployment/embed", "--timeout", "5m")
	u.checkEmbeddings()
	u.checkLibraries(mirror)
	u.kubectl("wait", "--for", "condition=Prefetched", "jc/embed", "--timeout", "5m")
	assert.NotContains(t, u.kubectl("get", "jc/embed", "--output", "yaml"), v1alpha1.ReasonNoBytecode)

	// The first replica's node is closed to the next one, which so has only what was prefetched.
	first := u.kubectl("get", "pods", "--output", "jsonpath={.items[0].spec.nodeName}")
	u.kubectl("cordon", first)
	t.Cleanup(func() { u.kubectl("uncordon", first) })
	downloads := mirror.Counts().CDN
	files.Down()
	u.kubectl("delete", "pods", "--all")
	u.kubectl("wait", "--for", "condition=Ready", "pods", "--all", "--timeout", "5m")
	assert.NotEqual(t, first, u.kubectl("get", "pods", "--output", "jsonpath={.items[0].spec.nodeName}"))
	assert.Equal(t, downloads, mirror.Counts().CDN)
	u.checkEmbeddings()
}

// holdUntil returns the URL of a proxy that answers nothing until released closes.
func holdUntil(t *testing.T, released <-chan struct{}, server string) string {
	target, err := url.Parse(server)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(t, err)
	proxy := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		<-released
		httputil.NewSingleHostReverseProxy(target).ServeHTTP(w, r)
	})}}
	proxy.Start()
	t.Cleanup(proxy.Close)
	return proxy.URL
}

// checkLibraries runs what docs/models.md and docs/python.md promise, in the server's container.
func (u *user) checkLibraries(mirror *hub.Hub) {
	u.t.Helper()
	python := func(program string, env ...string) string {
		return u.kubectl(slices.Concat([]string{"exec", "deployment/embed", "--", "env", "HF_ENDPOINT=" + mirror.URL, "LISTED=" + hub.Model}, env,
			[]string{"/jobcache/env/bin/python", "-c", "import os; from huggingface_hub import *; listed = os.environ['LISTED']\n" + program})...)
	}
	assert.Equal(u.t, "True\n", python(`import ssl; print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 50)`))

	mirror.Commit("team/other", "main", map[string][]byte{"config.json": []byte("unlisted")})
	before := mirror.Counts()
	assert.Equal(u.t, "True\n", python(`print(hf_hub_download(listed, "config.json") == snapshot_download(listed) + "/config.json")`))
	assert.Contains(u.t, python("try: hf_hub_download('team/other', 'config.json')\nexcept Exception as e: print(e)"), "cannot find the requested files in the local cache")
	assert.Equal(u.t, before, mirror.Counts())

	assert.Equal(u.t, "True unlisted\n", python(`print(hf_hub_download(listed, "config.json", local_files_only=True).startswith("/jobcache/"),
		open(hf_hub_download("team/other", "config.json", cache_dir="/tmp/hub")).read())`, "HF_HUB_OFFLINE=0"))
}

// checkEmbeddings would fail with untrained weights, which the library makes up for those that it cannot find.
func (u *user) checkEmbeddings() {
	u.t.Helper()
	const sentences = `["A cat sleeps on the sofa.", "The kitten is napping upon a couch.", "A bank raises rates on the loan."]`
	curl, address := need.Program(u.t, "curl"), u.kubectl("get", "service/embed", "--output", "jsonpath={.spec.clusterIP}")
	var vectors [][]float64
	sandbox.Eventually(u.t, "the Service to answer", func(context.Context) error {
		answer, err := u.TryOnNode("n1", `"$@"`, curl, "--fail", "--max-time", "60", "--json", sentences, address+":8000")
		if err != nil {
			return err
		}
		return json.Unmarshal([]byte(answer), &vectors)
	})
	require.Len(u.t, vectors, 3)
	require.Len(u.t, vectors[0], 384)
	var alike, unlike float64
	for i, x := range vectors[0] {
		alike += x * vectors[1][i]
		unlike += x * vectors[2][i]
	}
	assert.Greater(u.t, alike, 0.5)
	assert.Less(u.t, unlike, 0.2)
}
