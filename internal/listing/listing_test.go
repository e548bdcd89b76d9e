package listing_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
)

func blobs(count int) (sorted []content.Blob) {
	for i := range count {
		sorted = append(sorted, content.Blob{Path: fmt.Sprintf("é \"\n/%06d", i), Version: fmt.Sprint("v", i), Size: 1<<62 + int64(i), ModTime: int64(i)})
	}
	return sorted
}

func TestAListingComesBackSortedWhateverItsOrder(t *testing.T) {
	for _, count := range []int{0, 1, 5000} {
		want := blobs(count)
		_, wantDigest, err := listing.Pack(slices.Clone(want))
		require.NoError(t, err)

		shuffled := slices.Clone(want)
		rand.New(rand.NewPCG(1, 2)).Shuffle(count, func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		packed, digest, err := listing.Pack(shuffled)
		require.NoError(t, err)
		assert.Equal(t, wantDigest, digest)
		got, err := listing.Collect(listing.FromBytes(packed, "").Blobs())
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
}

func TestOneChangedFileChangesTheDigest(t *testing.T) {
	files := blobs(3)
	_, before, err := listing.Pack(files)
	require.NoError(t, err)
	files[1].Version = "another"
	_, after, err := listing.Pack(files)
	require.NoError(t, err)
	assert.NotEqual(t, before, after)
}

func TestATruncatedListingIsNeverAShorterOne(t *testing.T) {
	packed, _, err := listing.Pack(blobs(5000))
	require.NoError(t, err)
	for _, length := range []int{0, 3, len(packed) / 2, len(packed) - 1} {
		_, err := listing.Collect(listing.FromBytes(packed[:length], "").Blobs())
		assert.Error(t, err, "%d of %d bytes", length, len(packed))
	}
}

func FuzzVerify(f *testing.F) {
	pinned := []content.Blob{{Path: "a", Size: 1}, {Path: "b", Size: 2}}
	packed, digest, err := listing.Pack(pinned)
	require.NoError(f, err)
	_, err = listing.Receive(nil, bytes.NewReader(packed), digest)
	require.NoError(f, err)
	other, _, err := listing.Pack(pinned[:1])
	require.NoError(f, err)
	for _, seed := range [][]byte{packed, other, packed[:len(packed)-1], append(packed, other...), nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, offered []byte) {
		if _, err := listing.Receive(nil, bytes.NewReader(offered), digest); err == nil {
			blobs, err := listing.Collect(listing.FromBytes(offered, "").Blobs())
			require.NoError(t, err)
			require.Equal(t, pinned, blobs)
		}
	})
}
