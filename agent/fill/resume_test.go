package fill

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/test/fixed"
	testorigin "github.com/jobcache/jobcache/test/origin"
)

type holding struct{ released atomic.Bool }

// holdingFrom never answers for the ranges from offset on, until they are released.
func holdingFrom(offset int64, hold *holding) quirk {
	return func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
		var start int64
		if _, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &start); start >= offset && !hold.released.Load() {
			<-r.Context().Done()
			return
		}
		plain.ServeHTTP(w, r)
	}
}

const (
	// finishedPieces is how far interrupted lets a fill come.
	finishedPieces = 2
	journalHeader  = len("jobcache-journal 1 \n") + 32
	journalRecord  = 4 + 32
)

// interrupted cancels a fill midway. It also returns a copy of the staging as a crash would have left it then.
func interrupted(t *testing.T, entry content.Entry, data []byte) (file pinned, cancelled, crashed *testStaging) {
	var hold holding
	file = newSite(t, holdingFrom(finishedPieces*blob.PieceSize, &hold)).publish(t, data)
	cancelled, crashed = newStage(t), &testStaging{dir: t.TempDir()}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- file.fill(ctx, cancelled, entry) }()
	require.Eventually(t, func() bool {
		info, err := os.Stat(journalOf(cancelled))
		return err == nil && info.Size() == int64(journalHeader+finishedPieces*journalRecord)
	}, time.Minute, 5*time.Millisecond)
	require.NoError(t, os.CopyFS(crashed.dir, os.DirFS(cancelled.dir)))
	cancel()
	require.ErrorIs(t, <-done, context.Canceled)
	hold.released.Store(true)
	cancelled.fetched.Store(0)
	return file, cancelled, crashed
}

func journalOf(s *testStaging) string { return (&layout{staging: s}).journalPath(content.Blob{}) }

func TestResumeFetchesOnlyWhatIsMissing(t *testing.T) {
	members := files{"a": string(large)}
	archive := tarGzOf(t, members)
	for _, kind := range []content.Kind{content.File, content.Archive} {
		t.Run(string(kind), func(t *testing.T) {
			entry := content.Entry{Kind: kind, SHA256: sha256Of(archive)}
			file, cancelled, crashed := interrupted(t, entry, archive)
			for _, s := range []*testStaging{cancelled, crashed} {
				require.NoError(t, file.fill(t.Context(), s, entry))
				assert.EqualValues(t, len(archive)-finishedPieces*blob.PieceSize, s.fetched.Load())
				if kind == content.File {
					s.requireFile(t, archive)
				} else {
					s.requireTree(t, members)
				}
			}
		})
	}
}

func TestAFinishedFileIsNotFetchedAgain(t *testing.T) {
	file, s := newSite(t, nil).publish(t, large), newStage(t)
	first, err := s.run(t.Context(), aFile, listing.Of(file.blobs...), fixed.Config(file))
	require.NoError(t, err)
	s.fetched.Store(0)
	second, err := s.run(t.Context(), aFile, listing.Of(file.blobs...), fixed.Config(file))
	require.NoError(t, err)
	s.requireFile(t, large)
	assert.Equal(t, first, second)
	assert.LessOrEqual(t, s.fetched.Load(), int64(1))
}

func TestDamagedRemainsNeverGiveWrongBytes(t *testing.T) {
	file, _, remains := interrupted(t, aFile, large)
	flip := func(at int) func([]byte) []byte {
		return func(data []byte) []byte { data[at] ^= 1; return data }
	}
	cut := func(at int) func([]byte) []byte {
		return func(data []byte) []byte { return data[:at] }
	}
	for name, c := range map[string]struct {
		path   func(*testStaging) string
		damage func([]byte) []byte
		kept   int
	}{
		"flipped data":    {(*testStaging).DataPath, flip(blob.PieceSize + 5), 1},
		"short data":      {(*testStaging).DataPath, cut(blob.PieceSize + 5), 1},
		"lost data":       {(*testStaging).DataPath, cut(0), 0},
		"long data":       {(*testStaging).DataPath, func(data []byte) []byte { return slices.Concat(data, small) }, 2},
		"flipped header":  {journalOf, flip(journalHeader - 3), 0},
		"flipped index":   {journalOf, flip(journalHeader + 3), 1},
		"index too large": {journalOf, flip(journalHeader), 1},
		"flipped hash":    {journalOf, flip(journalHeader + 10), 1},
		"torn journal":    {journalOf, cut(journalHeader + journalRecord + 7), 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := &testStaging{dir: filepath.Join(t.TempDir(), "copy")}
			require.NoError(t, os.CopyFS(s.dir, os.DirFS(remains.dir)))
			data, err := os.ReadFile(c.path(s))
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(c.path(s), c.damage(data), 0o600))
			require.NoError(t, file.fill(t.Context(), s, aFile))
			s.requireFile(t, large)
			assert.InDelta(t, len(large)-c.kept*blob.PieceSize, s.fetched.Load(), 1)
		})
	}
}

func TestTheRemainsOfAnotherVersionAreNotResumed(t *testing.T) {
	_, s, _ := interrupted(t, aFile, large)
	require.NoError(t, newSite(t, nil).publish(t, otherThan(large)).fill(t.Context(), s, aFile))
	s.requireFile(t, otherThan(large))
}
