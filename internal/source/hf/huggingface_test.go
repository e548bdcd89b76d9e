package hf

import (
	"encoding/binary"
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/need"
)

// This is the one test that leaves the machine. It reads a few kilobytes of a public model.
func TestHuggingFace(t *testing.T) {
	if testing.Short() {
		t.Skip("this test reaches huggingface.co")
	}
	const repo = "hf://sentence-transformers/all-MiniLM-L6-v2"
	open := func(uri string) source.Source { return openWith(t, source.Policy{}, uri, nil) }
	small, err := sourcetest.Resolve(t.Context(), open(repo), func(path string) bool { return strings.HasSuffix(path, "config.json") })
	if fault.ReasonOf(err) == fault.SourceUnavailable {
		need.Missing(t, "huggingface.co: "+err.Error())
	}
	require.NoError(t, err)
	require.NotEmpty(t, small.Blobs)
	for _, blob := range small.Blobs {
		requireDigest(t, open(repo), blob)
	}

	pinned := repo + "@" + small.Version
	for _, uri := range []string{pinned + "/1_Pooling", pinned + "/config.json"} {
		requireDigest(t, open(uri), resolve(t, open(uri)).Blobs[0])
	}
	_, err = open(pinned+"/missing.json").Resolve(t.Context(), sourcetest.KeepAll)
	assert.Equal(t, fault.NotFound, fault.ReasonOf(err), "%v", err)

	// A safetensors file starts with the length of its JSON header.
	src := open(pinned + "/model.safetensors")
	blob := resolve(t, src).Blobs[0]
	assert.Regexp(t, `^sha256:`, blob.Digest)
	length, err := sourcetest.Read(t.Context(), src, blob, 0, 8)
	require.NoError(t, err)
	header, err := sourcetest.Read(t.Context(), src, blob, 8, int64(binary.LittleEndian.Uint64(length)))
	require.NoError(t, err)
	assert.True(t, json.Valid(header))
}
