package revision

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
)

type checkerFunc func(content.Blob) error

func (f checkerFunc) CheckRead(_ context.Context, file content.Blob) error { return f(file) }

func TestAProofGoesOnWhileItsDirectoryChanges(t *testing.T) {
	const count = 10 * proofBatch
	blobs := make([]content.Blob, count)
	for i := range blobs {
		blobs[i] = content.Blob{Path: fmt.Sprintf("%05d", i), Version: "1"}
	}
	cache := map[string]*listing.Listing{}
	var progress proofProgress
	// prove takes the directory as it is now, and returns the requests that it made.
	prove := func(failing string, failure error) (int, error) {
		files, err := listing.Write(nil, listing.Of(blobs...))
		require.NoError(t, err)
		cache[files.Digest] = files
		var reads atomic.Int64
		err = progress.checkFiles(t.Context(), checkerFunc(func(file content.Blob) error {
			if reads.Add(1); file.Path == failing {
				return failure
			}
			return nil
		}), files, func(digest string) *listing.Listing {
			if cache[digest] == nil {
				return nil
			}
			return cache[digest].Share()
		})
		return int(reads.Load()), err
	}
	denied := fault.New(fault.AccessDenied, "denied")

	_, err := prove("08500", context.DeadlineExceeded)
	require.Equal(t, fault.SourceUnavailable, fault.ReasonOf(err))

	blobs[3].Version = "2"
	_, err = prove("00003", denied)
	require.ErrorIs(t, err, denied, "a changed file is not taken as proved")

	blobs = append(blobs[:3], blobs[4:]...)
	reads, err := prove("00003", denied)
	require.NoError(t, err, "the denied file has gone")
	assert.Equal(t, 2*proofBatch, reads, "only what the first try did not finish")

	blobs[0].Version, blobs = "2", append(blobs, content.Blob{Path: "new"})
	reads, err = prove("", nil)
	require.NoError(t, err)
	assert.Equal(t, 2, reads)

	clear(cache)
	blobs[0].Version = "3"
	reads, err = prove("", nil)
	require.NoError(t, err)
	assert.Equal(t, count, reads, "with no earlier listing to compare")
}
