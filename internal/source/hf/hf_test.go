package hf

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/hub"
)

func openWith(t *testing.T, policy source.Policy, raw string, secret source.Secret) source.Source {
	t.Helper()
	network, err := source.NewNetwork(policy)
	require.NoError(t, err)
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	src, err := New(source.Config{URI: uri, Secret: secret, Network: network})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, src.Close()) })
	return src
}

func open(t *testing.T, raw string, secret source.Secret) source.Source {
	t.Helper()
	return openWith(t, source.Policy{Allow: []string{"127.0.0.1"}}, raw, secret)
}

func resolve(t *testing.T, src source.Source) source.Resolution {
	t.Helper()
	resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
	require.NoError(t, err)
	return resolved
}

// requireDigest reads blob, and hashes it as its Digest says.
func requireDigest(t *testing.T, from source.Opener, blob content.Blob) {
	t.Helper()
	data, err := sourcetest.Read(t.Context(), from, blob, 0, -1)
	require.NoError(t, err)
	require.Contains(t, []string{
		fmt.Sprintf("sha256:%x", sha256.Sum256(data)),
		fmt.Sprintf("git-sha1:%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data))),
	}, blob.Digest, blob.Path)
}

var weights = sourcetest.Bytes(1, 4*hub.LargeFile)

func model() map[string][]byte {
	return map[string][]byte{"README.md": bytes.Repeat([]byte("card"), 1000), "config.json": []byte("{}"), "onnx/fp16/model.onnx": weights}
}

func TestContract(t *testing.T) {
	h := hub.Start(t, hub.Options{PageSize: 3})
	sourcetest.Run(t, sourcetest.Fixture{
		Put: func(_ *testing.T, path string, data []byte) {
			h.Commit("org/repo", "main", map[string][]byte{path: data})
		},
		Delete: func(_ *testing.T, path string) { h.Commit("org/repo", "main", nil, path) },
		Source: func(t *testing.T, path string) source.Source {
			return open(t, (&url.URL{Scheme: "hf", Host: "org", Path: "/repo/" + path}).String(), h.Secret(""))
		},
		Directories: true,
		Immutable:   true,
	})
}

func TestKindsRevisionsAndPaths(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{"app/main.py": {Data: []byte("pass")}}))
	first := h.Commit("org/repo", "main", model())
	for _, c := range []struct {
		uri, commit, lastPath string
	}{
		{"hf://org/repo", h.Commit("org/repo", "main", nil), "onnx/fp16/model.onnx"},
		{"hf://models/org/repo@" + first + "/onnx/fp16", first, "model.onnx"},
		{"hf://org/repo:" + first + "/onnx/fp16/model.onnx", first, ""},
		{"hf://org/repo@fix%2Fone/config.json", h.Commit("org/repo", "fix/one", model()), ""},
		{"hf://datasets/org/repo@refs/pr/3/onnx/", h.Commit("datasets/org/repo", "refs/pr/3", model()), "fp16/model.onnx"},
		{"hf://spaces/org/repo/", h.CommitDir(t, "spaces/org/repo", dir), "app/main.py"},
	} {
		resolved := resolve(t, open(t, c.uri, h.Secret("")))
		assert.Equal(t, c.commit, resolved.Version, c.uri)
		assert.Equal(t, c.lastPath != "", resolved.Directory, c.uri)
		assert.Equal(t, c.lastPath, resolved.Blobs[len(resolved.Blobs)-1].Path, c.uri)
		assert.NotContains(t, resolved.Origin, c.commit)
		assert.Contains(t, resolved.Origin, h.URL)
		for _, blob := range resolved.Blobs {
			requireDigest(t, open(t, c.uri, h.Secret("")), blob)
		}
	}
}

func TestAccess(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	for id, access := range map[string]hub.Access{"org/gated": {Gated: true, Token: "hf_member"}, "org/private": {Private: true, Token: "hf_member"}, "org/open": {Token: "hf_other"}} {
		h.Commit(id, "main", model())
		h.Restrict(id, access)
		src := open(t, "hf://"+id, h.Secret("hf_member\n"))
		for _, blob := range resolve(t, src).Blobs {
			requireDigest(t, src, blob)
		}
	}
	assert.Positive(t, h.Counts().CDN)
	assert.Zero(t, h.Counts().TokensAtCDN)

	t.Setenv("HF_TOKEN", "hf_member")
	dead := httptest.NewServer(nil)
	dead.Close()
	page := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<html>") }))
	defer page.Close()
	for _, c := range []struct {
		uri    string
		secret source.Secret
		reason fault.Reason
		words  string
	}{
		{"hf://org/gated", h.Secret(""), fault.AccessDenied, "accept its terms"},
		{"hf://org/gated/config.json", h.Secret("hf_other"), fault.AccessDenied, "has no access"},
		{"hf://org/gated", h.Secret("hf_wrong"), fault.AccessDenied, "refused the Secret's HF_TOKEN"},
		{"hf://org/private", h.Secret("hf_wrong"), fault.AccessDenied, "refused the Secret's HF_TOKEN"},
		{"hf://org/private", h.Secret("hf_other"), fault.NotFound, "or is private"},
		{"hf://org/private", h.Secret(""), fault.NotFound, "or is private"},
		{"hf://org/open@nope", h.Secret(""), fault.NotFound, `no revision "nope"`},
		{"hf://org/open/nope", h.Secret(""), fault.NotFound, `no "nope"`},
		{"hf://org/open", source.Secret{"HF_ENDPOINT": []byte(dead.URL + "/")}, fault.SourceUnavailable, "server is up"},
		{"hf://org/open", source.Secret{"HF_ENDPOINT": []byte(page.URL)}, fault.SourceUnavailable, "HF_ENDPOINT"},
		{"hf://org/open/config.json", source.Secret{"HF_ENDPOINT": []byte(page.URL)}, fault.SourceUnavailable, "HF_ENDPOINT"},
	} {
		// The card is then the largest file, and it lies outside the gate.
		_, err := open(t, c.uri, c.secret).Resolve(t.Context(), func(path string) bool { return !strings.HasSuffix(path, ".onnx") })
		require.Equal(t, c.reason, fault.ReasonOf(err), "%s: %v", c.uri, err)
		assert.ErrorContains(t, err, c.words)
		assert.NotContains(t, err.Error(), "hf_")
	}
}

func TestRangesShareOneLinkUntilItExpires(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	h.Commit("org/repo", "main", model())
	blob := resolve(t, open(t, "hf://org/repo/onnx/", h.Secret("hf_token"))).Blobs[0]
	src := open(t, "hf://org/repo/onnx/", h.Secret("hf_token"))
	for range 2 {
		before := h.Counts().Resolve
		var group errgroup.Group
		for offset := int64(0); offset < blob.Size; offset += 8192 {
			group.Go(func() error {
				got, err := sourcetest.Read(t.Context(), src, blob, offset, 8192)
				assert.True(t, bytes.Equal(weights[offset:offset+8192], got))
				return err
			})
		}
		require.NoError(t, group.Wait())
		assert.Equal(t, before+1, h.Counts().Resolve)
		h.ExpireLinks()
	}
	assert.Zero(t, h.Counts().TokensAtCDN)
}

func TestRateLimit(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	h.Commit("org/repo", "main", model())
	src := open(t, "hf://org/repo", h.Secret(""))
	blob := resolve(t, src).Blobs[0]
	h.Limit(42 * time.Second)
	_, resolveErr := src.Resolve(t.Context(), sourcetest.KeepAll)
	_, openErr := sourcetest.Read(t.Context(), src, blob, 1, 1)
	for _, err := range []error{resolveErr, openErr} {
		limited, ok := errors.AsType[*fault.Error](err)
		require.True(t, ok, "%v", err)
		assert.Equal(t, fault.SourceUnavailable, limited.Reason)
		assert.Equal(t, 42*time.Second, limited.RetryAfter)
	}
}

func mirror(t *testing.T, h *hub.Hub, modify func(*http.Response) error) source.Secret {
	target, err := url.Parse(h.URL)
	require.NoError(t, err)
	server := httptest.NewServer(http.StripPrefix("/hub", &httputil.ReverseProxy{ModifyResponse: modify, Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }}))
	t.Cleanup(server.Close)
	return source.Secret{"HF_ENDPOINT": []byte(server.URL + "/hub/")}
}

func TestPagingStaysOnTheMirror(t *testing.T) {
	h := hub.Start(t, hub.Options{PageSize: 1})
	h.Commit("org/repo", "main", model())
	secret := mirror(t, h, func(resp *http.Response) error {
		resp.Header.Set("Link", strings.Replace(resp.Header.Get("Link"), "127.0.0.1", "127.0.0.2", 1))
		return nil
	})
	assert.Len(t, resolve(t, open(t, "hf://org/repo", secret)).Blobs, 3)
}

func TestMirrorThatServesAnotherCommit(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	h.Commit("org/repo", "main", model())
	blob := resolve(t, open(t, "hf://org/repo/onnx/", h.Secret(""))).Blobs[0]
	src := open(t, "hf://org/repo/onnx/", mirror(t, h, func(resp *http.Response) error {
		resp.Header.Set("X-Repo-Commit", strings.Repeat("0", 40))
		return nil
	}))
	for range 2 { // The second would skip the check if the link were kept.
		_, err := sourcetest.Read(t.Context(), src, blob, 1, 1)
		assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "%v", err)
	}
}

func TestName(t *testing.T) {
	for raw, want := range map[string]string{
		"hf://org/repo": "repo", "hf://org/repo:v1/": "repo", "hf://datasets/org/repo@refs/convert/parquet": "repo",
		"hf://org/repo@v1/onnx/": "onnx", "hf://org/repo/a b@2x.png": "a b@2x.png",
	} {
		uri, _, err := source.ParseURI(raw, "")
		require.NoError(t, err)
		assert.Equal(t, want, Name(uri), raw)
	}
}

func TestBadURIs(t *testing.T) {
	for raw, words := range map[string]string{
		"hf://gpt2": "owner", "hf://gpt2@main": "owner", "hf://datasets/squad": "owner", "hf://org/repo@": "owner",
		"hf://buckets/org/data": "bucket", "hf://huggingface.co/org/repo": "no host",
		"hf://org/repo?token=x": "HF_TOKEN", "hf://x@org/repo": "HF_TOKEN", "hf://org/repo/../other": "..",
	} {
		uri, _, err := source.ParseURI(raw, "")
		require.NoError(t, err)
		_, err = New(source.Config{URI: uri})
		assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err), raw)
		assert.ErrorContains(t, err, words)
	}
}
