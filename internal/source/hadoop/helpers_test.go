package hadoop_test

import (
	"bytes"
	"maps"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/hadoop"
)

// blockSize is small, so that the contract's ranges cross blocks.
const blockSize = "1048576"

// build returns a source that can reach nothing but 127.0.0.1.
func build(t *testing.T, raw string, secret source.Secret) (source.Source, error) {
	t.Helper()
	return buildAllowing(t, "127.0.0.1", raw, secret)
}

func configAllowing(t *testing.T, host, raw string, secret source.Secret) source.Config {
	t.Helper()
	network, err := source.NewNetwork(source.Policy{Allow: []string{host}})
	require.NoError(t, err)
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	return source.Config{URI: uri, Secret: secret, Network: network}
}

func buildAllowing(t *testing.T, host, raw string, secret source.Secret) (source.Source, error) {
	t.Helper()
	src, err := schemes.New(configAllowing(t, host, raw, secret))
	if err == nil {
		t.Cleanup(func() { assert.NoError(t, src.Close()) })
	}
	return src, err
}

func pin(t *testing.T, uri string, secret source.Secret) (source.Source, source.Resolution) {
	t.Helper()
	src, err := build(t, uri, secret)
	require.NoError(t, err)
	resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
	require.NoError(t, err)
	return src, resolved
}

func requireFile(t *testing.T, want []byte, uri string, secret source.Secret) source.Resolution {
	t.Helper()
	src, resolved := pin(t, uri, secret)
	got, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], 0, -1)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "%s has other bytes", uri)
	return resolved
}

func assertRefusal(t *testing.T, uri string, secret source.Secret, reason fault.Reason, words string) {
	t.Helper()
	src, err := build(t, uri, secret)
	if err == nil {
		_, err = src.Resolve(t.Context(), sourcetest.KeepAll)
	}
	assert.Equal(t, reason, fault.ReasonOf(err), "%s: %v", uri, err)
	if assert.ErrorContains(t, err, words, uri) && secret.Text("token") != "" {
		assert.NotContains(t, err.Error(), secret.Text("token"))
	}
}

// with sets keys to values, in turn.
func with(secret source.Secret, pairs ...string) source.Secret {
	changed := source.Secret{}
	maps.Copy(changed, secret)
	for pair := range slices.Chunk(pairs, 2) {
		changed[pair[0]] = []byte(pair[1])
	}
	return changed
}

func listen(t *testing.T, host string) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", host+":0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func deadAddress(t *testing.T) string {
	t.Helper()
	listener := listen(t, "127.0.0.1")
	require.NoError(t, listener.Close())
	return listener.Addr().String()
}

// view is a cluster as one scheme sees it, below a directory of that scheme's name.
type view struct {
	*hadoop.Cluster
	scheme string
}

func (v view) path(name string) string { return "/" + v.scheme + "/" + name }

func (v view) uri(name string) string { return v.URI(v.scheme, v.path(name)) }

func (v view) contract(t *testing.T) {
	sourcetest.Run(t, sourcetest.Fixture{
		Put:    func(t *testing.T, name string, data []byte) { v.Put(t, v.path(name), data) },
		Delete: func(t *testing.T, name string) { v.Delete(t, v.path(name)) },
		Source: func(t *testing.T, name string) source.Source {
			src, err := build(t, v.uri(name), v.Secret(t, "alice"))
			require.NoError(t, err)
			return src
		},
		Directories: true,
	})
}

func (v view) permissions(t *testing.T) {
	data, alice, bob := []byte("alice's"), v.Secret(t, "alice"), v.Secret(t, "bob")
	for _, name := range []string{"own/file", "own/open"} {
		v.Put(t, v.path(name), data)
		v.Chown(t, v.path(name), "alice")
	}
	early, public := pin(t, v.uri("own/file"), bob)
	assert.False(t, public.Private)

	v.Chmod(t, v.path("own/file"), 0o600)
	private := requireFile(t, data, v.uri("own/file"), alice)
	assert.True(t, private.Private)
	assertRefusal(t, v.uri("own/file"), bob, fault.AccessDenied, "bob")
	assertRefusal(t, v.uri("own/"), bob, fault.AccessDenied, "own/file")
	_, err := sourcetest.Read(t.Context(), early, public.Blobs[0], 0, -1)
	assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err), "a pin is no permission: %v", err)

	v.AddACL(t, v.path("own/file"), "user:bob:r--")
	assert.True(t, requireFile(t, data, v.uri("own/file"), bob).Private)

	// The mode bits of this file are now those of the one before it, and only its ACL keeps bob out.
	v.Chmod(t, v.path("own/open"), 0o600)
	v.AddACL(t, v.path("own/open"), "user:carol:r--")
	assertRefusal(t, v.uri("own/"), bob, fault.AccessDenied, "own/open")

	v.Put(t, v.path("own/empty"), nil)
	v.Chmod(t, v.path("own/empty"), 0o600)
	assertRefusal(t, v.uri("own/empty"), bob, fault.AccessDenied, "bob")
}
