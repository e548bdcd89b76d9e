package listing_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/spill"
)

// randomBlob is the same for the same index.
func randomBlob(index int) content.Blob {
	random := rand.NewPCG(7, uint64(index))
	return content.Blob{
		Path:    fmt.Sprintf("%02x/<é>&%016x", random.Uint64()%200, random.Uint64()),
		Version: fmt.Sprintf("%016x%016x", random.Uint64(), random.Uint64()),
		Size:    int64(random.Uint64()>>34) - 1, ModTime: int64(index), Unpack: index%1000 == 0,
	}
}

func liveHeap() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestALongListingKeepsItsDigestAndTakesLittleMemory(t *testing.T) {
	// Entry keys depend on this digest. It comes from the release that sorted listings in memory.
	const count, digest = 100_000, "b0a4398ddd69ac791620dc8b906b987b07e37ca7bb9738b566946e1c2203d14f"
	dir := spill.NewDir(t.TempDir(), 1<<30)
	before, sorter := liveHeap(), listing.NewSorter(dir)
	for index := range count {
		require.NoError(t, sorter.Add(randomBlob(index)))
	}
	files, err := listing.Write(dir, sorter.Sorted(t.Context()))
	require.NoError(t, err)
	assert.Less(t, liveHeap()-before, int64(5<<20), "the blobs take 15 MiB")
	assert.Equal(t, digest, files.Digest)
	assert.Equal(t, count, files.Files)

	unsorted, err := listing.Collect(sorter.Unsorted())
	require.NoError(t, err)
	want, _, err := listing.Pack(unsorted)
	require.NoError(t, err)
	got, err := io.ReadAll(files.Reader())
	require.NoError(t, err)
	assert.True(t, slices.Equal(want, got))

	sorter.Close()
	files.Share().Close()
	assert.EqualValues(t, len(want), dir.Used())
	files.Close()
	assert.Zero(t, dir.Used())
}

func TestAFullDiskFailsAListingForNow(t *testing.T) {
	dir := spill.NewDir(t.TempDir(), 1)
	sorter := listing.NewSorter(dir)
	defer sorter.Close()
	var err error
	for index := 0; err == nil; index++ {
		err = sorter.Add(randomBlob(index))
	}
	assert.Equal(t, fault.SourceUnavailable, fault.ReasonOf(err))
	for _, blobs := range []listing.Blobs{sorter.Sorted(t.Context()), sorter.Unsorted()} {
		_, err = listing.Collect(blobs)
		assert.ErrorIs(t, err, spill.ErrFull, "it is never a shorter listing")
	}
}
