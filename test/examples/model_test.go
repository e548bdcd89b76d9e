//go:build examples

package examples

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestModel(t *testing.T) {
	u := newUser(t, map[string]string{"pod-security.kubernetes.io/enforce": "restricted"})
	files, mirror := u.Origin(t), hub.Start(t, hub.Options{Host: sandbox.Address})
	mirror.CommitDir(t, hub.Model, input(t, "all-MiniLM-L6-v2"))
	files.PutFile("embed-env.tar.gz", input(t, "embed-env.tar.gz"))
	dir := u.checkOut("model", map[string]string{
		"https://huggingface.co": mirror.URL, "https://files.example.org/": files.URL("/"), "debian:stable-slim": image,
	})

	u.kubectl("apply", "-k", dir)
	u.kubectl("wait", "--for", "condition=Prefetched", "jc/embed", "--timeout", "5m")
	u.kubectl("rollout", "status", "deployment/embed", "--timeout", "5m")
	u.checkEmbeddings()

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
