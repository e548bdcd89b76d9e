package unpack

import (
	"archive/tar"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/spill"
)

func TestStripComponentsAsWithGNUTar(t *testing.T) {
	files := layout{"top/bin/run": "1", "top/._bin": "2", "top/.DS_Store": "3", "top/l": linkTo("bin/run"), "._top": "4", ".DS_Store": "5"}
	for _, script := range []string{
		"tar cf $OUT .",
		"tar cf $OUT ._top .DS_Store top",
		"bsdtar cf $OUT ./top",
		"tar cf $OUT top/bin/run top/bin/same top/l",
		"tar cf $OUT top; echo new >top/bin/run; tar rf $OUT top/bin/run",
	} {
		archive := packedBy(t, "ln top/bin/run top/bin/same; "+script, files)
		for _, strip := range []int{1, 2} {
			t.Run(fmt.Sprint(script, " ", strip), func(t *testing.T) {
				requireSameAs(t, archive, Options{StripComponents: strip}, "tar", fmt.Sprint("--strip-components=", strip), "-xf")
			})
		}
	}
}

func TestStripComponentsLeavesOutFindersFolder(t *testing.T) {
	// The program has its folder's name, so it would meet __MACOSX/tool.
	finder := []member{
		regular("tool/tool", "program"), regular("tool/lib/a", "1"), regular(".DS_Store", "x"), directory("__MACOSX"),
		regular("__MACOSX/._tool", "x"), directory("__MACOSX/tool"), regular("__MACOSX/tool/lib/._a", "x"),
	}
	dotted := slices.Clone(finder)
	for i := range dotted {
		dotted[i].Name = "./" + dotted[i].Name
	}
	for family, pack := range packers {
		t.Run(family, func(t *testing.T) {
			want := layout{"tool": "program", "lib/a": "1"}
			requireTree(t, want, unpacked(t, pack(t, finder...), Options{StripComponents: 1}))
			requireTree(t, want, unpacked(t, pack(t, dotted...), Options{StripComponents: 2}))
			requireTree(t, layout{"a": "1"}, unpacked(t, pack(t, finder...), Options{StripComponents: 2}))
			assert.FileExists(t, unpacked(t, pack(t, finder...), Options{})+"/__MACOSX/._tool", "as with unzip")

			flat := pack(t, regular("data.csv", "1"), regular("__MACOSX/._data.csv", "x"))
			requireFault(t, refusal(t, flat, Options{StripComponents: 1}), fault.BadArchive, "strips every entry")
		})
	}
}

func TestEntriesThatMeetAfterStrippingAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		list           []member
		earlier, later string
	}{
		"two files":           {[]member{regular("a/x", "1"), regular("b/x", "2")}, "a/x", "b/x"},
		"two later folders":   {[]member{regular("a/w", "0"), regular("b/d/x", "1"), regular("c/d/x", "2")}, "b/d/x", "c/d/x"},
		"back to the first":   {[]member{regular("a/w", "0"), regular("b/x", "1"), regular("a/x", "2")}, "b/x", "a/x"},
		"a dot and a folder":  {[]member{regular("./x", "1"), regular("b/x", "2")}, "./x", "b/x"},
		"file and link":       {[]member{regular("a/x", "1"), symlink("b/x", "y")}, "a/x", "b/x"},
		"link and directory":  {[]member{symlink("a/x", "y"), directory("b/x")}, "a/x", "b/x"},
		"file and directory":  {[]member{regular("a/x", "1"), directory("b/x")}, "a/x", "b/x"},
		"file and a parent":   {[]member{regular("a/x", "1"), regular("b/x/y", "2")}, "a/x", "b/x/y"},
		"a parent and a file": {[]member{regular("a/w", "0"), regular("b/x/y", "1"), regular("a/x", "2")}, "b/x", "a/x"},
		"through a link":      {[]member{regular("a/d/x", "1"), symlink("a/l", "d"), regular("b/l/x", "2")}, "a/d/x", "b/l/x"},
	} {
		for family, pack := range packers {
			t.Run(name+"/"+family, func(t *testing.T) {
				err := refusal(t, pack(t, c.list...), Options{StripComponents: 1})
				requireFault(t, err, fault.BadArchive, "stripComponents")
				assert.ErrorContains(t, err, `"`+c.earlier)
				assert.ErrorContains(t, err, `"`+c.later)
			})
		}
	}
	for _, later := range []member{hardLink("b/x", "a/y"), special(tar.TypeFifo, "b/x", "")} {
		err := refusal(t, tarOf(t, regular("a/x", "1"), regular("a/y", "2"), later), Options{StripComponents: 1})
		requireFault(t, err, fault.BadArchive, `"a/x" and "b/x"`)
	}
}

func TestStrippedFoldersAreMerged(t *testing.T) {
	list := []member{
		directory("a"), directory("a/bin"), regular("a/bin/x", "old"), regular("a/.DS_Store", "first"), regular("a/._bin", "first"),
		directory("b"), directory("b/bin"), regular("b/bin/y", "old"), regular("b/.DS_Store", "second"), regular("b/._bin", "second"),
		regular("a//bin/x", "new"), regular("/b/bin/y", "new"),
	}
	want := layout{"bin/x": "new", "bin/y": "new", ".DS_Store": "first", "._bin": "first"}
	for _, pack := range packers {
		requireTree(t, want, unpacked(t, pack(t, list...), Options{StripComponents: 1}))
	}
}

func TestCollisionIsFoundAmongMoreNamesThanMemoryHolds(t *testing.T) {
	folder := strings.Repeat("n", 3000)
	var list []member
	for i := range 2 * spill.MemoryLimit / len(folder) {
		list = append(list, regular(fmt.Sprint(folder, i, "/file", i), ""))
	}
	var granted meter
	assert.Len(t, readLayout(t, unpacked(t, zipOf(t, list...), Options{StripComponents: 1, Grow: granted.grow})), len(list))
	assert.Greater(t, granted.bytes, int64(spill.MemoryLimit), "the names on disk are paid for")

	err := refusal(t, tarOf(t, append(list, regular("last/file7", ""))...), Options{StripComponents: 1})
	require.ErrorContains(t, err, `n7/file7" and "last/file7"`)
}
