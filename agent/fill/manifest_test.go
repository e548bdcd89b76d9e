package fill

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

// Otherwise the unchanged files of a directory that changes more often than it is checked would never be checked.
func TestANewVersionIsDueForACheckWhenTheFilesThatItLinksAre(t *testing.T) {
	first, longAgo := newStage(t), time.Unix(1e9, 0)
	newBucket(t).put(files{"a": "1"}).requireFills(first, files{"a": "1"}, "a")
	require.NoError(t, os.Chtimes(filepath.Join(first.MetaDir(), manifest.File), time.Time{}, longAgo))
	for data, links := range map[string]bool{"1": true, "2": false} {
		next := newStage(t)
		next.predecessor = first
		require.NoError(t, newBucket(t).put(files{"a": data}).fill(t.Context(), next))
		info, err := os.Stat(filepath.Join(next.MetaDir(), manifest.File))
		require.NoError(t, err)
		assert.Equal(t, links, info.ModTime().Equal(longAgo))
	}
}

func TestTheHashesOfASparseFileNeedRoom(t *testing.T) {
	need.Program(t, "tar")
	pack := exec.Command("sh", "-c", "truncate -s 1T f && tar cSf - f")
	pack.Dir = t.TempDir()
	archive, err := pack.Output()
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	s := newStage(t)
	s.capacity = 8 << 20
	requireFault(t, newSite(t, nil).publish(t, archive).fill(ctx, s, anArchive), fault.TooLarge, "capacity")
}

func TestHashesFromUnpackingAreThoseOfTheFilesOnDisk(t *testing.T) {
	need.Program(t, "tar")
	pack := exec.Command("sh", "-ec", `
		: >empty; echo 1 >small; head -c 4M /dev/urandom >piece; head -c 9000000 /dev/urandom >pieces
		truncate -s 5M holes; echo 2 >>holes; truncate -s 9M holes
		echo old >replaced; ln replaced link; echo 3 >gone
		tar cSf all.tar empty small piece pieces holes replaced link gone
		rm replaced gone; echo new >replaced; truncate -s 2M gone
		tar rSf all.tar gone replaced; cat all.tar`)
	pack.Dir = t.TempDir()
	archive, err := pack.Output()
	require.NoError(t, err)

	s := newStage(t)
	require.NoError(t, newSite(t, nil).publish(t, archive).fill(t.Context(), s, anArchive))
	damaged, err := manifest.Check(t.Context(), manifest.Tree{Path: s.DataPath()}, s.MetaDir(), "")
	require.NoError(t, err)
	assert.Empty(t, damaged)
}
