package manifest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/need"
)

// bytesRead is how much this process has read so far.
func bytesRead(t *testing.T) (total int64) {
	counts, err := os.ReadFile("/proc/self/io")
	require.NoError(t, err)
	_, err = fmt.Sscanf(string(counts), "rchar: %d", &total)
	require.NoError(t, err)
	return total
}

func TestHolesAreHashedWithoutBeingRead(t *testing.T) {
	const size, middle = 64<<30 + 5, 1000
	data, meta := t.TempDir()+"/data", t.TempDir()
	file, err := os.Create(data)
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt(large, middle*blob.PieceSize)
	require.NoError(t, err)
	require.NoError(t, file.Truncate(size))
	if hole, _ := file.Seek(0, unix.SEEK_HOLE); hole != 0 {
		need.Missing(t, "a filesystem that says where holes are")
	}

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	before := bytesRead(t)
	digest, err := Write(ctx, filepath.Join(meta, File), Tree{Path: data}, content.Archive, meta)
	require.NoError(t, err)
	assert.Less(t, bytesRead(t)-before, int64(8*blob.PieceSize))

	dense, err := blob.HashAll(ctx, strings.NewReader(string(make([]byte, blob.PieceSize))+string(large)))
	require.NoError(t, err)
	for member, err := range Read(meta) {
		require.NoError(t, err)
		assert.EqualValues(t, size, member.Size)
		require.Len(t, member.Pieces, blob.PieceCount(size))
		assert.Equal(t, dense.Pieces[:3], member.Pieces[middle-1:middle+2])
	}

	_, err = file.WriteAt([]byte{1}, 7*blob.PieceSize)
	require.NoError(t, err)
	damaged, err := Check(ctx, Tree{Path: data}, meta, digest)
	require.NoError(t, err)
	require.Len(t, damaged, 1)
	assert.Equal(t, []int{7}, damaged[0].Bad)
}

func TestAFileWithSeveralNamesIsCheckedOnce(t *testing.T) {
	e, before := newEntry(t), bytesRead(t)
	_, err := Check(t.Context(), e.Tree, e.meta, e.digest)
	require.NoError(t, err)
	assert.Less(t, bytesRead(t)-before, int64(2*len(large)))
}

// Another node wrote it, and its sizes decide how much room is reserved.
func TestAManifestWhoseSizesDoNotFitItsPiecesIsRefused(t *testing.T) {
	for _, size := range []int64{-1 << 40, -1, 1, 1<<63 - 1} {
		meta := t.TempDir()
		text := fmt.Sprintf("{\"version\":1,\"pieceSize\":%d}\n{\"type\":\"file\",\"size\":%d}\n", blob.PieceSize, size)
		require.NoError(t, os.WriteFile(filepath.Join(meta, File), []byte(text), 0o600))
		_, err := Load(meta)
		assert.ErrorIs(t, err, ErrMismatch, size)
	}
}
