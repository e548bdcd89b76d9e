package registry

import (
	"os"
	"path/filepath"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"oras.land/oras-go/v2"
	"oras.land/oras-go/v2/content/file"
	"oras.land/oras-go/v2/registry/remote"
	"oras.land/oras-go/v2/registry/remote/auth"
)

// Repository is a client that may push to name.
func (r *Registry) Repository(t testing.TB, name string) *remote.Repository {
	t.Helper()
	repo, err := remote.NewRepository(r.Address + "/" + name)
	require.NoError(t, err)
	repo.PlainHTTP = r.CA == nil
	repo.Client = &auth.Client{
		Client:     r.client,
		Cache:      auth.NewCache(),
		Credential: auth.StaticCredential(r.Address, auth.Credential{Username: r.Username, Password: r.Password}),
	}
	return repo
}

// PushLayer uploads a layer, and returns its descriptor with annotations.
func (r *Registry) PushLayer(t testing.TB, name, mediaType string, data []byte, annotations map[string]string) ocispec.Descriptor {
	t.Helper()
	layer, err := oras.PushBytes(t.Context(), r.Repository(t, name), mediaType, data)
	require.NoError(t, err)
	layer.Annotations = annotations
	return layer
}

// PushManifest tags an artifact of layers that have been pushed.
func (r *Registry) PushManifest(t testing.TB, name, tag string, layers ...ocispec.Descriptor) ocispec.Descriptor {
	t.Helper()
	repo := r.Repository(t, name)
	manifest, err := oras.PackManifest(t.Context(), repo, oras.PackManifestVersion1_1,
		"application/vnd.unknown.artifact.v1", oras.PackManifestOptions{Layers: layers})
	require.NoError(t, err)
	require.NoError(t, repo.Tag(t.Context(), manifest, tag))
	return manifest
}

// PushDir does what `oras push name:tag *` does in dir: each file is a layer, and each directory a packed one.
func (r *Registry) PushDir(t testing.TB, name, tag, dir string) ocispec.Descriptor {
	t.Helper()
	store, err := file.New(dir)
	require.NoError(t, err)
	defer store.Close()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	var layers []ocispec.Descriptor
	for _, entry := range entries {
		layer, err := store.Add(t.Context(), entry.Name(), "", filepath.Join(dir, entry.Name()))
		require.NoError(t, err)
		require.NoError(t, oras.CopyGraph(t.Context(), store, r.Repository(t, name), layer, oras.DefaultCopyGraphOptions))
		layers = append(layers, layer)
	}
	return r.PushManifest(t, name, tag, layers...)
}
