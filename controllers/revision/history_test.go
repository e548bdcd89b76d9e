package revision

import (
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/registry"
)

// checkAfter checks one item, after a check that found the previous ones.
func checkAfter(t *testing.T, file v1alpha1.File, secret source.Secret, previous ...Item) Item {
	t.Helper()
	requests, err := Parse(&v1alpha1.JobCacheSpec{Files: []v1alpha1.File{file}}, "")
	require.NoError(t, err)
	requests[0].findSameURI(previous)
	resolver := loopbackResolver(t)
	NewAccess(resolver)
	item, _, err := resolver.resolveItem(t.Context(), "team", requests[0], credentials{secret: secret})
	require.NoError(t, err)
	return item
}

func TestACommitChangesAnItemOnlyIfItChangesItsFiles(t *testing.T) {
	for name, file := range map[string]v1alpha1.File{
		"a file":      {Item: v1alpha1.Item{URI: "hf://org/repo/onnx/model.onnx"}},
		"a directory": {Item: v1alpha1.Item{URI: "hf://org/repo/onnx"}},
		"a filter":    {Item: v1alpha1.Item{URI: "hf://org/repo"}, Include: []string{"*.onnx"}},
	} {
		t.Run(name, func(t *testing.T) {
			h := hub.Start(t, hub.Options{})
			commit := func(name, data string) string {
				return h.Commit("org/repo", "main", map[string][]byte{name: []byte(data)})
			}
			commit("onnx/model.onnx", "one")
			first := checkAfter(t, file, h.Secret(""))
			first.DigestKey = "" // An earlier release stored none.

			commit("README.md", "card")
			assert.Equal(t, first, checkAfter(t, file, h.Secret(""), first))

			// New nodes could not fetch from a commit that has gone.
			squashed := h.Squash("org/repo", "main")
			second := checkAfter(t, file, h.Secret(""), first)
			assert.Equal(t, squashed, second.Version)

			changed := commit("onnx/model.onnx", "two")
			third := checkAfter(t, file, h.Secret(""), second)
			assert.Equal(t, changed, third.Version)
			assert.NotEqual(t, second.Key, third.Key)
		})
	}
}

func TestAHubFileIsFoundByItsDigestAtAnyCommit(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	var previous []Item
	at := func(name, data string) Item {
		commit := h.Commit("org/repo", "main", map[string][]byte{name: []byte(data)})
		item := checkAfter(t, v1alpha1.File{Item: v1alpha1.Item{URI: "hf://org/repo@" + commit + "/weights"}}, h.Secret(""), previous...)
		assert.Equal(t, commit, item.Version)
		previous = []Item{item}
		return item
	}
	first, second, third := at("weights", "one"), at("README.md", "card"), at("weights", "two")
	require.NotEmpty(t, first.DigestKey)
	assert.Equal(t, first.DigestKey, second.DigestKey)
	assert.NotEqual(t, first.DigestKey, third.DigestKey)
}

func TestAPushChangesAnItemOnlyIfItChangesItsLayers(t *testing.T) {
	r := registry.Start(t, registry.Options{})
	for _, path := range []string{"", "/weights"} {
		push := func(data, note string) ocispec.Descriptor {
			annotations := map[string]string{ocispec.AnnotationTitle: "weights", "note": note + path}
			return r.PushManifest(t, "model", "v1", r.PushLayer(t, "model", ocispec.MediaTypeImageLayer, []byte(data), annotations))
		}
		file := v1alpha1.File{Item: v1alpha1.Item{URI: "oci://" + r.Address + "/model:v1" + path}}
		original := push("one", "first")
		first := checkAfter(t, file, r.Secret())
		again := push("one", "second")
		assert.Equal(t, first, checkAfter(t, file, r.Secret(), first))

		require.NoError(t, r.Repository(t, "model").Delete(t.Context(), original))
		second := checkAfter(t, file, r.Secret(), first)
		assert.EqualValues(t, again.Digest, second.Version)
		assert.Equal(t, first.Key, second.Key)

		push("two", "second")
		assert.NotEqual(t, first.Key, checkAfter(t, file, r.Secret(), second).Key)
	}
}
