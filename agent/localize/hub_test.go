package localize

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
)

func TestTheHubCacheLeadsToEachItem(t *testing.T) {
	view := t.TempDir()
	require.NoError(t, os.CopyFS(view, fstest.MapFS{
		"whole/config.json": {Data: []byte("whole")}, "config": {Data: []byte("config")}, "weights/a": {Data: []byte("weights")},
		"tagged/config.json": {Data: []byte("tagged")}, "again": {Data: []byte("whole")}, "whole/model": {Data: []byte("model")},
	}))
	one, two := strings.Repeat("1", 40), strings.Repeat("2", 40)
	item := func(name, repository, ref, commit, path string) content.Item {
		return content.Item{Name: name, Hub: content.HubPlace{Repository: repository, Ref: ref, Commit: commit, Path: path}}
	}
	items := []content.Item{
		{Name: "not from the Hub"},
		item("tagged", "models--a--whole", "v1", two, ""), item("again", "models--a--whole", "v2", one, "config.json"),
		item("whole", "models--a--whole", "main", one, ""),
		item("config", "models--a--parts", "refs/pr/1", one, "config.json"), item("weights", "models--a--parts", "refs/pr/1", two, "onnx/fp16"),
	}
	for range 2 {
		require.NoError(t, writeHubCache(view, items))
	}
	// find does what the library does offline.
	find := func(repository, revision, name string) string {
		dir := filepath.Join(view, ".huggingface", repository)
		if commit, err := os.ReadFile(filepath.Join(dir, "refs", revision)); err == nil {
			revision = string(commit)
		}
		data, _ := os.ReadFile(filepath.Join(dir, "snapshots", revision, name))
		return string(data)
	}
	assert.Equal(t, "whole", find("models--a--whole", "main", "config.json"))
	assert.Equal(t, "whole", find("models--a--whole", one, "config.json"))
	assert.Equal(t, "model", find("models--a--whole", "main", "model"), "a part at the same commit does not hide it")
	assert.Equal(t, "tagged", find("models--a--whole", "v1", "config.json"))
	for _, revision := range []string{"main", "refs/pr/1"} {
		assert.Equal(t, "config", find("models--a--parts", revision, "config.json"))
		assert.Equal(t, "weights", find("models--a--parts", revision, "onnx/fp16/a"))
	}
	assert.Empty(t, find("models--a--parts", one, "onnx/fp16/a"), "that commit may have had other weights")
}
