package hub

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
)

// This keeps the stand-in honest.
func TestTheHubsOwnClientCanDownload(t *testing.T) {
	need.Program(t, "hf")
	files := map[string][]byte{"config.json": []byte("{}"), "sub/weights 1.bin": bytes.Repeat([]byte("w"), LargeFile)}
	h, dir := Start(t, Options{PageSize: 1}), t.TempDir()
	h.Commit("team/model", "main", files)
	h.Restrict("team/model", Access{Private: true, Token: "hf_team"})
	require.NoError(t, Download(dir, h.Secret("hf_team"), "team/model"))
	for name, want := range files {
		got, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		assert.Equal(t, want, got, name)
	}
}
