package unpack

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestLaterEntriesReplaceEarlierOnes(t *testing.T) {
	for name, c := range map[string]struct {
		first, second []member
		want          layout
	}{
		"file by directory": {[]member{regular("a", "1")}, []member{directory("a"), regular("a/b", "2")}, layout{"a/b": "2"}},
		"file by link":      {[]member{regular("a", "1")}, []member{symlink("a", "b")}, layout{"a": linkTo("b")}},
		"directory by file": {[]member{regular("a/b/c", "1")}, []member{regular("a", "2")}, layout{"a": "2"}},
		"directory by link": {
			[]member{regular("a/b", "1"), directory("c")}, []member{symlink("a", "c"), regular("a/b", "2")},
			layout{"a": linkTo("c"), "c/b": "2"},
		},
		"link by file": {[]member{regular("b", "1"), symlink("a", "b")}, []member{regular("a", "2")}, layout{"a": "2", "b": "1"}},
		"link by directory": {
			[]member{directory("b"), symlink("a", "b")}, []member{directory("a"), regular("a/f", "2")},
			layout{"a/f": "2", "b": aDir},
		},
		"file through a link": {
			[]member{regular("lib/x", "1"), symlink("usr/lib64", "../lib")}, []member{regular("usr/lib64/x", "2"), regular("usr/lib64/new/y", "3")},
			layout{"lib/x": "2", "lib/new/y": "3", "usr/lib64": linkTo("../lib")},
		},
		"directory by directory": {[]member{regular("a/b", "1")}, []member{directory("a")}, layout{"a/b": "1"}},
	} {
		for family, pack := range packers {
			t.Run(name+"/"+family, func(t *testing.T) {
				requireTree(t, c.want, unpacked(t, pack(t, append(c.first, c.second...)...), Options{}))

				layered := unpacked(t, pack(t, c.first...), Options{})
				require.NoError(t, Into(t.Context(), layered, inputOf(pack(t, c.second...)), Options{}))
				requireTree(t, c.want, layered)
			})
		}
	}
}

func TestOrderSurvivesParallelWrites(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	list := []member{directory("d"), symlink("alias", "d")}
	want := layout{"alias": linkTo("d"), "d": aDir}
	for i := range 2000 {
		base, other := fmt.Sprint(random.IntN(400)), fmt.Sprint(random.IntN(400))
		name := []string{"d/", "alias/"}[random.IntN(2)] + base
		if body, exists := want["d/"+other]; exists && i%50 == 0 {
			list, want["d/"+base] = append(list, hardLink(name, "alias/"+other)), body
		} else {
			body := strings.Repeat(fmt.Sprint(i), random.IntN(5000))
			list, want["d/"+base] = append(list, regular(name, body)), body
		}
	}
	requireTree(t, want, unpacked(t, tarOf(t, list...), Options{}))
}

func TestStripComponents(t *testing.T) {
	list := []member{directory("top"), regular("README", "gone"), regular("top//bin/x", "1"), regular("./dot", "2"), symlink("/top/l", "top/bin")}
	for family, pack := range packers {
		t.Run(family, func(t *testing.T) {
			requireTree(t, layout{"bin/x": "1", "dot": "2", "l": linkTo("top/bin")}, unpacked(t, pack(t, list...), Options{StripComponents: 1}))
			requireTree(t, layout{"x": "1"}, unpacked(t, pack(t, list...), Options{StripComponents: 2}))
			requireFault(t, refusal(t, pack(t, list...), Options{StripComponents: 3}), fault.BadArchive, "stripComponents: 3 strips every entry")
		})
	}
	dir := unpacked(t, tarOf(t, regular("top/a", "1"), hardLink("top/b", "top/a")), Options{StripComponents: 1})
	assert.True(t, os.SameFile(lstat(t, dir, "a"), lstat(t, dir, "b")))
	err := refusal(t, tarOf(t, regular("a", "1"), hardLink("top/b", "a")), Options{StripComponents: 1})
	requireFault(t, err, fault.BadArchive, "which stripComponents strips")
}

func TestModesIgnoreTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	for _, pack := range packers {
		dir := unpacked(t, pack(t, members(plain)...), Options{})
		requireTree(t, plain, dir)
		assert.Equal(t, fs.ModeDir|0o755, lstat(t, dir).Mode())
	}
}

func TestOwnersAndDevicesAreDropped(t *testing.T) {
	dir := unpacked(t, tarOf(t, regular("f", "x").with(0o600, 501), regular("dev/null", "old"),
		special(tar.TypeChar, "dev/null", ""), special(tar.TypeBlock, "dev/sda", ""), hardLink("disk", "dev/sda")), Options{})
	requireTree(t, layout{"f": "x", "dev": aDir}, dir)
	assert.EqualValues(t, os.Geteuid(), lstat(t, dir, "f").Sys().(*syscall.Stat_t).Uid)
}

func TestMtimesAreKept(t *testing.T) {
	list := []member{directory("d"), regular("d/small", "x"), regular("d/large", noise(1, bufferSize+1)), symlink("d/link", "small")}
	// These overflow the memory of directories, so that d is forgotten and entered again.
	deep := strings.Repeat("n", 250)
	for name := deep; len(name) < 3500; name += "/" + deep {
		list = append(list, directory(name))
	}
	for i, parent := 0, list[len(list)-1].Name; i < maxDirsBytes/len(parent)+1; i++ {
		list = append(list, directory(fmt.Sprint(parent, "/", i)))
	}
	list = append(list, regular("d/late", "x"))
	for family, pack := range packers {
		t.Run(family, func(t *testing.T) {
			dir := unpacked(t, pack(t, list...), Options{})
			require.NoError(t, Into(t.Context(), dir, inputOf(pack(t, regular("d/next-layer", "x"))), Options{}))
			walk(t, dir, func(name string, info fs.FileInfo) { require.Equal(t, packedAt, info.ModTime(), name) })
		})
	}
}

func TestMtimesInEveryForm(t *testing.T) {
	const touch = "touch -d @1600000001.5 f; "
	for script, want := range map[string]time.Time{
		touch + "tar cf $OUT --format=pax f":      time.Unix(1_600_000_001, 5e8),
		touch + "TZ=JST-9 zip -q $OUT f":          time.Unix(1_600_000_001, 0),
		touch + "TZ=JST-9 7z a -tzip -mtc $OUT f": time.Unix(1_600_000_001, 5e8),
		"TZ=UTC zip -qX $OUT f":                   packedAt,
		"tar cf $OUT --mtime=@0 f":                time.Unix(0, 0),
	} {
		assert.Equal(t, want, lstat(t, unpacked(t, packedBy(t, script, layout{"f": "x"}), Options{}), "f").ModTime(), script)
	}
}

// meter is a Grow that counts.
type meter struct{ calls, bytes int64 }

func (m *meter) grow(bytes int64) error {
	m.calls++
	m.bytes += bytes
	return nil
}

func TestSparseFilesStaySparse(t *testing.T) {
	for _, format := range []string{"gnu", "pax"} {
		var granted meter
		archive := packedBy(t, "truncate -s 16M f; echo middle >>f; truncate -s 32M f; tar cSf $OUT f --format="+format, nil)
		dir := unpacked(t, archive, Options{Grow: granted.grow})
		info := lstat(t, dir, "f")
		assert.EqualValues(t, 32<<20, info.Size())
		assert.Equal(t, "\x00middle\n\x00", string(readFile(t, dir+"/f")[16<<20-1:][:9]))
		assert.Less(t, info.Sys().(*syscall.Stat_t).Blocks*512, int64(1<<20))
		assert.EqualValues(t, growStep, granted.bytes)
	}
}

func TestGrowCoversWhatIsUsed(t *testing.T) {
	list := []member{regular("large", noise(1, 2<<20+1)), symlink("long", strings.Repeat("x", 100)), symlink("short", "x"), directory("d0")}
	for i := range 500 {
		list = append(list, regular(fmt.Sprintf("d%d/f%d", i%10, i), "x"))
	}
	const used = 2<<20 + (1+1+10+500+2)*content.BlockSize // two blocks are for names

	var forTar, forZip meter
	unpacked(t, tarOf(t, list...), Options{Grow: forTar.grow})
	assert.GreaterOrEqual(t, forTar.bytes, int64(used))
	assert.LessOrEqual(t, forTar.bytes, int64(used+growStep))
	assert.LessOrEqual(t, forTar.calls, int64(4))

	unpacked(t, zipWith(t, stored, list...), Options{Grow: forZip.grow})
	assert.Equal(t, meter{calls: 1, bytes: used}, forZip)
}
