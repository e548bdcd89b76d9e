package fill

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/test/fixed"
)

func (b *bucket) layer(label string, members files) *bucket {
	archive := tarGzOf(b.t, members)
	return b.add(content.Blob{Path: label, Digest: "sha256:" + sha256Of(archive), Unpack: true}, archive)
}

func TestLayersAreUnpackedAtTheRoot(t *testing.T) {
	dir := newBucket(t).put(files{"README": "r", "src/plain": "p", "src/twice": "same"}).
		layer("src", files{"src/a": "a", "src/sub/caf\x82": "b", "src/link": linkTo + "/usr/bin/python", "src/twice": "same"}).
		layer("weights/model.bin", files{"weights/model.bin": string(large)}).
		layer(".", files{"one": "1", "src/sub/c": "c"}).
		layer(".", files{"two": linkTo + "one"}).
		layer(".", files{"two": linkTo + "one"})
	want := files{
		"README": "r", "src/plain": "p", "src/twice": "same", "src/a": "a", "src/sub/caf\x82": "b", "src/link": linkTo + "/usr/bin/python",
		"weights/model.bin": string(large), "one": "1", "src/sub/c": "c", "two": linkTo + "one",
	}
	s := newStage(t)
	dir.requireFills(s, want, "README", "src/plain", "src/twice", "src", "weights/model.bin", ".")
	dir.requireFills(s, want, "src", "weights/model.bin", ".")

	next := newStage(t)
	next.predecessor = s
	dir.requireFills(next, want)
	assert.Greater(t, next.reserved.Load(), int64(len(large)))
}

func TestLayersNeverReplaceOrPassThroughOtherBlobs(t *testing.T) {
	beside := t.TempDir()
	for name, dir := range map[string]*bucket{
		"a plain file":          newBucket(t).put(files{"x": "1"}).layer("l", files{"x": "2"}),
		"a plain file's parent": newBucket(t).put(files{"x/f": "1"}).layer("l", files{"x": linkTo + beside}),
		"below a plain file":    newBucket(t).put(files{"x": "1"}).layer("l", files{"x/f": "2"}),
		"another layer's file":  newBucket(t).layer("k", files{"x": "1"}).layer("l", files{"x": "2"}),
		"a link that leads out": newBucket(t).layer("k", files{"x": linkTo + beside}).layer("l", files{"x/f": "2"}),
		"a link that stays in":  newBucket(t).layer("k", files{"x": linkTo + "d", "d/f": "1"}).layer("l", files{"x/g": "2"}),
		"a link to equal bytes": newBucket(t).layer("k", files{"x": linkTo + "f", "f": "1"}).layer("l", files{"x": "1"}),
	} {
		t.Run(name, func(t *testing.T) {
			requireFault(t, dir.fill(t.Context(), newStage(t)), fault.BadArchive, `layer "l": it holds "x"`)
		})
	}
	requireFault(t, newBucket(t).layer("l", files{"../x": "1"}).fill(t.Context(), newStage(t)), fault.BadArchive, "outside")
	left, err := os.ReadDir(beside)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestALayerIsVerified(t *testing.T) {
	dir, s := newBucket(t).layer("l", files{"x": "1"}), newStage(t)
	dir.data[dir.blobs[0].Version] = tarGzOf(t, files{"x": "2"})
	requireFault(t, dir.fill(t.Context(), s), fault.ChecksumMismatch, `layer "l"`)
	s.requireTree(t, files{})
}

func TestANewVersionFetchesOnlyTheLayersThatChanged(t *testing.T) {
	kept := files{"d/kept": "1", "d/link": linkTo + "kept"}
	old := files{"d/kept": "1", "d/link": linkTo + "kept", "d/edited": "old", "d/removed": "2"}
	first, second := newStage(t), newStage(t)
	newBucket(t).layer("kept", kept).layer("edited", files{"d/edited": "old", "d/removed": "2"}).requireFills(first, old, "kept", "edited")

	second.predecessor = first
	dir := newBucket(t).layer("kept", kept).layer("edited", files{"d/edited": "new"})
	current := files{"d/kept": "1", "d/link": linkTo + "kept", "d/edited": "new"}
	dir.requireFills(second, current, "edited")
	first.requireTree(t, old)

	for name, damage := range map[string]func(*testStaging) error{
		"the layer has no record": func(s *testStaging) error {
			dir := newBucket(t).layer("edited", files{"d/edited": "new"})
			other := newStage(t)
			dir.requireFills(other, files{"d/edited": "new"}, "edited")
			return os.Rename(filepath.Join(other.MetaDir(), manifest.RecordsFile), filepath.Join(s.MetaDir(), manifest.RecordsFile))
		},
		"the list is torn": func(s *testStaging) error {
			return os.Truncate(membersPath(s.MetaDir(), dir.blobs[0]), int64(len(membersHeader+"\x00d\x00")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			damaged, next := newStage(t), newStage(t)
			dir.requireFills(damaged, current, "kept", "edited")
			require.NoError(t, damage(damaged))
			next.predecessor = damaged
			dir.requireFills(next, current, "kept")
		})
	}
}

func TestNoLayerIsLinkedFromADamagedVersion(t *testing.T) {
	members := files{"d/kept": "1", "d/link": linkTo + "kept"}
	for name, damage := range map[string]func(data string) error{
		"a member is missing": func(data string) error { return os.Remove(data + "/d/link") },
		"a byte has changed":  func(data string) error { return os.WriteFile(data+"/d/kept", []byte("2"), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			dir, damaged, next := newBucket(t).layer("kept", members), newStage(t), newStage(t)
			dir.requireFills(damaged, members, "kept")
			require.NoError(t, damage(damaged.DataPath()))
			next.predecessor = damaged
			dir.requireFills(next, members, "kept")
		})
	}
}

func TestLinkedAndFetchedCopiesHaveOneManifest(t *testing.T) {
	dir := newBucket(t).put(files{"plain": "1"}).layer("l", files{"d/a": "2", "d/b": linkTo + "a"})
	slices.SortFunc(dir.blobs, func(a, b content.Blob) int { return strings.Compare(a.Path, b.Path) })
	fetched, linked := newStage(t), newStage(t)
	linked.predecessor = fetched
	first, err := fetched.run(t.Context(), aDir, listing.Of(dir.blobs...), fixed.Config(dir))
	require.NoError(t, err)
	second, err := linked.run(t.Context(), aDir, listing.Of(dir.blobs...), fixed.Config(dir))
	require.NoError(t, err)
	assert.Zero(t, linked.fetched.Load())
	assert.Equal(t, first.ManifestDigest, second.ManifestDigest)
}

func TestALayerIsNotTakenForTheFileOfTheSameBytes(t *testing.T) {
	archive := tarGzOf(t, files{"x": "1"})
	asFile := newBucket(t).add(content.Blob{Path: "x", Digest: "sha256:" + sha256Of(archive)}, archive)
	first, second, third := newStage(t), newStage(t), newStage(t)
	second.predecessor, third.predecessor = first, second
	asFile.requireFills(first, files{"x": string(archive)}, "x")
	newBucket(t).layer("x", files{"x": "1"}).requireFills(second, files{"x": "1"}, "x")
	asFile.requireFills(third, files{"x": string(archive)}, "x")
}
