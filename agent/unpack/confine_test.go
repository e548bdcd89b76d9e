package unpack

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
)

// yard is a directory to unpack into, with neighbours that must stay as they are.
type yard struct{ top, dir, neighbour string }

// yardDepth keeps whatever a fuzzed path can climb to within the yard, even if confinement were broken.
const yardDepth = 8

func newYard(t *testing.T) yard {
	top := t.TempDir()
	parent := filepath.Join(top, strings.Repeat("up/", yardDepth))
	y := yard{top, filepath.Join(parent, "in"), filepath.Join(parent, "out")}
	require.NoError(t, os.MkdirAll(y.dir, 0o700))
	require.NoError(t, os.Mkdir(y.neighbour, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(y.neighbour, "f"), []byte("mine"), 0o600))
	return y
}

func (y yard) surroundings(t *testing.T) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.Walk(y.top, func(name string, info fs.FileInfo, err error) error {
		if name == y.dir {
			return filepath.SkipDir
		}
		if err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			found[name] = fmt.Sprint(stat.Ino, stat.Mode, stat.Nlink, stat.Size, stat.Mtim, stat.Ctim)
		}
		return err
	}))
	return found
}

func (y yard) unpack(t *testing.T, archive []byte, opts Options) error {
	before := y.surroundings(t)
	err := Into(t.Context(), y.dir, inputOf(archive), opts)
	require.Equal(t, before, y.surroundings(t))
	return err
}

func TestEntriesThatWouldLandOutside(t *testing.T) {
	y := newYard(t)
	for name, list := range map[string][]member{
		"parent":          {regular("../out/f", "x")},
		"parent, further": {regular("a/../../out/f", "x")},
		"directory":       {directory("..")},
		"relative link":   {symlink("rel", "../out"), regular("rel/f", "x")},
		"absolute link":   {symlink("abs", y.neighbour), regular("abs/f", "x")},
		"chain of links":  {symlink("here", "."), symlink("here/up", ".."), directory("up/out/new")},
	} {
		for family, pack := range packers {
			t.Run(name+"/"+family, func(t *testing.T) {
				requireFault(t, y.unpack(t, pack(t, list...), Options{}), fault.BadArchive, "outside")
			})
		}
	}
	for _, archive := range [][]byte{
		tarOf(t, hardLink("h", "../out/f")),
		tarOf(t, symlink("l", "../out"), hardLink("h", "l/f")),
		zipWith(t, fromWindows, regular(`..\out\f`, "x")),
	} {
		requireFault(t, y.unpack(t, archive, Options{}), fault.BadArchive, "outside")
	}
}

func TestLinksThatLeadOutsideAreReplacedNotFollowed(t *testing.T) {
	y := newYard(t)
	require.NoError(t, y.unpack(t, tarOf(t, symlink("f", y.neighbour+"/f"), symlink("d", y.neighbour), symlink("full/l", y.neighbour)), Options{}))
	require.NoError(t, y.unpack(t, tarOf(t, regular("f", "1"), directory("d"), regular("d/f", "2"), regular("full", "3")), Options{}))
	requireTree(t, layout{"f": "1", "d/f": "2", "full": "3"}, y.dir)
}

func TestDiskRefusesWhatTreeWouldHaveCaught(t *testing.T) {
	y := newYard(t)
	require.NoError(t, os.Symlink(y.neighbour, filepath.Join(y.dir, "l")))
	d, err := openDisk(y.dir)
	require.NoError(t, err)
	defer d.close()
	before := y.surroundings(t)
	for _, dir := range []string{"l", "../out", y.neighbour} {
		assert.Error(t, d.writeFile(dir+"/new", packedAt, func(*output) error { return nil }))
		assert.Error(t, d.mkdir(dir+"/new"))
		assert.Error(t, d.symlink(dir+"/new", "x", packedAt))
		assert.Error(t, d.link("new", dir+"/f"))
		assert.Error(t, d.finishDir(dir, packedAt))
		assert.Error(t, d.root.RemoveAll(dir+"/f"))
	}
	assert.Equal(t, before, y.surroundings(t))
}

// FuzzPaths takes an archive as lines of "KIND NAME TARGET", with tar's type flags. A leading slash stands for the yard's neighbour.
func FuzzPaths(f *testing.F) {
	for _, seed := range []string{
		"0 ../out/f",
		"2 l ../out\n0 l/f",
		"2 l /\n5 l/d\n1 h l/f",
		"2 a .\n2 a/b ..\n6 b/out/f",
		"5 d\n2 d/up ..\n2 d/up/d /\n0 d/f",
		"2 l /f\n1 h l\n0 h\n5 l",
		"0 a/b/c\n1 a a/b/c",
		"0 ./a//b\n0 a\n5 a/\n0 /a/.",
	} {
		f.Add(seed, uint8(0))
		f.Add(seed, uint8(1))
	}
	f.Fuzz(func(t *testing.T, script string, strip uint8) {
		if strings.Count(script, "..") > yardDepth || len(script) > 1000 {
			return
		}
		y := newYard(t)
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for line := range strings.SplitSeq(script, "\n") {
			words := append(strings.Fields(line), "0", "", "")[:3]
			for i, word := range words {
				if i > 0 && strings.HasPrefix(word, "/") {
					words[i] = y.neighbour + word
				}
			}
			m := special(words[0][0], words[1], words[2])
			_ = w.WriteHeader(&m.Header) // a line that tar cannot express is left out
		}
		if w.Close() != nil {
			return
		}
		// The second time, the links are those of an earlier layer.
		for range 2 {
			if err := y.unpack(t, archive.Bytes(), Options{StripComponents: int(strip % 3)}); err != nil {
				require.Equal(t, fault.BadArchive, fault.ReasonOf(err), err)
			}
		}
	})
}
