//go:build e2e

package e2e

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/registry"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestModelCarsAndPatternsInsideLayers(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), registry.Start(t, registry.Options{Host: sandbox.Address})
	base := registry.BaseLayer("amd64")
	server.PushImage(t, "model", "olot", "amd64", base,
		registry.OlotLayer("config.json", "config"), registry.OlotLayer("onnx/model.onnx", "weights"))
	server.PushImage(t, "model", "containerfile", "amd64", base,
		registry.ImageLayer{CreatedBy: "COPY . /models", Files: map[string]string{"models/kept": "old", "models/deleted": "x"}},
		registry.ImageLayer{CreatedBy: "RUN ./convert", Files: map[string]string{"models/kept": "new", "models/.wh.deleted": ""}})
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{"data/a.csv": {Data: []byte("rows")}, "data/a.log": {Data: []byte("log")}}))
	server.PushDir(t, "model", "oras", dir)

	secret := w.secret("oci", server.Secret())
	item := func(tag string) v1alpha1.Item {
		return v1alpha1.Item{URI: "oci://" + server.Address + "/model:" + tag, Name: tag, SecretRef: secret}
	}
	w.jobCache("models", v1alpha1.JobCacheSpec{Files: []v1alpha1.File{
		{Item: item("olot")}, {Item: item("containerfile")}, {Item: item("oras"), Exclude: []string{"*.log"}},
	}})
	const want = "containerfile/kept new\nolot/config.json config\nolot/onnx/model.onnx weights\noras/data/a.csv rows\n"
	script := `cd /jobcache; for f in $(find containerfile olot oras -type f | LC_ALL=C sort); do echo "$f $(cat "$f")"; done`
	assert.Equal(t, want, w.run("reader", "models", script))
}

func TestACommitOfOtherFilesFetchesNothing(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), hub.Start(t, hub.Options{Host: sandbox.Address})
	old, current := noise(1, 20*mib), noise(2, mib)
	server.Commit("team/model", "main", map[string][]byte{"weights": old})
	w.jobCache("model", oneFile(v1alpha1.Item{URI: "hf://team/model/weights", SecretRef: w.secret("hf", server.Secret(""))}))
	const script = "sha256sum </jobcache/weights"
	sameNode := sandbox.At("n1")
	assert.Equal(t, sum(old), w.run("first", "model", script, inJob("pinned"), sameNode))

	downloads := server.Counts().CDN
	server.Commit("team/model", "main", map[string][]byte{"README.md": []byte("card")})
	assert.Equal(t, sum(old), w.run("second", "model", script, sameNode))
	assert.Equal(t, downloads, server.Counts().CDN)

	server.Commit("team/model", "main", map[string][]byte{"weights": current})
	assert.Equal(t, sum(current), w.run("third", "model", script, sameNode))
	assert.Equal(t, sum(old), w.run("late", "model", script, inJob("pinned"), sandbox.At("n2")))
}
