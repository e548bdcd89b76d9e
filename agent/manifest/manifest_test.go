package manifest

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

// entry is an unpacked archive with one member of each type, and its manifest.
type entry struct {
	Tree
	meta, digest string
}

var large = sourcetest.Bytes(1, 2*blob.PieceSize+5)

func newEntry(t *testing.T) entry {
	e := entry{Tree: Tree{Path: t.TempDir() + "/data"}, meta: t.TempDir()}
	require.NoError(t, os.MkdirAll(e.Path+"/bin/empty", 0o755))
	for name, data := range map[string][]byte{"bin/large": large, "caf\x82 100%": []byte("abc"), "z": nil} {
		require.NoError(t, os.WriteFile(e.Path+"/"+name, data, 0o755))
		require.NoError(t, os.Chtimes(e.Path+"/"+name, time.Time{}, time.Unix(1e9, 0)))
	}
	require.NoError(t, os.Link(e.Path+"/bin/large", e.Path+"/hard"))
	require.NoError(t, os.Symlink("/usr/bin/python", e.Path+"/soft"))
	records, err := CreateRecords(e.meta)
	require.NoError(t, err)
	packed, err := blob.HashAll(t.Context(), strings.NewReader("abc"))
	require.NoError(t, err)
	require.NoError(t, errors.Join(records.Add(content.Blob{Version: "1"}, packed), records.Close()))
	e.digest, err = Write(t.Context(), filepath.Join(e.meta, File), e.Tree, content.Archive, e.meta)
	require.NoError(t, err)
	return e
}

// Nodes of different releases must write the same bytes, or they cannot serve each other.
func TestTheFormatIsStable(t *testing.T) {
	e := newEntry(t)
	for _, name := range []string{File, RecordsFile} {
		want, err := os.ReadFile("testdata/" + name)
		require.NoError(t, err)
		got, err := os.ReadFile(filepath.Join(e.meta, name))
		require.NoError(t, err)
		assert.Equal(t, string(want), string(got))
	}
}

func TestAFetchedFileHasTheHashesThatItCameWith(t *testing.T) {
	data, meta := t.TempDir()+"/data", t.TempDir()
	require.NoError(t, os.WriteFile(data, []byte("rot"), 0o755))
	records, err := CreateRecords(meta)
	require.NoError(t, err)
	hashes, err := blob.HashAll(t.Context(), strings.NewReader("abc"))
	require.NoError(t, err)
	require.NoError(t, errors.Join(records.Add(content.Blob{}, hashes), records.Close()))
	digest, err := Write(t.Context(), filepath.Join(meta, File), Tree{Path: data}, content.File, meta)
	require.NoError(t, err)
	damaged, err := Check(t.Context(), Tree{Path: data}, meta, digest)
	require.NoError(t, err)
	assert.Len(t, damaged, 1)
}

func TestChangedBytesAreFoundAndOverwritten(t *testing.T) {
	flipped := slices.Clone(large)
	flipped[blob.PieceSize] ^= 1
	for name, c := range map[string]struct {
		data []byte
		bad  []int
	}{
		"one bit":  {flipped, []int{1}},
		"cut":      {large[:blob.PieceSize+1], []int{1, 2}},
		"extended": {append(slices.Clone(large), 0), []int{2}},
	} {
		t.Run(name, func(t *testing.T) {
			e, good := newEntry(t), newEntry(t)
			require.NoError(t, os.WriteFile(e.Path+"/hard", c.data, 0))
			damaged, err := Check(t.Context(), e.Tree, e.meta, e.digest)
			require.NoError(t, err)
			require.Len(t, damaged, 1)
			assert.Equal(t, c.bad, damaged[0].Bad)

			if name == "one bit" {
				require.ErrorIs(t, damaged[0].CopyFrom(e.Path, e.Path), ErrMismatch, "a copy that is damaged too")
			}
			require.NoError(t, damaged[0].CopyFrom(good.Path, e.Path))
			damaged, err = Check(t.Context(), e.Tree, e.meta, e.digest)
			require.NoError(t, err)
			assert.Empty(t, damaged)
		})
	}
}

func TestOtherChangesAreAMismatch(t *testing.T) {
	for name, change := range map[string]func(e entry) error{
		"a missing file":      func(e entry) error { return os.Remove(e.Path + "/hard") },
		"a missing last file": func(e entry) error { return os.Remove(e.Path + "/z") },
		"an added last file":  func(e entry) error { return os.WriteFile(e.Path+"/zz", nil, 0o600) },
		"another link":        func(e entry) error { return errors.Join(os.Remove(e.Path+"/soft"), os.Symlink("x", e.Path+"/soft")) },
		"another manifest":    func(e entry) error { return os.Truncate(filepath.Join(e.meta, File), 200) },
	} {
		e := newEntry(t)
		require.NoError(t, change(e))
		_, err := Check(t.Context(), e.Tree, e.meta, e.digest)
		assert.ErrorIs(t, err, ErrMismatch, name)
	}
}
