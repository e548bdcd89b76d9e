package staging

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// exact is a store that reads as an S3 client does: exactly the stated size, and never on to io.EOF.
type exact struct{ store }

func (exact) has(context.Context, string, int64) (bool, error) { return false, nil }

func (exact) put(_ context.Context, _ string, data io.Reader, size int64) error {
	_, err := io.ReadFull(data, make([]byte, size))
	return err
}

func TestAFileThatChangesAfterItsHashIsNotUploaded(t *testing.T) {
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, []byte("before"), 0o600))
	local, err := Read(t.Context(), name)
	require.NoError(t, err)
	for now, want := range map[string]error{"before": nil, "BEFORE": errChanged, "bef": errChanged} {
		require.NoError(t, os.WriteFile(name, []byte(now), 0o600))
		_, err := local.upload(t.Context(), exact{}, local.files[0])
		assert.ErrorIs(t, err, want, now)
	}
}

func TestAFoldersHashCoversItsNamesAndBytes(t *testing.T) {
	hash := func(name, data string) string {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(data), 0o600))
		local, err := Read(t.Context(), dir)
		require.NoError(t, err)
		return local.Hash
	}
	assert.Equal(t, "d5824e63d062c6d72abd187264413e0564a901132a72a7f25bbc010fa6929ff8", hash("a", "one"), "a new hash would have every folder uploaded again")
	assert.NotEqual(t, hash("a", "one"), hash("b", "one"))
	assert.NotEqual(t, hash("a", "one"), hash("a", "two"))
}
