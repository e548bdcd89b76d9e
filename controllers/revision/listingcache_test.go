package revision

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

func TestListingsKeepToTheirDisk(t *testing.T) {
	const limit, count = 1 << 20, 20_000 // Two of these listings fit, and three do not.
	cache := newListingCache(t.TempDir(), limit)
	add := func(name string) string {
		blobs := make([]content.Blob, count)
		for i := range blobs {
			blobs[i] = content.Blob{Path: fmt.Sprintf("%06d", i), Version: string(content.KeyOf(name, fmt.Sprint(i)))}
		}
		files, err := listing.Write(cache.dir, listing.Of(blobs...))
		require.NoError(t, err)
		defer files.Close()
		cache.add(files)
		assert.LessOrEqual(t, cache.dir.Used(), int64(limit))
		return files.Digest
	}
	first, second := add("first"), add("second")
	inUse := cache.get(first)
	third := add("third")
	assert.Nil(t, cache.get(second), "it was the least recently used")

	add("fourth")
	assert.Nil(t, cache.get(first))
	assert.Nil(t, cache.get(third), "dropping a listing that is in use frees nothing")
	blobs, err := listing.Collect(inUse.Blobs())
	require.NoError(t, err)
	assert.Len(t, blobs, count)
}
