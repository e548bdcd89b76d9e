package oci

import (
	"fmt"
	"maps"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/registry"
)

// build returns a source that can reach nothing but loopback.
func build(t *testing.T, raw string, secret source.Secret) (source.Source, error) {
	t.Helper()
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
	require.NoError(t, err)
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	return New(source.Config{URI: uri, Secret: secret, Network: network})
}

func open(t *testing.T, raw string, secret source.Secret) source.Source {
	t.Helper()
	src, err := build(t, raw, secret)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, src.Close()) })
	return src
}

func resolve(t *testing.T, raw string, secret source.Secret) source.Resolution {
	t.Helper()
	resolved, err := sourcetest.Resolve(t.Context(), open(t, raw, secret), sourcetest.KeepAll)
	require.NoError(t, err)
	return resolved
}

// requireRefusal returns how long the source asks the caller to wait.
func requireRefusal(t *testing.T, raw string, secret source.Secret, reason fault.Reason, words string) time.Duration {
	t.Helper()
	src, err := build(t, raw, secret)
	if err == nil {
		defer src.Close()
		_, err = src.Resolve(t.Context(), sourcetest.KeepAll)
	}
	require.Equal(t, reason, fault.ReasonOf(err), "%s: %v", raw, err)
	require.ErrorContains(t, err, words)
	require.NotContains(t, err.Error(), "hunter2")
	var refusal *fault.Error
	require.ErrorAs(t, err, &refusal)
	return refusal.RetryAfter
}

// with adds keys and values, in turn.
func with(secret source.Secret, pairs ...string) source.Secret {
	changed := source.Secret{}
	maps.Copy(changed, secret)
	for pair := range slices.Chunk(pairs, 2) {
		changed[pair[0]] = []byte(pair[1])
	}
	return changed
}

type realRegistry struct{ *registry.Registry }

func (r realRegistry) uri(rest string) string { return "oci://" + r.Address + "/" + rest }

func (r realRegistry) file(t *testing.T, repo, name string, data []byte) ocispec.Descriptor {
	return r.PushLayer(t, repo, ocispec.MediaTypeImageLayer, data, map[string]string{ocispec.AnnotationTitle: name})
}

func (r realRegistry) tag(t *testing.T, repo, tag, mediaType string, fields map[string]any) ocispec.Descriptor {
	fields["schemaVersion"], fields["mediaType"] = 2, mediaType
	return r.PushJSON(t, repo, tag, mediaType, fields)
}

func TestRegistry(t *testing.T) {
	r := realRegistry{registry.Start(t, registry.Options{})}
	t.Run("contract", r.contract)
	t.Run("references", r.references)
	t.Run("logins", r.logins)
	t.Run("packed layers", r.packedLayers)
	t.Run("indexes and images", r.indexesAndImages)
	t.Run("bad layers", r.badLayers)
}

func (r realRegistry) contract(t *testing.T) {
	layers, stale := map[string]ocispec.Descriptor{}, false
	sourcetest.Run(t, sourcetest.Fixture{
		Put:    func(t *testing.T, path string, data []byte) { layers[path], stale = r.file(t, "all", path, data), true },
		Delete: func(_ *testing.T, path string) { delete(layers, path); stale = true },
		Source: func(t *testing.T, path string) source.Source {
			if stale {
				r.PushManifest(t, "all", "v1", slices.Collect(maps.Values(layers))...)
				stale = false
			}
			return open(t, (&url.URL{Scheme: "oci", Host: r.Address, Path: "/all:v1/" + path}).String(), r.Secret())
		},
		Directories: true,
		Immutable:   true,
	})
}

func (r realRegistry) references(t *testing.T) {
	unnamed := r.PushLayer(t, "team/model", "application/json", []byte("[]"), nil)
	first := r.PushManifest(t, "team/model", "v1", r.file(t, "team/model", "./a", []byte("one")), unnamed).Digest.String()
	second := r.PushManifest(t, "team/model", "latest", r.file(t, "team/model", "a", []byte("two"))).Digest.String()
	for rest, want := range map[string][2]string{
		":v1": {first, "one"}, ":v1/": {first, "one"}, "@" + first: {first, "one"}, ":latest@" + first: {first, "one"},
		"": {second, "two"}, "/": {second, "two"},
	} {
		resolved := resolve(t, r.uri("team/model"+rest), r.Secret())
		assert.Equal(t, want[0], resolved.Version, rest)
		assert.Equal(t, "https://"+r.Address+"/v2/team/model:/", resolved.Origin)
		assert.True(t, resolved.Directory)
		require.Len(t, resolved.Blobs, 1)
		assert.Equal(t, "a", resolved.Blobs[0].Path)
		assert.EqualValues(t, digest.FromString(want[1]), resolved.Blobs[0].Digest)
	}
	requireRefusal(t, r.uri("team/model:v9"), r.Secret(), fault.NotFound, "no v9")
	requireRefusal(t, r.uri("team/other:v1"), r.Secret(), fault.NotFound, "team/other")
}

func (r realRegistry) logins(t *testing.T) {
	r.PushManifest(t, "logins", "v1", r.file(t, "logins", "a", []byte("a")))
	uri := r.uri("logins:v1")
	for _, key := range []string{"password", "token"} {
		assert.Len(t, resolve(t, uri, with(r.Anonymous(), "username", r.Username, key, r.Password+"\n")).Blobs, 1)
	}
	requireRefusal(t, uri, with(r.Anonymous(), "username", r.Username, "password", "hunter2"), fault.AccessDenied, "check the Secret's login")
	requireRefusal(t, uri, with(r.Anonymous(), "token", "hunter2"), fault.AccessDenied, "username")
	requireRefusal(t, uri, with(r.Anonymous(), ".dockerconfigjson", `{"auths":{"other.test":{"username":"a","password":"hunter2"}}}`), fault.AccessDenied, "which has none")
	requireRefusal(t, uri, nil, fault.SourceUnavailable, "ca.crt")

	dead := httptest.NewServer(nil)
	dead.Close()
	requireRefusal(t, "oci://"+dead.Listener.Addr().String()+"/logins:v1", nil, fault.SourceUnavailable, "server is up")
}

func (r realRegistry) packedLayers(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{"plain.tar": {Data: []byte("a")}, "weights/one": {Data: []byte("b")}}))
	r.PushDir(t, "packed", "oras", dir)
	var layers []ocispec.Descriptor
	for name, mediaType := range map[string]string{"raw": "cncf.model.weight.v1.raw", "tar": "cncf.model.weight.config.v1.tar+zstd", "old": "cnai.model.doc.v1.tar"} {
		annotation := "org." + mediaType[:4] + ".model.filepath"
		layers = append(layers, r.PushLayer(t, "packed", "application/vnd."+mediaType, []byte(name), map[string]string{annotation: name}))
	}
	r.PushManifest(t, "packed", "modelpack", layers...)

	packed := func(tag string, keep func(string) bool) map[string]bool {
		resolved, err := sourcetest.Resolve(t.Context(), open(t, r.uri("packed:"+tag), r.Secret()), keep)
		require.NoError(t, err)
		byPath := map[string]bool{}
		for _, blob := range resolved.Blobs {
			byPath[blob.Path] = blob.Unpack
		}
		return byPath
	}
	assert.Equal(t, map[string]bool{"plain.tar": false, "weights": true}, packed("oras", sourcetest.KeepAll))
	assert.Equal(t, map[string]bool{"weights": true}, packed("oras", func(path string) bool { return strings.HasPrefix(path, "weights/") }))
	assert.Equal(t, map[string]bool{"raw": false, "tar": true, "old": true}, packed("modelpack", sourcetest.KeepAll))
	assert.False(t, resolve(t, r.uri("packed:oras/plain.tar"), r.Secret()).Directory)
	requireRefusal(t, r.uri("packed:oras/weights/one"), r.Secret(), fault.InvalidSpec, "packed")
}

func (r realRegistry) indexesAndImages(t *testing.T) {
	var artifacts, images []ocispec.Descriptor
	for i := range 2 {
		artifacts = append(artifacts, r.PushManifest(t, "mixed", "artifact", r.file(t, "mixed", "a", fmt.Append(nil, i))))
		images = append(images, r.tag(t, "mixed", "image", ocispec.MediaTypeImageManifest, map[string]any{
			"config": r.PushLayer(t, "mixed", ocispec.MediaTypeImageConfig, []byte("{}"), nil),
			"layers": []ocispec.Descriptor{r.PushLayer(t, "mixed", ocispec.MediaTypeImageLayerGzip, fmt.Append(nil, i), nil)},
		}))
	}
	attestation := images[0]
	attestation.Annotations = map[string]string{"vnd.docker.reference.type": "attestation-manifest"}
	r.PushIndex(t, "mixed", "one", attestation, artifacts[0])
	r.PushIndex(t, "mixed", "two", artifacts...)
	r.PushIndex(t, "mixed", "platforms", images...)

	assert.EqualValues(t, artifacts[0].Digest, resolve(t, r.uri("mixed:one"), r.Secret()).Version)
	requireRefusal(t, r.uri("mixed:two"), r.Secret(), fault.InvalidSpec, artifacts[1].Digest.String())
	requireRefusal(t, r.uri("mixed:image"), r.Secret(), fault.InvalidSpec, "image volume")
	requireRefusal(t, r.uri("mixed:platforms"), r.Secret(), fault.InvalidSpec, "image volume")
}

func (r realRegistry) badLayers(t *testing.T) {
	for _, name := range []string{"../up", "/etc/passwd", "a/../../up"} {
		r.PushManifest(t, "bad", "name", r.file(t, "bad", name, []byte("x")))
		requireRefusal(t, r.uri("bad:name"), r.Secret(), fault.InvalidSpec, "exclude")
	}
	r.PushManifest(t, "bad", "unnamed")
	requireRefusal(t, r.uri("bad:unnamed"), r.Secret(), fault.NotFound, "no layer with a file name")

	layer := r.file(t, "bad", "gone", []byte("gone"))
	r.PushManifest(t, "bad", "gone", layer)
	blob := resolve(t, r.uri("bad:gone"), r.Secret()).Blobs[0]
	require.NoError(t, r.Repository(t, "bad").Delete(t.Context(), layer))
	requireRefusal(t, r.uri("bad:gone"), r.Secret(), fault.NotFound, "lacks the layer")
	_, err := sourcetest.Read(t.Context(), open(t, r.uri("bad:gone"), r.Secret()), blob, 0, -1)
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "%v", err)
}
