package ondemand_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/fusemount"
	"github.com/jobcache/jobcache/test/need"
)

const firstMappedID = 100_000

// idMapped mounts an item's volume again as a runtime does for a pod with hostUsers: false, and returns the item there.
func idMapped(t *testing.T, item string) (string, error) {
	ids := []syscall.SysProcIDMap{{HostID: firstMappedID, Size: 1 << 16}}
	holder := exec.Command(need.Program(t, "sleep"), "infinity")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids}
	require.NoError(t, holder.Start())
	defer func() { _, _ = holder.Process.Kill(), holder.Wait() }()
	users, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.Process.Pid))
	require.NoError(t, err)
	defer users.Close()

	tree, err := unix.OpenTree(unix.AT_FDCWD, filepath.Dir(item), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	require.NoError(t, err)
	defer unix.Close(tree)
	mapping := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(users.Fd())}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, mapping); err != nil {
		return "", err
	}
	target := t.TempDir()
	require.NoError(t, unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(target, unix.MNT_DETACH)) })
	return filepath.Join(target, filepath.Base(item)), nil
}

func TestAVolumeCanBeIDMappedWhereTheAgentSaysSo(t *testing.T) {
	for policy, serve := range map[string]func(*node) []byte{
		"OnDemand": func(n *node) []byte { return n.serve(3 * mib) },
		"Streaming": func(n *node) []byte {
			defer n.origin.SetRate(20 * mib)
			return n.stream(20*mib, nil)
		},
	} {
		t.Run(policy, func(t *testing.T) {
			n := newNode(t)
			data := serve(n)
			path := n.publish("pod", "table")
			require.True(t, isFUSE(t, path))
			mapped, err := idMapped(t, path)
			require.Equal(t, fusemount.IDMappable(), err == nil, "%v", err)
			if err != nil {
				return
			}
			n.requireOutput(n.startReader(mapped), data)
			var stat unix.Stat_t
			require.NoError(t, unix.Stat(mapped, &stat))
			assert.EqualValues(t, firstMappedID, stat.Uid)
		})
	}
}
