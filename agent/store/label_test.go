package store

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
)

// `make test-vm` tests the label's effect. Without SELinux, root may store any label.
func TestRelabelReachesTheLongestPathAndFollowsNoLink(t *testing.T) {
	need.Root(t)
	cache, outside := t.TempDir(), t.TempDir()
	root, err := os.OpenRoot(cache)
	require.NoError(t, err)
	defer root.Close()
	require.NoError(t, root.MkdirAll(longPath, 0o755))
	require.NoError(t, root.Symlink(outside, "link"))
	deepest, err := root.Open(longPath)
	require.NoError(t, err)
	defer deepest.Close()
	before := labelOf(outside)

	require.NoError(t, relabel(t.Context(), cache, sharedLabel, entryDepth))
	for _, path := range []string{cache, filepath.Join(cache, "link"), fmt.Sprintf("/proc/self/fd/%d/.", deepest.Fd())} {
		assert.Equal(t, sharedLabel, labelOf(path), path)
	}
	assert.Equal(t, before, labelOf(outside))
}
