package fill

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/fixed"
)

// bucket is a directory in memory, since HTTP has none. It finds a blob by its version.
type bucket struct {
	t     *testing.T
	blobs []content.Blob
	data  map[string][]byte

	mu     sync.Mutex
	opened map[string]bool
}

func newBucket(t *testing.T) *bucket {
	return &bucket{t: t, data: map[string][]byte{}, opened: map[string]bool{}}
}

func (b *bucket) add(blob content.Blob, data []byte) *bucket {
	blob.Version, blob.Size = sha256Of(data), int64(len(data))
	b.blobs, b.data[blob.Version] = append(b.blobs, blob), data
	return b
}

func (b *bucket) put(plain files) *bucket {
	for path, data := range plain {
		b.add(content.Blob{Path: path, ModTime: 1_600_000_000}, []byte(data))
	}
	return b
}

func (b *bucket) Open(_ context.Context, blob content.Blob, offset, length int64) (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.opened[blob.Path] = true
	data, found := b.data[blob.Version]
	if !found {
		return nil, source.Changed("it is no longer there")
	}
	if data = data[offset:]; length >= 0 {
		data = data[:length]
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

// fill takes the blobs through a listing, as they reach an agent.
func (b *bucket) fill(ctx context.Context, s *testStaging) error {
	packed, _, err := listing.Pack(slices.Clone(b.blobs))
	require.NoError(b.t, err)
	blobs, err := listing.Collect(listing.FromBytes(packed, "").Blobs())
	require.NoError(b.t, err)
	clear(b.opened)
	_, err = s.run(ctx, aDir, listing.Of(blobs...), fixed.Config(b))
	return err
}

func (b *bucket) requireFills(s *testStaging, want files, fetched ...string) {
	b.t.Helper()
	require.NoError(b.t, b.fill(b.t.Context(), s))
	s.requireTree(b.t, want)
	require.ElementsMatch(b.t, fetched, slices.Collect(maps.Keys(b.opened)))
}

func (f files) names() []string { return slices.Collect(maps.Keys(f)) }

func TestManySmallFiles(t *testing.T) {
	want := files{"empty": "", "a b/données%20?.bin": "odd", "deep/er/still/large": string(large)}
	for i := range 1000 {
		want[fmt.Sprintf("part=%d/%d.csv", i%30, i)] = fmt.Sprint("row ", i)
	}
	s := newStage(t)
	require.NoError(t, newBucket(t).put(want).fill(t.Context(), s))
	s.requireTree(t, want)
	assert.Greater(t, s.reserved.Load(), int64(len(large)+1000*content.BlockSize))
	info, err := os.Stat(filepath.Join(s.DataPath(), "empty"))
	require.NoError(t, err)
	assert.EqualValues(t, 1_600_000_000, info.ModTime().Unix())

	newBucket(t).requireFills(newStage(t), files{})
}

func TestNamesCannotLeaveTheDirectory(t *testing.T) {
	s := newStage(t)
	for _, name := range []string{"../out", "a/../../out", "../meta/" + manifest.RecordsFile, filepath.Join(s.dir, "out"), "", ".", "fine/below"} {
		err := newBucket(t).put(files{"fine": "1", name: "2"}).fill(t.Context(), s)
		requireFault(t, err, fault.InvalidSpec, "the directory lists")
		written, _ := filepath.Glob(filepath.Join(s.dir, "*"))
		assert.Equal(t, []string{s.MetaDir(), s.ScratchDir()}, written)
	}
}

func TestRemainsInADirectoryAreNotWrittenThrough(t *testing.T) {
	s, beside := newStage(t), filepath.Join(t.TempDir(), "beside")
	require.NoError(t, os.WriteFile(beside, []byte("mine"), content.FileMode))
	require.NoError(t, os.MkdirAll(filepath.Join(s.DataPath(), "was-dir/stale"), 0o700))
	require.NoError(t, os.Symlink(filepath.Dir(beside), filepath.Join(s.DataPath(), "dir")))
	require.NoError(t, os.Symlink(beside, filepath.Join(s.DataPath(), "soft")))
	require.NoError(t, os.Link(beside, filepath.Join(s.DataPath(), "hard")))
	want := files{"dir/beside": "1", "soft": "2", "hard": "3", "was-dir": "4"}
	newBucket(t).put(want).requireFills(s, want, want.names()...)
	assert.Equal(t, files{".": "mine"}, readFiles(t, beside))
}

func TestARetryKeepsTheFilesThatAreWhole(t *testing.T) {
	want, s := files{"a": "1", "sub/b": "22", "sub/c": "333", "d": "4444"}, newStage(t)
	dir := newBucket(t).put(want)
	dir.requireFills(s, want, want.names()...)

	damaged := filepath.Join(s.DataPath(), "sub/b")
	info, err := os.Stat(damaged)
	require.NoError(t, err)
	require.NoError(t, os.Remove(damaged))
	require.NoError(t, os.WriteFile(damaged, []byte("\x00\x00"), content.FileMode))
	require.NoError(t, os.Chtimes(damaged, info.ModTime(), info.ModTime()))
	require.NoError(t, os.Remove(filepath.Join(s.DataPath(), "d")))
	require.NoError(t, os.Chmod(filepath.Join(s.DataPath(), "a"), 0o555)) // as an earlier release left it
	dir.requireFills(s, want, "sub/b", "d")

	require.NoError(t, os.Truncate(filepath.Join(s.MetaDir(), manifest.RecordsFile), 10))
	dir.requireFills(s, want, want.names()...)
}

func TestAFileThatHasGoneIsNamed(t *testing.T) {
	dir := newBucket(t).put(files{"a": "1", "sub/b": "2"})
	delete(dir.data, sha256Of([]byte("2")))
	requireFault(t, dir.fill(t.Context(), newStage(t)), fault.SourceChanged, `file "sub/b"`)
}

func TestANewVersionFetchesOnlyWhatChanged(t *testing.T) {
	old := files{"same": "1", "sub/same": "2", "edited": "old", "removed": "3", "to-dir": "4", "to-file/x": "5"}
	current := files{"same": "1", "sub/same": "2", "edited": "new", "added": "6", "to-dir/x": "4", "to-file": "5"}
	first, second := newStage(t), newStage(t)
	newBucket(t).put(old).requireFills(first, old, old.names()...)

	second.predecessor = first
	dir := newBucket(t).put(current)
	dir.requireFills(second, current, "edited", "added", "to-dir/x", "to-file")
	dir.requireFills(second, current)

	// What is staged now shares files with the predecessor, and must not write to them.
	current["same"] = "9"
	newBucket(t).put(current).requireFills(second, current, "same")
	first.requireTree(t, old)

	third := newStage(t)
	third.predecessor = second
	require.NoError(t, os.Remove(filepath.Join(second.DataPath(), "added")))
	newBucket(t).put(current).requireFills(third, current, "added")
}

func TestTheSourcesDigests(t *testing.T) {
	const hello = "hello\n"
	for _, digest := range []string{"sha256:" + sha256Of([]byte(hello)), "git-sha1:ce013625030ba8dba906f756967f9e9ca394464a"} {
		blob, s := content.Blob{Path: "sub/f", Digest: digest}, newStage(t)
		requireFault(t, newBucket(t).add(blob, []byte("jello\n")).fill(t.Context(), s), fault.ChecksumMismatch, `file "sub/f"`)
		dir := newBucket(t).add(blob, []byte(hello))
		dir.requireFills(s, files{"sub/f": hello}, "sub/f")

		// A new commit gives each file a new version, and the digest shows that it is the same.
		dir.blobs[0].Version = "another commit"
		next := newStage(t)
		next.predecessor = s
		dir.requireFills(next, files{"sub/f": hello})
	}
	err := newBucket(t).add(content.Blob{Path: "f", Digest: "md5:00"}, nil).fill(t.Context(), newStage(t))
	requireFault(t, err, fault.InvalidSpec, "md5")
}

func TestAStoredChecksumIsVerifiedButIdentifiesNothing(t *testing.T) {
	const digits = "123456789"
	for _, checksum := range []string{"crc32c:e3069283", "md5:25f9e794323b453885f5181f1b624d0b"} {
		blob, s := content.Blob{Path: "f", Checksum: checksum}, newStage(t)
		requireFault(t, newBucket(t).add(blob, []byte("123456780")).fill(t.Context(), s), fault.ChecksumMismatch, "upload the file again")
		dir := newBucket(t).add(blob, []byte(digits))
		dir.requireFills(s, files{"f": digits}, "f")

		dir.blobs[0].Version, dir.data["2"] = "2", []byte(digits)
		next := newStage(t)
		next.predecessor = s
		dir.requireFills(next, files{"f": digits}, "f")
	}
}

func TestADirectoryThatDoesNotFitFetchesNothing(t *testing.T) {
	s := newStage(t)
	s.capacity = int64(len(small))
	requireFault(t, newBucket(t).put(files{"a": string(small)}).fill(t.Context(), s), fault.TooLarge, "capacity")
	assert.Zero(t, s.fetched.Load())
}
