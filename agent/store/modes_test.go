package store

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
)

func TestEntriesWithTheOldFileModeAreUpgradedInPlace(t *testing.T) {
	n := newNode(t, 10*mib)
	items := []content.Item{file("file", kib), itemOf(content.Archive, "tree", kib), itemOf(content.Directory, "half", kib)}
	running := n.get(holdOf("running", items...)).Entries
	// Only one file of the last entry has the old mode, as after a crash in the middle of its upgrade.
	paths := []string{running[0].Path, running[1].Path + "/a", running[1].Path + "/sub/b", running[2].Path + "/sub/b"}
	before := map[string]fs.FileInfo{}
	for _, path := range paths {
		require.NoError(t, os.Chmod(path, 0o555))
		info, err := os.Stat(path)
		require.NoError(t, err)
		before[path] = info
	}

	for _, id := range []string{"after the upgrade", "after another restart"} {
		n.restart()
		n.get(holdOf(id, items...))
		assert.EqualValues(t, len(items), n.fetches.Load(), "nothing is fetched again")
		for path, old := range before {
			info, err := os.Stat(path)
			require.NoError(t, err)
			assert.Equal(t, fs.FileMode(0o755), info.Mode(), path)
			assert.Equal(t, old.ModTime(), info.ModTime(), path)
			assert.True(t, os.SameFile(old, info), "the running pod keeps its file %s", path)
		}
	}
}

func TestUpgradeOfModesFollowsNoLink(t *testing.T) {
	outside, entry := filepath.Join(t.TempDir(), "file"), t.TempDir()
	require.NoError(t, os.Mkdir(entry+"/data", 0o755))
	require.NoError(t, os.WriteFile(outside, nil, 0o555))
	require.NoError(t, os.Symlink(outside, entry+"/data/file"))
	require.NoError(t, os.Symlink(filepath.Dir(outside), entry+"/data/directory"))

	_, err := survey(t.Context(), entry)
	require.NoError(t, err)
	info, err := os.Stat(outside)
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o555), info.Mode())
}
