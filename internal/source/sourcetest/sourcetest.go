// Package sourcetest has the conformance tests that every kind of source must pass, and helpers for sources' own tests.
package sourcetest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// Fixture is a server that the tests can write to. Paths are relative, slash-separated and not
// escaped. Each case works below a top-level directory of its own, and cases run one at a time.
type Fixture struct {
	// Put creates or overwrites a file, and its parents.
	Put func(t *testing.T, path string, data []byte)
	// Delete removes a file.
	Delete func(t *testing.T, path string)
	// Source returns a new Source for a file, or for a directory if path ends in a slash. The tests close it.
	Source func(t *testing.T, path string) source.Source
	// Directories is true if a URI of this scheme can name a directory.
	Directories bool
	// Immutable is true if a pinned version stays readable after it is overwritten or deleted.
	Immutable bool
}

// Run checks the source against the contract of source.Source.
func Run(t *testing.T, fixture Fixture) {
	t.Run("resolve", fixture.resolve)
	t.Run("ranges", fixture.ranges)
	t.Run("empty file", fixture.emptyFile)
	t.Run("names that need escaping", fixture.escapedNames)
	t.Run("concurrent reads", fixture.concurrentReads)
	t.Run("overwritten", fixture.overwritten)
	t.Run("overwritten while read", fixture.overwrittenWhileRead)
	t.Run("deleted", fixture.deleted)
	t.Run("not found", fixture.notFound)
	t.Run("cancel", fixture.cancel)
	if fixture.Directories {
		t.Run("listing", fixture.listing)
		t.Run("filtered listing", fixture.filteredListing)
		t.Run("listing after a change", fixture.listingAfterChange)
		t.Run("directory not found", fixture.directoryNotFound)
	}
}

// Bytes returns size bytes that depend only on seed, and do not compress.
func Bytes(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// Read opens a range and reads it to its end.
func Read(ctx context.Context, from source.Opener, blob content.Blob, offset, length int64) ([]byte, error) {
	body, err := from.Open(ctx, blob, offset, length)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

// KeepAll is the filter to give Resolve for an item with no include or exclude.
func KeepAll(string) bool { return true }

// namesToEscape each need escaping in a URL, or are easily changed on the way.
var namesToEscape = []string{"a b.txt", "a+b=c&d.txt", "100%.txt", "a%20b.txt", "données-模型.bin", "what?#.txt", "UPPER.Txt", ".hidden"}

func (f Fixture) open(t *testing.T, path string) source.Source {
	t.Helper()
	src := f.Source(t, path)
	t.Cleanup(func() { assert.NoError(t, src.Close()) })
	return src
}

// pin resolves a file with one Source and returns another, as the controller pins and an agent reads.
func (f Fixture) pin(t *testing.T, path string) (source.Source, content.Blob) {
	t.Helper()
	resolved, err := f.open(t, path).Resolve(t.Context(), KeepAll)
	require.NoError(t, err)
	require.False(t, resolved.Directory)
	require.Len(t, resolved.Blobs, 1)
	return f.open(t, path), resolved.Blobs[0]
}

func requireRange(t *testing.T, want []byte, from source.Opener, blob content.Blob, offset, length int64) {
	t.Helper()
	got, err := Read(t.Context(), from, blob, offset, length)
	require.NoError(t, err, "%q at %d, length %d", blob.Path, offset, length)
	require.True(t, bytes.Equal(want, got),
		"%q at %d, length %d: got %d bytes that are not the %d wanted", blob.Path, offset, length, len(got), len(want))
}

func (f Fixture) resolve(t *testing.T) {
	f.Put(t, "resolve/a.bin", Bytes(1, 1000))
	f.Put(t, "resolve/b.bin", Bytes(2, 1000))
	var got []source.Resolution
	for _, path := range []string{"resolve/a.bin", "resolve/a.bin", "resolve/b.bin"} {
		resolved, err := f.open(t, path).Resolve(t.Context(), KeepAll)
		require.NoError(t, err)
		require.Len(t, resolved.Blobs, 1)
		got = append(got, resolved)
	}
	assert.False(t, got[0].Directory)
	assert.NotEmpty(t, got[0].Version)
	assert.Empty(t, got[0].Blobs[0].Path)
	assert.NotEmpty(t, got[0].Blobs[0].Version)
	assert.EqualValues(t, 1000, got[0].Blobs[0].Size)
	assert.Equal(t, got[0], got[1], "an unchanged file resolves the same")
	assert.NotEqual(t, got[0].Origin, got[2].Origin, "two files have two origins")
}

func (f Fixture) ranges(t *testing.T) {
	const size = 3<<20 + 17
	data := Bytes(3, size)
	f.Put(t, "ranges/file.bin", data)
	src, blob := f.pin(t, "ranges/file.bin")
	for _, r := range []struct{ offset, length int64 }{
		{0, size}, {0, 1}, {0, 1 << 20}, {1, 1}, {1<<20 - 1, 1<<20 + 2}, {2 << 20, size - 2<<20}, {size - 1, 1},
	} {
		requireRange(t, data[r.offset:r.offset+r.length], src, blob, r.offset, r.length)
	}
	for _, offset := range []int64{0, 12345, size - 1} {
		requireRange(t, data[offset:], src, blob, offset, -1)
	}
}

func (f Fixture) emptyFile(t *testing.T) {
	f.Put(t, "empty/file", nil)
	src, blob := f.pin(t, "empty/file")
	assert.Zero(t, blob.Size)
	requireRange(t, nil, src, blob, 0, -1)
	requireRange(t, nil, src, blob, 0, 0)
}

func (f Fixture) escapedNames(t *testing.T) {
	for _, name := range namesToEscape {
		f.Put(t, "names/"+name, []byte(name))
	}
	for _, name := range namesToEscape {
		src, blob := f.pin(t, "names/"+name)
		requireRange(t, []byte(name), src, blob, 0, -1)
	}
}

func (f Fixture) concurrentReads(t *testing.T) {
	const readers, length = 16, 100_000
	data := Bytes(4, readers*length)
	f.Put(t, "concurrent/file.bin", data)
	src, blob := f.pin(t, "concurrent/file.bin")
	var group errgroup.Group
	for offset := int64(0); offset < blob.Size; offset += length {
		group.Go(func() error {
			got, err := Read(t.Context(), src, blob, offset, length)
			if err == nil && !bytes.Equal(got, data[offset:offset+length]) {
				return fmt.Errorf("wrong bytes at %d", offset)
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
}

// requireOldOrChanged checks a read of a version that has been replaced. It must give the old bytes, or SourceChanged.
func (f Fixture) requireOldOrChanged(t *testing.T, old, got []byte, err error) {
	t.Helper()
	if err != nil && !f.Immutable {
		require.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "%v", err)
		return
	}
	require.NoError(t, err)
	require.True(t, bytes.Equal(old, got), "the read succeeded, but did not give the pinned bytes")
}

func (f Fixture) overwritten(t *testing.T) {
	for name, size := range map[string]int{"same-size": 5000, "shorter": 100, "longer": 9000} {
		path, old, replacement := "overwritten/"+name, Bytes(5, 5000), Bytes(6, size)
		f.Put(t, path, old)
		src, blob := f.pin(t, path)
		f.Put(t, path, replacement)

		got, err := Read(t.Context(), src, blob, 0, -1)
		f.requireOldOrChanged(t, old, got, err)
		got, err = Read(t.Context(), src, blob, 1000, 2000)
		f.requireOldOrChanged(t, old[1000:3000], got, err)

		src, current := f.pin(t, path)
		assert.NotEqual(t, blob.Version, current.Version)
		requireRange(t, replacement, src, current, 0, -1)
	}
}

func (f Fixture) overwrittenWhileRead(t *testing.T) {
	old := Bytes(7, 2<<20)
	f.Put(t, "midway/file.bin", old)
	src, blob := f.pin(t, "midway/file.bin")
	body, err := src.Open(t.Context(), blob, 0, -1)
	require.NoError(t, err)
	defer body.Close()
	head := make([]byte, 1000)
	_, err = io.ReadFull(body, head)
	require.NoError(t, err)

	f.Put(t, "midway/file.bin", Bytes(8, len(old)))
	rest, err := io.ReadAll(body)
	if fault.ReasonOf(err) == fault.SourceUnavailable {
		// A server may close the connections that read a file when it replaces that file.
		rest, err = Read(t.Context(), src, blob, int64(len(head)), -1)
	}
	f.requireOldOrChanged(t, old, append(head, rest...), err)
}

func (f Fixture) deleted(t *testing.T) {
	old := Bytes(9, 5000)
	f.Put(t, "deleted/file.bin", old)
	f.Put(t, "deleted/other.bin", old)
	src, blob := f.pin(t, "deleted/file.bin")
	f.Delete(t, "deleted/file.bin")
	got, err := Read(t.Context(), src, blob, 0, -1)
	f.requireOldOrChanged(t, old, got, err)
	f.requireNotFound(t, "deleted/file.bin")
}

func (f Fixture) requireNotFound(t *testing.T, path string) {
	t.Helper()
	_, err := f.open(t, path).Resolve(t.Context(), KeepAll)
	require.Equal(t, fault.NotFound, fault.ReasonOf(err), "%v", err)
}

func (f Fixture) notFound(t *testing.T) {
	f.Put(t, "missing/file.bin", []byte("here"))
	f.requireNotFound(t, "missing/file")
}

func (f Fixture) cancel(t *testing.T) {
	// The file is larger than a client's buffers, so that the cancelled read has bytes still to come.
	f.Put(t, "cancel/file.bin", Bytes(10, 8<<20))
	src, blob := f.pin(t, "cancel/file.bin")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	body, err := src.Open(ctx, blob, 0, -1)
	require.NoError(t, err)
	defer body.Close()
	_, err = io.ReadFull(body, make([]byte, 1))
	require.NoError(t, err)

	cancel()
	_, err = io.Copy(io.Discard, body)
	require.Error(t, err, "a cancelled read must not end as if it were whole")
	_, err = Read(ctx, src, blob, 0, -1)
	require.Error(t, err)
	_, err = src.Resolve(ctx, KeepAll)
	require.Error(t, err)
	requireRange(t, Bytes(10, 100), src, blob, 0, 100)
}
