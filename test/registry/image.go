package registry

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"maps"
	"path"
	"slices"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"oras.land/oras-go/v2"
)

// Tar packs files, which are given by path.
func Tar(t testing.TB, files map[string]string) []byte {
	t.Helper()
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		require.NoError(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o664, Size: int64(len(files[name]))}))
		_, err := archive.Write([]byte(files[name]))
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return packed.Bytes()
}

// ImageLayer is one step of a container image's build.
type ImageLayer struct {
	// CreatedBy is the step's line in the image's history.
	CreatedBy   string
	Files       map[string]string
	Gzip        bool
	Annotations map[string]string
}

// BaseLayer stands for the image that a build starts from. It differs between architectures.
func BaseLayer(architecture string) ImageLayer {
	return ImageLayer{CreatedBy: "ADD rootfs.tar.gz /", Gzip: true, Files: map[string]string{"bin/sh": architecture}}
}

// OlotLayer is the layer that olot adds for one file. Its title is only the file's base name.
func OlotLayer(name, data string) ImageLayer {
	return ImageLayer{
		CreatedBy: "olot oci_layers_on_top " + path.Base(name),
		Files:     map[string]string{"models/" + name: data},
		Annotations: map[string]string{
			ocispec.AnnotationTitle:          path.Base(name),
			"olot.layer.content.type":        "file",
			"olot.layer.content.inlayerpath": "/models/" + name,
		},
	}
}

// PushImage tags a container image for Linux. The descriptor that it returns has the platform.
func (r *Registry) PushImage(t testing.TB, name, tag, architecture string, layers ...ImageLayer) ocispec.Descriptor {
	t.Helper()
	config := ocispec.Image{
		Platform: ocispec.Platform{OS: "linux", Architecture: architecture},
		RootFS:   ocispec.RootFS{Type: "layers"},
	}
	manifest := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest}
	for _, layer := range layers {
		data, mediaType := Tar(t, layer.Files), ocispec.MediaTypeImageLayer
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest.FromBytes(data))
		config.History = append(config.History, ocispec.History{CreatedBy: layer.CreatedBy})
		if layer.Gzip {
			var compressed bytes.Buffer
			compressor := gzip.NewWriter(&compressed)
			_, err := compressor.Write(data)
			require.NoError(t, err)
			require.NoError(t, compressor.Close())
			data, mediaType = compressed.Bytes(), ocispec.MediaTypeImageLayerGzip
		}
		manifest.Layers = append(manifest.Layers, r.PushLayer(t, name, mediaType, data, layer.Annotations))
	}
	configText, err := json.Marshal(config)
	require.NoError(t, err)
	manifest.Config = r.PushLayer(t, name, ocispec.MediaTypeImageConfig, configText, nil)
	pushed := r.PushJSON(t, name, tag, manifest.MediaType, manifest)
	pushed.Platform = &config.Platform
	return pushed
}

// PushIndex tags an index of manifests that have been pushed.
func (r *Registry) PushIndex(t testing.TB, name, tag string, children ...ocispec.Descriptor) ocispec.Descriptor {
	t.Helper()
	index := ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex, Manifests: children}
	return r.PushJSON(t, name, tag, index.MediaType, index)
}

// PushJSON tags a manifest of any kind.
func (r *Registry) PushJSON(t testing.TB, name, tag, mediaType string, manifest any) ocispec.Descriptor {
	t.Helper()
	text, err := json.Marshal(manifest)
	require.NoError(t, err)
	pushed, err := oras.TagBytes(t.Context(), r.Repository(t, name), mediaType, text, tag)
	require.NoError(t, err)
	return pushed
}
