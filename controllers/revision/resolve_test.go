package revision

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/addresses"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/registry"
)

func loopbackResolver(t *testing.T) *Resolver {
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
	require.NoError(t, err)
	everywhere, err := addresses.Snapshot(t.Context(), nil, []string{addresses.AllNamespaces})
	require.NoError(t, err)
	return &Resolver{Network: network, Addresses: everywhere}
}

func resolveURI(t *testing.T, uri string, archive bool, secret source.Secret) (Item, []byte, error) {
	requests, err := Parse(specOf(v1alpha1.Item{URI: uri}), "")
	require.NoError(t, err)
	request := requests[0]
	request.Archive = archive
	resolver := loopbackResolver(t)
	found, err := resolver.resolveSource(t.Context(), request.location, source.Config{URI: request.URI, Secret: secret, Network: resolver.Network})
	require.NoError(t, err)
	return request.newItem("team", found)
}

// push makes env:v1 an artifact of those files, each holding its own path.
func push(t *testing.T, r *registry.Registry, names ...string) (uri string) {
	dir, files := t.TempDir(), fstest.MapFS{}
	for _, name := range names {
		files[name] = &fstest.MapFile{Data: []byte(name)}
	}
	require.NoError(t, os.CopyFS(dir, files))
	r.PushDir(t, "env", "v1", dir)
	return "oci://" + r.Address + "/env:v1"
}

func TestAnArtifactOfOneFileIsThatArchive(t *testing.T) {
	r := registry.Start(t, registry.Options{})
	uri := push(t, r, "env.tar.gz")
	whole, _, err := resolveURI(t, uri, true, r.Secret())
	require.NoError(t, err)
	named, _, err := resolveURI(t, uri+"/env.tar.gz", true, r.Secret())
	require.NoError(t, err)
	assert.Equal(t, content.Archive, whole.Kind)
	assert.Equal(t, named.Blob, whole.Blob)

	for _, names := range [][]string{{"a.tar", "b.tar"}, {"packed/a.tar"}} {
		_, _, err = resolveURI(t, push(t, r, names...), true, r.Secret())
		assert.ErrorContains(t, err, "add /<path> to the URI", names)
	}
}

func TestAForgottenListingIsThatOfThePinnedCommitOrDigest(t *testing.T) {
	h, r := hub.Start(t, hub.Options{}), registry.Start(t, registry.Options{})
	for _, c := range []struct {
		secret  source.Secret
		publish func(name string) (uri string)
	}{
		{r.Secret(), func(name string) string { return push(t, r, name) }},
		{h.Secret(""), func(name string) string {
			h.Commit("org/repo", "main", map[string][]byte{name: []byte(name)})
			return "hf://org/repo"
		}},
	} {
		item, packed, err := resolveURI(t, c.publish("old"), false, c.secret)
		require.NoError(t, err)
		c.publish("new")
		again, err := NewAccess(loopbackResolver(t)).relist(t.Context(), &Record{}, &item, credentials{secret: c.secret})
		require.NoError(t, err, item.URI)
		assert.Equal(t, packed, again)
	}
}
