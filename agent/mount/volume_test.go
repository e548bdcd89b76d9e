package mount

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/need"
)

var cachedFiles = []string{"run.sh", "tree/conf/config.ini"}

// twoVolumes mounts a file and a directory for two pods.
func twoVolumes(t *testing.T) (first, second string) {
	need.Root(t)
	if Supported() != nil {
		need.Missing(t, "the right to mount")
	}
	cache := t.TempDir()
	require.NoError(t, os.MkdirAll(cache+"/tree/conf", content.DirectoryMode))
	for _, name := range cachedFiles {
		require.NoError(t, os.WriteFile(filepath.Join(cache, name), []byte("cached\n"), content.FileMode))
	}
	attach := func() string {
		view, target := t.TempDir(), filepath.Join(t.TempDir(), "mount")
		require.NoError(t, Attach(view, []Entry{{"run.sh", cache + "/run.sh"}, {"tree", cache + "/tree"}}, target))
		t.Cleanup(func() { assert.NoError(t, Detach(target)) })
		return target
	}
	return attach(), attach()
}

func TestVolumeIsReadOnlyAndItsCopyIsNot(t *testing.T) {
	volume, _ := twoVolumes(t)
	for _, name := range append(cachedFiles, "new", "tree/new") {
		assert.ErrorIs(t, os.WriteFile(filepath.Join(volume, name), nil, 0o644), unix.EROFS, name)
	}

	const user = 54321
	home := t.TempDir()
	require.NoError(t, os.Chown(home, user, user))
	require.NoError(t, os.Chmod(filepath.Dir(home), 0o755))
	edit := exec.Command("sh", "-ec", `cp -r "$0" copy; cd copy; echo >>run.sh; echo >>tree/conf/config.ini; touch tree/new`, volume)
	edit.Dir, edit.SysProcAttr = home, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
	said, err := edit.CombinedOutput()
	require.NoError(t, err, "%s", said)
}

// docs/limits.md describes this limit and its remedies.
func TestLocksAreSharedBetweenVolumes(t *testing.T) {
	lock := func(path string, how int) error {
		file, err := os.Open(path)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, file.Close()) })
		return unix.Flock(int(file.Fd()), how|unix.LOCK_NB)
	}
	first, second := twoVolumes(t)
	for _, name := range cachedFiles {
		require.NoError(t, lock(filepath.Join(first, name), unix.LOCK_EX))
		assert.ErrorIs(t, lock(filepath.Join(second, name), unix.LOCK_EX), unix.EWOULDBLOCK, name)

		data, err := os.ReadFile(filepath.Join(second, name))
		require.NoError(t, err, "a lock does not stop a read")
		own := filepath.Join(t.TempDir(), "copy")
		require.NoError(t, os.WriteFile(own, data, 0o755))
		assert.NoError(t, lock(own, unix.LOCK_EX), "a copy has a lock of its own")
	}
}
