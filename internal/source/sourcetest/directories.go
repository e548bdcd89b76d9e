package sourcetest

import (
	"context"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// Resolve calls src.Resolve, and also puts a directory's files in Blobs, where a test can index them.
func Resolve(ctx context.Context, src source.Source, keep func(string) bool) (source.Resolution, error) {
	resolved, err := src.Resolve(ctx, keep)
	if err == nil && resolved.Directory {
		resolved.Blobs, err = listing.Collect(source.CheckListing(resolved.Listing.Blobs()))
	}
	return resolved, err
}

// list returns a directory's files by path. It also tries CheckRead, if the source has that.
func (f Fixture) list(t *testing.T, path string, keep func(string) bool) map[string]content.Blob {
	t.Helper()
	src := f.open(t, path)
	resolved, err := Resolve(t.Context(), src, keep)
	require.NoError(t, err)
	require.True(t, resolved.Directory)
	require.NotEmpty(t, resolved.Origin)
	byPath := map[string]content.Blob{}
	for _, blob := range resolved.Blobs {
		byPath[blob.Path] = blob
	}
	if checker, ok := src.(source.FileChecker); ok {
		for _, blob := range resolved.Blobs[:min(20, len(resolved.Blobs))] {
			require.NoError(t, checker.CheckRead(t.Context(), blob))
		}
		require.ErrorContains(t, checker.CheckRead(t.Context(), content.Blob{Path: "absent"}), "while")
	}
	return byPath
}

func (f Fixture) listing(t *testing.T) {
	files := map[string][]byte{"top.bin": Bytes(11, 70_000), "sub/deep/er.bin": Bytes(12, 10), "sub/empty": nil}
	for _, name := range namesToEscape {
		files["odd dir/"+name] = []byte(name)
	}
	for path, data := range files {
		f.Put(t, "listing/data/"+path, data)
	}
	f.Put(t, "listing/data-old/stale.bin", []byte("stale"))
	f.Put(t, "listing/data.txt", []byte("beside"))

	blobs := f.list(t, "listing/data/", KeepAll)
	require.Equal(t, slices.Sorted(maps.Keys(files)), slices.Sorted(maps.Keys(blobs)))
	src := f.open(t, "listing/data/")
	for path, blob := range blobs {
		assert.EqualValues(t, len(files[path]), blob.Size, path)
		assert.NotEmpty(t, blob.Version, path)
		requireRange(t, files[path], src, blob, 0, -1)
	}
	requireRange(t, files["top.bin"][100:300], src, blobs["top.bin"], 100, 200)
}

func (f Fixture) filteredListing(t *testing.T) {
	for _, path := range []string{"a.json", "a.bin", "sub/b.json", "sub/b.bin"} {
		f.Put(t, "keep/"+path, []byte(path))
	}
	blobs := f.list(t, "keep/", func(path string) bool { return path == "a.bin" || strings.HasSuffix(path, "/b.json") })
	assert.Equal(t, []string{"a.bin", "sub/b.json"}, slices.Sorted(maps.Keys(blobs)))
}

func (f Fixture) listingAfterChange(t *testing.T) {
	f.Put(t, "relist/same", []byte("same"))
	f.Put(t, "relist/edited", []byte("old"))
	before := f.list(t, "relist/", KeepAll)
	f.Put(t, "relist/edited", []byte("new"))
	f.Put(t, "relist/added", []byte("added"))

	src := f.open(t, "relist/")
	requireRange(t, []byte("same"), src, before["same"], 0, -1)
	got, err := Read(t.Context(), src, before["edited"], 0, -1)
	f.requireOldOrChanged(t, []byte("old"), got, err)

	after := f.list(t, "relist/", KeepAll)
	require.Len(t, after, 3)
	assert.NotEqual(t, before["edited"], after["edited"])
	sameDigest := before["same"].Digest != "" && before["same"].Digest == after["same"].Digest
	assert.True(t, sameDigest || before["same"].Version == after["same"].Version,
		"an unchanged file keeps its version or digest, or it would be fetched again")
}

func (f Fixture) directoryNotFound(t *testing.T) {
	f.Put(t, "nodir/data-old/file", []byte("stale"))
	f.requireNotFound(t, "nodir/data/")
}
