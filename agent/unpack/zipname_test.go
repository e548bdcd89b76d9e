package unpack

import (
	"archive/zip"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/japanese"
	"golang.org/x/text/encoding/simplifiedchinese"

	"github.com/jobcache/jobcache/internal/fault"
)

func unflagged(header *zip.FileHeader) { header.NonUTF8 = true }

func unflaggedFromWindows(header *zip.FileHeader) {
	fromWindows(header)
	unflagged(header)
}

// encodedZip has a file for each name, which holds that name in UTF-8.
func encodedZip(t *testing.T, adjust func(*zip.FileHeader), codePage encoding.Encoding, names ...string) []byte {
	var list []member
	for _, name := range names {
		raw, err := codePage.NewEncoder().String(name)
		require.NoError(t, err)
		list = append(list, regular(raw, name))
	}
	return zipWith(t, adjust, list...)
}

func TestZipNamesThatComeOutRight(t *testing.T) {
	western := []string{"Résumé/Größe.txt", "Résumé/señor ação.txt", `Menü\Résumé\Größe.txt`, `Menü\Fuß\1`, `CAFÉ\a`, `2à\b`}
	unicode := append([]string{"音频/测试.wav", `音\1.wav`}, western...)
	for name, c := range map[string]struct {
		adjust   func(*zip.FileHeader)
		codePage encoding.Encoding
		names    []string
	}{
		"code page 850":                {unflaggedFromWindows, charmap.CodePage850, western},
		"code page 850 from Unix":      {unflagged, charmap.CodePage850, western[:2]},
		"UTF-8 from Windows":           {fromWindows, encoding.Nop, append(unicode, "\ufffd")},
		"unflagged UTF-8 from Windows": {unflaggedFromWindows, encoding.Nop, unicode},
		"unflagged UTF-8 from macOS":   {unflagged, encoding.Nop, []string{"音频/测试.wav", "Re\u0301sume\u0301/😀"}},
	} {
		t.Run(name, func(t *testing.T) {
			want := layout{}
			for _, name := range c.names {
				want[strings.ReplaceAll(name, `\`, "/")] = name
			}
			requireTree(t, want, unpacked(t, encodedZip(t, c.adjust, c.codePage, c.names...), Options{}))
		})
	}
}

// docs/archives.md gives these examples of what the rules cannot get right.
func TestZipNamesThatComeOutWrong(t *testing.T) {
	for _, c := range []struct {
		codePage   encoding.Encoding
		name, want string
	}{
		{simplifiedchinese.GBK, "音频/1.wav", "Ê¶Ƶ/1.wav"},
		{japanese.ShiftJIS, "表.txt", "ò/.txt"},
		{japanese.ShiftJIS, "表", "ò"},
	} {
		requireTree(t, layout{c.want: c.name}, unpacked(t, encodedZip(t, unflaggedFromWindows, c.codePage, c.name), Options{}))
	}
}

func TestZipLinksFollowTheirDecodedTargets(t *testing.T) {
	archive := zipOf(t, regular("caf\x82", "x"), symlink("l", "caf\x82"))
	requireTree(t, layout{"café": "x", "l": linkTo("café")}, unpacked(t, archive, Options{}))
}

func TestZipUnicodePathField(t *testing.T) {
	const raw = "\xd2\xf4\xc6\xb5\\\x81\x5c"
	withField := func(nameAtPacking string) []byte {
		return zipWith(t, func(header *zip.FileHeader) {
			fromWindows(header)
			field := append(le.AppendUint32([]byte{1}, crc32.ChecksumIEEE([]byte(nameAtPacking))), `音频\乗`...)
			header.Extra = append(le.AppendUint16([]byte("\x75\x70"), uint16(len(field))), field...)
		}, regular(raw, "x"))
	}
	requireTree(t, layout{"音频/乗": "x"}, unpacked(t, withField(raw), Options{}))
	withoutField := readLayout(t, unpacked(t, zipWith(t, fromWindows, regular(raw, "x")), Options{}))
	requireTree(t, withoutField, unpacked(t, withField("renamed since"), Options{}))
}

// requireSameShape checks that the names are UTF-8, and that each original path has exactly one path in dir.
func requireSameShape(t *testing.T, dir string, originals []string) {
	t.Helper()
	decoded, files := map[string]string{}, 0
	for name, original := range readLayout(t, dir) {
		require.True(t, utf8.ValidString(name), "%q", name)
		if original == aDir {
			continue
		}
		files++
		theirs, ours := strings.Split(strings.ReplaceAll(original, `\`, "/"), "/"), strings.Split(name, "/")
		require.Len(t, ours, len(theirs), "%s became %s", original, name)
		for i := range theirs {
			from, to := strings.Join(theirs[:i+1], "/"), strings.Join(ours[:i+1], "/")
			if earlier, seen := decoded[from]; seen {
				require.Equal(t, earlier, to, "%s has two names", from)
			}
			decoded[from] = to
		}
	}
	require.Equal(t, len(originals), files)
}

func TestZipInADoubleByteCodePageKeepsItsShape(t *testing.T) {
	// The second byte of 乗 in GBK, and of 表 and ソ in Shift-JIS, is that of a backslash.
	for codePage, names := range map[encoding.Encoding][]string{
		simplifiedchinese.GBK: {"音频/1.wav", "音频/测试.wav", `音频\2.wav`, "大乗/大乗", "dir/乗/乗.txt"},
		japanese.ShiftJIS:     {"ソフト/予定表.xlsx", "ソフト/表.txt", "表/b.txt", "表/パソコン"},
	} {
		t.Run(fmt.Sprint(codePage), func(t *testing.T) {
			requireSameShape(t, unpacked(t, encodedZip(t, unflaggedFromWindows, codePage, names...), Options{}), names)
		})
	}
}

func TestZipWithRandomGBKNamesKeepsItsShape(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func() string {
		letters := make([]rune, 1+random.IntN(4))
		for i := range letters {
			letters[i] = '一' + random.Int32N(20_000)
		}
		return string(letters)
	}
	var names []string
	for range 50 {
		folder := word()
		for i := range 10 {
			names = append(names, fmt.Sprint(folder, "/", word(), i))
		}
	}
	requireSameShape(t, unpacked(t, encodedZip(t, unflaggedFromWindows, simplifiedchinese.GBK, names...), Options{}), names)
}

func TestZipNamesNeverBecomeOne(t *testing.T) {
	for _, pair := range [][2]string{{"caf\x82", "café"}, {"café", "caf\x82"}, {"\x82é", "é\x82"}, {`a\b`, "a/b"}} {
		err := refusal(t, zipWith(t, unflaggedFromWindows, regular(pair[0], "1"), regular(pair[1], "2")), Options{})
		requireFault(t, err, fault.BadArchive, quote(pair[0]))
		assert.ErrorContains(t, err, quote(pair[1]))
	}
	repeated := zipWith(t, fromWindows, regular("caf\x82", "old"), regular("caf\x82", "new"))
	requireTree(t, layout{"café": "new"}, unpacked(t, repeated, Options{}))
}
