package fill

import (
	"archive/zip"
	"bytes"
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/test/fixed"
	"github.com/jobcache/jobcache/test/need"
	testorigin "github.com/jobcache/jobcache/test/origin"
)

func zipOf(t *testing.T, members files) []byte {
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	for name, data := range members {
		body, err := w.CreateHeader(&zip.FileHeader{Name: name})
		require.NoError(t, err)
		_, err = io.WriteString(body, data)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return out.Bytes()
}

func TestAFileComesOnce(t *testing.T) {
	for _, size := range []int{0, 1, blob.PieceSize, 2 * blob.PieceSize, 2*blob.PieceSize + 1, len(large)} {
		data, site, s := large[:size], newSite(t, nil), newStage(t)
		file := site.publish(t, data)
		site.ResetCounts()
		summary, err := s.run(t.Context(), aFile, listing.Of(file.blobs...), fixed.Config(file))
		require.NoError(t, err)
		s.requireFile(t, data)
		assert.InDelta(t, size, site.Sent("file").Bytes, 1)
		assert.GreaterOrEqual(t, s.reserved.Load(), int64(size))

		pieces, err := blob.HashAll(t.Context(), bytes.NewReader(data))
		require.NoError(t, err)
		assert.EqualValues(t, size, summary.Size)
		assert.Equal(t, pieces.Digest(), summary.Digest)
		info, err := os.Stat(s.DataPath())
		require.NoError(t, err)
		assert.Equal(t, file.blobs[0].ModTime, info.ModTime().Unix())
	}
}

func TestArchives(t *testing.T) {
	members := files{"top/bin/run": "#!/bin/sh", "top/weights": string(large)}
	for name, archive := range map[string][]byte{"tar": tarGzOf(t, members), "zip": zipOf(t, members)} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t)
			require.NoError(t, os.MkdirAll(filepath.Join(s.DataPath(), "left/over"), 0o700))
			entry := content.Entry{Kind: content.Archive, StripComponents: 1, SHA256: sha256Of(archive)}
			require.NoError(t, newSite(t, nil).publish(t, archive).fill(t.Context(), s, entry))
			s.requireTree(t, files{"bin/run": "#!/bin/sh", "weights": string(large)})
			assert.Empty(t, readFiles(t, scratchOf(t, s)))
			assert.Greater(t, s.reserved.Load(), int64(len(archive)+len(large)))
		})
	}
}

func scratchOf(t *testing.T, s *testStaging) string {
	require.NoError(t, os.Chmod(s.ScratchDir(), content.DirectoryMode))
	return s.ScratchDir()
}

func TestBadArchives(t *testing.T) {
	for cause, data := range map[string][]byte{
		"empty":     nil,
		"HTML":      []byte("<html>Please log in</html>"),
		"truncated": tarGzOf(t, files{"a": string(small)})[:500_000],
	} {
		file := newSite(t, nil).publish(t, data)
		requireFault(t, file.fill(t.Context(), newStage(t), anArchive), fault.BadArchive, cause)
		demanding := content.Entry{Kind: content.Archive, SHA256: sha256Of(small)}
		requireFault(t, file.fill(t.Context(), newStage(t), demanding), fault.ChecksumMismatch, "the spec demands")
	}
}

func TestSHA256(t *testing.T) {
	eachSize(t, func(t *testing.T, data []byte) {
		archive := tarGzOf(t, files{"a": string(data)})
		for _, kind := range []content.Kind{content.File, content.Archive} {
			for _, validators := range []bool{true, false} {
				site, s := newSite(t, nil), newStage(t)
				site.SetValidators(validators)
				file := site.publish(t, archive)
				err := file.fill(t.Context(), s, content.Entry{Kind: kind, SHA256: sha256Of(nil)})
				requireFault(t, err, fault.ChecksumMismatch, sha256Of(archive))
				assert.False(t, fault.Is(err, fault.KeepsStaging), "the store deletes the wrong bytes")

				require.NoError(t, file.fill(t.Context(), s, content.Entry{Kind: kind, SHA256: strings.ToUpper(sha256Of(archive))}))
			}
		}
	})
}

func chunked(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
	r.Header.Del("Range")
	plain.ServeHTTP(withoutLength(w), r)
}

func TestUnknownSize(t *testing.T) {
	members := files{"a": string(large)}
	archive := tarGzOf(t, members)
	file := newSite(t, chunked).publish(t, archive)
	require.EqualValues(t, content.UnknownSize, file.blobs[0].Size)

	s := newStage(t)
	require.NoError(t, os.WriteFile(s.DataPath(), slices.Concat(archive, small), 0o600))
	require.NoError(t, file.fill(t.Context(), s, aFile))
	s.requireFile(t, archive)
	assert.GreaterOrEqual(t, s.reserved.Load(), int64(len(archive)))

	s = newStage(t)
	require.NoError(t, file.fill(t.Context(), s, anArchive))
	s.requireTree(t, members)

	s = newStage(t)
	s.capacity = 1 << 20
	requireFault(t, file.fill(t.Context(), s, aFile), fault.TooLarge, "capacity")
	info, err := os.Stat(s.DataPath())
	require.NoError(t, err)
	assert.LessOrEqual(t, info.Size(), s.capacity)
}

func TestARefusedReservationEndsTheFillAtOnce(t *testing.T) {
	site, s := newSite(t, nil), newStage(t)
	archive := tarGzOf(t, files{"a": string(large)})
	file := site.publish(t, archive)
	s.capacity = 1 << 20
	requireFault(t, file.fill(t.Context(), s, aFile), fault.TooLarge, "capacity")
	assert.Zero(t, s.fetched.Load())

	// The spool fits but its content does not, which is known long before the last range, which never comes.
	file = newSite(t, holdingFrom(3*blob.PieceSize, new(holding))).publish(t, archive)
	s.capacity = int64(len(archive)) + 1<<20
	requireFault(t, file.fill(t.Context(), s, anArchive), fault.TooLarge, "capacity")
}

func TestAFullDisk(t *testing.T) {
	need.Root(t)
	known, unknown := newSite(t, nil).publish(t, large), newSite(t, chunked).publish(t, large)
	fits := newSite(t, nil).publish(t, tarGzOf(t, files{"a": string(small)}))
	dir := newBucket(t).put(files{"a": string(small), "b": string(small)})
	for name, fill := range map[string]func(*testStaging) error{
		"file":         func(s *testStaging) error { return known.fill(t.Context(), s, aFile) },
		"unknown size": func(s *testStaging) error { return unknown.fill(t.Context(), s, aFile) },
		"archive":      func(s *testStaging) error { return fits.fill(t.Context(), s, anArchive) },
		"directory":    func(s *testStaging) error { return dir.fill(t.Context(), s) },
	} {
		t.Run(name, func(t *testing.T) {
			disk := t.TempDir()
			if err := unix.Mount("tmpfs", disk, "tmpfs", 0, "size=1m"); err != nil {
				need.Missing(t, "the right to mount: "+err.Error())
			}
			defer func() { assert.NoError(t, unix.Unmount(disk, 0), "a file is still open") }()
			s := stageIn(t, disk)
			require.ErrorIs(t, fill(s), unix.ENOSPC)
			require.NoError(t, unix.Mount("tmpfs", disk, "tmpfs", unix.MS_REMOUNT, "size=32m"))
			require.NoError(t, fill(s))
		})
	}
}

func TestCancelLeavesNoGoroutine(t *testing.T) {
	members := files{"a": string(large)}
	for name, archive := range map[string][]byte{"tar": tarGzOf(t, members), "zip": zipOf(t, members)} {
		for _, kind := range []content.Kind{content.File, content.Archive, content.Directory} {
			t.Run(name+"/"+string(kind), func(t *testing.T) {
				site := newSite(t, nil)
				defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
				file := site.publish(t, archive)
				defer file.Close()
				file.blobs[0].Digest = "sha256:" + sha256Of(archive)
				if kind == content.Directory {
					file.blobs = []content.Blob{file.blobs[0], file.blobs[0]}
					file.blobs[0].Unpack, file.blobs[1].Unpack, file.blobs[1].Path = true, true, "again"
				}
				gate := site.Hold("file", 2*blob.PieceSize)
				ctx, cancel := context.WithCancel(t.Context())
				go func() { <-gate.Reached(); cancel() }()
				require.ErrorIs(t, file.fill(ctx, newStage(t), content.Entry{Kind: kind}), context.Canceled)
			})
		}
	}
}

func TestMemoryDoesNotGrowWithTheFile(t *testing.T) {
	const size = 192 << 20
	zeros := filepath.Join(t.TempDir(), "zeros")
	require.NoError(t, os.WriteFile(zeros, nil, 0o600))
	require.NoError(t, os.Truncate(zeros, size))
	var peak uint64
	live := func() uint64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	file, s := pin(t, newSite(t, nil).PutFile("file", zeros), nil), newStage(t)
	before, done := live(), make(chan error)
	go func() { done <- file.fill(t.Context(), s, aFile) }()
	for sampled := int64(0); ; {
		select {
		case err := <-done:
			require.NoError(t, err)
			require.NotZero(t, peak)
			assert.Less(t, peak, before+32<<20)
			return
		case <-time.After(time.Millisecond):
			if fetched := s.fetched.Load(); fetched > sampled {
				peak, sampled = max(peak, live()), fetched+size/8
			}
		}
	}
}
