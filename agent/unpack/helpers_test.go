package unpack

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

var packedAt = time.Unix(1_600_000_000, 0)

// layout maps a path to a file's bytes, to linkTo(text), or to aDir.
type layout map[string]string

const (
	aDir       = "\x00dir"
	linkPrefix = "\x00link "
)

func linkTo(text string) string { return linkPrefix + text }

// summary adds the implied directories, and hashes long files so that a failure is readable.
func (l layout) summary() layout {
	out := layout{}
	for name, value := range l {
		if len(value) > 200 {
			value = fmt.Sprintf("%d bytes, %x", len(value), sha256.Sum256([]byte(value)))
		}
		out[name] = value
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			out[dir] = aDir
		}
	}
	return out
}

func walk(t testing.TB, dir string, visit func(name string, info fs.FileInfo)) {
	t.Helper()
	require.NoError(t, filepath.Walk(dir, func(full string, info fs.FileInfo, err error) error {
		if err == nil && full != dir {
			visit(full[len(dir)+1:], info)
		}
		return err
	}))
}

func readLayout(t testing.TB, dir string) layout {
	t.Helper()
	found := layout{}
	walk(t, dir, func(name string, info fs.FileInfo) {
		switch info.Mode().Type() {
		case fs.ModeDir:
			found[name] = aDir
		case fs.ModeSymlink:
			text, err := os.Readlink(filepath.Join(dir, name))
			require.NoError(t, err)
			found[name] = linkTo(text)
		default:
			require.True(t, info.Mode().IsRegular(), name)
			found[name] = string(readFile(t, filepath.Join(dir, name)))
		}
	})
	return found
}

// requireTree checks the modes too.
func requireTree(t testing.TB, want layout, dir string) {
	t.Helper()
	require.Equal(t, want.summary(), readLayout(t, dir).summary())
	modes := []fs.FileMode{0o755, fs.ModeDir | 0o755, fs.ModeSymlink | 0o777}
	walk(t, dir, func(name string, info fs.FileInfo) { require.Contains(t, modes, info.Mode(), name) })
}

func requireFault(t testing.TB, err error, reason fault.Reason, text string) {
	t.Helper()
	require.ErrorContains(t, err, text)
	require.Equal(t, reason, fault.ReasonOf(err), err)
}

func readFile(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(name)
	require.NoError(t, err)
	return data
}

func lstat(t testing.TB, elements ...string) fs.FileInfo {
	t.Helper()
	info, err := os.Lstat(filepath.Join(elements...))
	require.NoError(t, err)
	return info
}

type testInput struct {
	io.Reader
	whole func() (io.ReaderAt, int64, error)
}

func (in testInput) Whole(context.Context) (io.ReaderAt, int64, error) { return in.whole() }

func inputOf(data []byte) testInput {
	return testInput{bytes.NewReader(data), func() (io.ReaderAt, int64, error) { return bytes.NewReader(data), int64(len(data)), nil }}
}

func unpacked(t testing.TB, archive []byte, opts Options) string {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, Into(t.Context(), dir, inputOf(archive), opts))
	return dir
}

func refusal(t testing.TB, archive []byte, opts Options) error {
	return Into(t.Context(), t.TempDir(), inputOf(archive), opts)
}

// member is an entry of a hand-made archive.
type member struct {
	tar.Header
	body string
}

func regular(name, body string) member {
	return member{tar.Header{Typeflag: tar.TypeReg, Name: name, Size: int64(len(body)), Mode: 0o644, ModTime: packedAt}, body}
}

func special(kind byte, name, target string) member {
	return member{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o755, ModTime: packedAt}}
}

func directory(name string) member        { return special(tar.TypeDir, name, "") }
func symlink(name, text string) member    { return special(tar.TypeSymlink, name, text) }
func hardLink(name, target string) member { return special(tar.TypeLink, name, target) }

func (m member) with(mode int64, uid int) member {
	m.Mode, m.Uid = mode, uid
	return m
}

func members(files layout) (list []member) {
	for name, body := range files {
		list = append(list, regular(name, body))
	}
	return list
}

func tarOf(t testing.TB, list ...member) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, m := range list {
		require.NoError(t, w.WriteHeader(&m.Header))
		_, err := io.WriteString(w, m.body)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return out.Bytes()
}

func zipOf(t testing.TB, list ...member) []byte {
	t.Helper()
	return zipWith(t, func(*zip.FileHeader) {}, list...)
}

func zipWith(t testing.TB, adjust func(*zip.FileHeader), list ...member) []byte {
	t.Helper()
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	for _, m := range list {
		header := &zip.FileHeader{Name: m.Name, Method: zip.Deflate, Modified: m.ModTime}
		header.SetMode(m.FileInfo().Mode())
		if m.Typeflag == tar.TypeDir {
			header.Name += "/"
		}
		adjust(header)
		body, err := w.CreateHeader(header)
		require.NoError(t, err)
		_, err = io.WriteString(body, m.body+m.Linkname)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return out.Bytes()
}

func fromWindows(header *zip.FileHeader) { header.CreatorVersion, header.ExternalAttrs = 0, 0 }
func stored(header *zip.FileHeader)      { header.Method = zip.Store }

// packers make an archive of each family.
var packers = map[string]func(testing.TB, ...member) []byte{"tar": tarOf, "zip": zipOf}

func gzipOf(t testing.TB, data []byte) []byte {
	t.Helper()
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(data)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return out.Bytes()
}

// piped returns what a program makes of data.
func piped(t testing.TB, data []byte, program string, args ...string) []byte {
	t.Helper()
	cmd := exec.Command(need.Program(t, program), args...)
	cmd.Stdin = bytes.NewReader(data)
	out, err := cmd.Output()
	require.NoError(t, err)
	return out
}

// packedBy returns the file $OUT that a script writes, run in a directory that holds files.
func packedBy(t testing.TB, script string, files layout) []byte {
	t.Helper()
	for word := range strings.FieldsSeq(script) {
		switch word {
		case "tar", "bsdtar", "zip", "7z", "zstd", "xz", "bzip2", "git":
			need.Program(t, word)
		}
	}
	dir, out := t.TempDir(), filepath.Join(t.TempDir(), "packed.out")
	for name, value := range files {
		full := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(full), 0o755))
		if text, isLink := strings.CutPrefix(value, linkPrefix); isLink {
			require.NoError(t, os.Symlink(text, full))
		} else if value == aDir {
			require.NoError(t, os.MkdirAll(full, 0o755))
		} else {
			require.NoError(t, os.WriteFile(full, []byte(value), 0o644))
			require.NoError(t, os.Chtimes(full, packedAt, packedAt))
		}
	}
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, []string{"OUT=" + out, "PATH=" + os.Getenv("PATH"), "LC_ALL=C.UTF-8"}
	said, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", said)
	return readFile(t, out)
}

// noise is size bytes that do not compress.
func noise(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return string(data)
}
