package oci

import (
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/registry"
)

// The trees that come of these listings are checked in agent/fill.
func TestWhichLayersAreListed(t *testing.T) {
	r := realRegistry{registry.Start(t, registry.Options{})}
	listed := func(t *testing.T, tag string, include, exclude []string) map[string]content.Blob {
		network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
		require.NoError(t, err)
		uri, _, err := source.ParseURI(r.uri("m:"+tag), "")
		require.NoError(t, err)
		filter, err := pathfilter.New(include, exclude)
		require.NoError(t, err)
		src, err := New(source.Config{URI: uri, Secret: r.Secret(), Network: network, Filter: filter})
		require.NoError(t, err)
		defer src.Close()
		resolved, err := sourcetest.Resolve(t.Context(), src, filter.Keeps)
		require.NoError(t, err)
		byPath := map[string]content.Blob{}
		for _, blob := range resolved.Blobs {
			byPath[blob.Path] = blob
		}
		return byPath
	}

	t.Run("a layer of which nothing is wanted is not fetched", func(t *testing.T) {
		r.PushImage(t, "m", "olot", "amd64", registry.OlotLayer("config.json", "c"), registry.OlotLayer("weights", "w"))
		blobs := listed(t, "olot", []string{"*.json"}, nil)
		require.Len(t, blobs, 1)
		assert.True(t, blobs["config.json"].Unpack)
	})

	t.Run("a layer that is wanted whole is listed as with no patterns", func(t *testing.T) {
		layer := func(name, member string) ocispec.Descriptor {
			packed := registry.Tar(t, map[string]string{member: "x"})
			return r.PushLayer(t, "m", "application/vnd.cncf.model.weight.v1.tar", packed, map[string]string{"org.cncf.model.filepath": name})
		}
		r.PushManifest(t, "m", "pack", layer("a.json", "a.json"), layer("w.bin", "w.bin"), layer("src", "src/a"))
		all := listed(t, "pack", nil, nil)
		assert.Equal(t, map[string]content.Blob{"a.json": all["a.json"]}, listed(t, "pack", []string{"*.json"}, []string{"/src"}))
		assert.Equal(t, map[string]content.Blob{"src": all["src"]}, listed(t, "pack", []string{"src/"}, nil))
	})

	t.Run("an artifact that poses as an image keeps its files", func(t *testing.T) {
		archive := registry.Tar(t, map[string]string{"models/w": "w"})
		r.tag(t, "m", "posing", ocispec.MediaTypeImageManifest, map[string]any{
			"config": r.PushLayer(t, "m", ocispec.MediaTypeImageConfig, []byte("{}"), nil),
			"layers": []ocispec.Descriptor{r.file(t, "m", "env.tar", archive), r.file(t, "m", "notes", []byte("plain"))},
		})
		blobs := listed(t, "posing", nil, nil)
		require.Len(t, blobs, 2)
		assert.False(t, blobs["env.tar"].Unpack || blobs["notes"].Unpack)
	})

	t.Run("refusals", func(t *testing.T) {
		amd := r.PushImage(t, "m", "amd", "amd64", registry.OlotLayer("engine", "amd"))
		arm := r.PushImage(t, "m", "arm", "arm64", registry.OlotLayer("engine", "arm"))
		r.PushIndex(t, "m", "differ", amd, arm)
		requireRefusal(t, r.uri("m:differ"), r.Secret(), fault.InvalidSpec, "linux/arm64 is @"+arm.Digest.String())
		requireRefusal(t, r.uri("m:amd/engine"), r.Secret(), fault.InvalidSpec, "include")

		r.PushImage(t, "m", "app", "amd64", registry.BaseLayer("amd64"), registry.ImageLayer{CreatedBy: "COPY models /app/models"})
		requireRefusal(t, r.uri("m:app"), r.Secret(), fault.InvalidSpec, "image volume")

		unnamed := r.PushLayer(t, "m", "application/vnd.cncf.model.weight.v1.raw", []byte("w"), nil)
		r.PushManifest(t, "m", "unnamed", r.file(t, "m", "README", []byte("r")), unnamed)
		requireRefusal(t, r.uri("m:unnamed"), r.Secret(), fault.InvalidSpec, "org.cncf.model.filepath")
	})
}
