package fill

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/origin"
	"github.com/jobcache/jobcache/agent/stage"
	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/internal/source/web"
	"github.com/jobcache/jobcache/test/fixed"
	testorigin "github.com/jobcache/jobcache/test/origin"
)

var (
	small = sourcetest.Bytes(1, 700_000)
	// large is fetched in four ranges.
	large = sourcetest.Bytes(2, 3*blob.PieceSize+12345)
	sizes = map[string][]byte{"small": small, "large": large}

	aFile     = content.Entry{Kind: content.File}
	anArchive = content.Entry{Kind: content.Archive}
	aDir      = content.Entry{Kind: content.Directory}
)

// testStaging is a Staging in a temporary directory.
type testStaging struct {
	dir                       string
	predecessor               *testStaging
	capacity                  int64 // 0 for no limit
	reserved, inodes, fetched atomic.Int64
	paused                    atomic.Bool
}

func newStage(t *testing.T) *testStaging { return stageIn(t, t.TempDir()) }

func stageIn(t *testing.T, dir string) *testStaging {
	s := &testStaging{dir: dir}
	require.NoError(t, os.Mkdir(s.ScratchDir(), 0o700))
	require.NoError(t, os.Mkdir(s.MetaDir(), 0o700))
	return s
}

func (s *testStaging) DataPath() string   { return filepath.Join(s.dir, "data") }
func (s *testStaging) ScratchDir() string { return filepath.Join(s.dir, "scratch") }
func (s *testStaging) MetaDir() string    { return filepath.Join(s.dir, "meta") }
func (s *testStaging) PackedDir() string  { return filepath.Join(s.dir, "packed") }
func (s *testStaging) Fits(int64) bool    { return true }

func (s *testStaging) run(ctx context.Context, entry content.Entry, blobs listing.Blobs, config origin.Config) (store.Result, error) {
	config.Received, config.MustPause = func(bytes int64) { s.fetched.Add(bytes) }, s.paused.Load
	l := newLayout(s, entry, config.Budget, func(stage.Stage, time.Duration) {})
	l.downloader.Origin = origin.New(config)
	return l.run(ctx, blobs)
}

func (s *testStaging) Reserve(bytes int64) error {
	if s.capacity > 0 && bytes > s.capacity {
		return fault.New(fault.TooLarge, "past the test's capacity")
	}
	s.reserved.Store(max(bytes, s.reserved.Load()))
	return nil
}

func (s *testStaging) ReserveInodes(inodes int64) error {
	s.inodes.Store(max(inodes, s.inodes.Load()))
	return nil
}

func (s *testStaging) Predecessor() (dataPath, metaDir string, ok bool) {
	if s.predecessor == nil {
		return "", "", false
	}
	return s.predecessor.DataPath(), s.predecessor.MetaDir(), true
}

func (s *testStaging) requireFile(t *testing.T, want []byte) {
	t.Helper()
	require.Equal(t, files{".": string(want)}.summary(), readFiles(t, s.DataPath()).summary())
}

func (s *testStaging) requireTree(t *testing.T, want files) {
	t.Helper()
	require.Equal(t, want.summary(), readFiles(t, s.DataPath()).summary())
}

// files maps a path to its bytes, or to linkTo and a link's text.
type files map[string]string

const linkTo = "-> "

func (f files) summary() files {
	short := maps.Clone(f)
	for name, data := range f {
		if len(data) > 100 {
			short[name] = fmt.Sprint(len(data), " bytes, ", sha256Of([]byte(data)))
		}
	}
	return short
}

// readFiles checks the modes too.
func readFiles(t *testing.T, top string) files {
	t.Helper()
	found := files{}
	require.NoError(t, filepath.Walk(top, func(full string, info fs.FileInfo, err error) error {
		require.NoError(t, err)
		name, _ := filepath.Rel(top, full)
		switch info.Mode() {
		case fs.ModeDir | content.DirectoryMode:
		case fs.ModeSymlink | 0o777:
			text, err := os.Readlink(full)
			found[name] = linkTo + text
			return err
		default:
			require.EqualValues(t, content.FileMode, info.Mode(), name)
			data, err := os.ReadFile(full)
			found[name] = string(data)
			return err
		}
		return nil
	}))
	return found
}

func sha256Of(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func tarGzOf(t *testing.T, members files) []byte {
	t.Helper()
	var out bytes.Buffer
	packer, _ := gzip.NewWriterLevel(&out, gzip.NoCompression)
	w := tar.NewWriter(packer)
	for _, name := range slices.Sorted(maps.Keys(members)) {
		header, data := &tar.Header{Name: name, Mode: 0o600, Format: tar.FormatGNU}, members[name]
		if text, isLink := strings.CutPrefix(data, linkTo); isLink {
			header.Typeflag, header.Linkname, data = tar.TypeSymlink, text, ""
		}
		header.Size = int64(len(data))
		require.NoError(t, w.WriteHeader(header))
		_, err := io.WriteString(w, data)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	require.NoError(t, packer.Close())
	return out.Bytes()
}

func requireFault(t *testing.T, err error, reason fault.Reason, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.Equal(t, reason, fault.ReasonOf(err), err)
}

// quirk answers a request in the origin's stead. The request that pins a file is number 1.
type quirk func(w http.ResponseWriter, r *http.Request, number int64, plain *testorigin.Server)

// site is an origin behind a quirk.
type site struct {
	*testorigin.Server
	url string
}

func newSite(t *testing.T, answer quirk) site {
	t.Helper()
	plain, err := testorigin.Start("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(plain.Down)
	if answer == nil {
		return site{plain, plain.URL("")}
	}
	var requests atomic.Int64
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { answer(w, r, requests.Add(1), plain) }))
	t.Cleanup(front.Close)
	return site{plain, front.URL + "/"}
}

// publish serves data as "file", and pins it.
func (s site) publish(t *testing.T, data []byte) pinned {
	t.Helper()
	s.Put("file", data)
	return pin(t, s.url+"file", nil)
}

// pinned is a file as the controller hands it to an agent.
type pinned struct {
	source.Source
	blobs []content.Blob
}

func pin(t *testing.T, raw string, secret source.Secret) pinned {
	t.Helper()
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	network, err := source.NewNetwork(source.Policy{})
	require.NoError(t, err)
	src, err := web.New(source.Config{URI: uri, Secret: secret, Network: network})
	require.NoError(t, err)
	t.Cleanup(func() { _ = src.Close() })
	resolved, err := src.Resolve(t.Context(), nil)
	require.NoError(t, err)
	return pinned{src, resolved.Blobs}
}

func (p pinned) fill(ctx context.Context, s *testStaging, entry content.Entry) error {
	_, err := s.run(ctx, entry, listing.Of(p.blobs...), fixed.Config(p))
	return err
}

// fillWithin is fill with less patience.
func (p pinned) fillWithin(ctx context.Context, s *testStaging, stall, giveUp time.Duration) error {
	config := fixed.Config(p)
	config.Timeouts.Stall, config.Timeouts.GiveUp = stall, giveUp
	_, err := s.run(ctx, aFile, listing.Of(p.blobs...), config)
	return err
}

func (p pinned) requireFills(t *testing.T, want []byte) {
	t.Helper()
	s := newStage(t)
	require.NoError(t, p.fill(t.Context(), s, aFile))
	s.requireFile(t, want)
}

// edited changes a response's header just before it is sent.
type edited struct {
	http.ResponseWriter
	edit func(http.Header)
}

func (e edited) WriteHeader(status int) {
	e.edit(e.Header())
	e.ResponseWriter.WriteHeader(status)
}

// broken sends so many bytes of a body, then calls end and drops the connection.
type broken struct {
	http.ResponseWriter
	left int
	end  func()
}

func (b *broken) Write(p []byte) (int, error) {
	if len(p) <= b.left {
		b.left -= len(p)
		return b.ResponseWriter.Write(p)
	}
	_, _ = b.ResponseWriter.Write(p[:b.left])
	_ = http.NewResponseController(b.ResponseWriter).Flush()
	if b.end != nil {
		b.end()
	}
	panic(http.ErrAbortHandler)
}

func withoutLength(w http.ResponseWriter) http.ResponseWriter {
	return edited{w, func(h http.Header) { h.Del("Content-Length") }}
}
