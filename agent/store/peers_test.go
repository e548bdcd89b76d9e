package store

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
)

// writePacked fills an entry from peers, and leaves 1 MiB of packed bytes.
func (n *node) writePacked(ctx context.Context, entry content.Entry, staging *Staging) error {
	staging.FetchedFromPeer(2 * entry.Size)
	return errors.Join(
		staging.Reserve(entry.Size+mib), os.Mkdir(staging.PackedDir(), 0o700),
		os.WriteFile(filepath.Join(staging.PackedDir(), "spool"), make([]byte, mib), 0o600), n.write(ctx, entry, staging),
	)
}

func TestPackedBytesGoFirstThoughTheirEntryIsInUse(t *testing.T) {
	for _, prefetched := range []bool{false, true} {
		n := newNode(t, 4*mib)
		unused, env := file("unused", mib), file("env", mib)
		n.cache(unused)
		if prefetched {
			require.NoError(t, n.prefetch(env, n.writePacked))
		} else {
			_, err := n.try(holdOf("pod", env), n.writePacked)
			require.NoError(t, err)
		}
		n.requireAccounted()
		n.restart()
		n.requireAccounted()
		require.True(t, n.shot(env).FromPeers)
		require.GreaterOrEqual(t, n.shot(env).PackedBytes, mib)
		whole, _ := n.Files(env.Key)
		require.FileExists(t, filepath.Join(whole.PackedDir, "spool"))

		n.get(holdOf("another", file("new", mib+mib/2)))
		n.requireAccounted()
		require.Empty(t, n.list(packedDir))
		require.True(t, n.has(unused))
		require.Equal(t, Ready, n.shot(env).State)
		require.Equal(t, prefetched, n.shot(env).Prefetched)
		require.Zero(t, n.shot(env).PackedBytes)
	}
}

func TestPackedBytesGoWithTheirEntry(t *testing.T) {
	n := newNode(t, 8*mib)
	expiring, lost := file("expiring", mib), file("lost", mib)
	lease, err := n.try(holdOf("pod", expiring, lost), n.writePacked)
	require.NoError(t, err)
	require.NoError(t, n.Release("pod"))
	require.NoError(t, n.Close())
	require.NoError(t, os.RemoveAll(filepath.Dir(lease.Entries[1].Path)))
	n.open()
	n.requireAccounted()
	require.Len(t, n.list(packedDir), 1)

	n.pass(2 * time.Hour)
	n.requireAccounted()
	require.Empty(t, n.list(packedDir))
}
