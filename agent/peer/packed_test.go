package peer_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADamagedPackedArchiveIsDroppedAndItsEntryStays(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"a": noise(27, mib)}
	entry, n := w.archive(w.tar(members, "a")), w.node(scrubbing)
	path := n.get(entry)
	stored, _ := n.Store.Files(entry.Key)
	packed, err := filepath.Glob(stored.PackedDir + "/*")
	require.NoError(t, err)
	require.Len(t, packed, 1)

	w.rot(packed[0], 1000)
	w.until("the packed archive to be dropped", func() bool {
		stored, serving := n.Store.Files(entry.Key)
		return serving && stored.PackedDir == ""
	})
	assert.Equal(t, path, n.get(entry))
	w.requireTree(path, members)
	assert.Empty(t, w.broker.Damage())
}
