package sourcetest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/source"
)

// Open makes a source that can reach only loopback, and is closed when the test ends.
func Open(t *testing.T, newSource func(source.Config) (source.Source, error), uri string, secret source.Secret) (source.Source, error) {
	t.Helper()
	parsed, _, err := source.ParseURI(uri, "")
	require.NoError(t, err)
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
	require.NoError(t, err)
	src, err := newSource(source.Config{URI: parsed, Secret: secret, Network: network})
	if err == nil {
		t.Cleanup(func() { _ = src.Close() })
	}
	return src, err
}

// MustOpen is Open for a URI and a Secret that are valid.
func MustOpen(t *testing.T, newSource func(source.Config) (source.Source, error), uri string, secret source.Secret) source.Source {
	t.Helper()
	src, err := Open(t, newSource, uri, secret)
	require.NoError(t, err)
	return src
}

// Fetch resolves a source, and returns the text of its files by their paths. A lone file has the empty path.
func Fetch(t *testing.T, src source.Source) (map[string]string, error) {
	resolved, err := Resolve(t.Context(), src, KeepAll)
	files := map[string]string{}
	for i := 0; err == nil && i < len(resolved.Blobs); i++ {
		var data []byte
		data, err = Read(t.Context(), src, resolved.Blobs[i], 0, -1)
		files[resolved.Blobs[i].Path] = string(data)
	}
	return files, err
}

// MustFetch is Fetch for a source that can be read.
func MustFetch(t *testing.T, src source.Source) map[string]string {
	t.Helper()
	files, err := Fetch(t, src)
	require.NoError(t, err)
	return files
}
