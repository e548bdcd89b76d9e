package unpack

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
)

// requireSameAs unpacks an archive here and with a real program, which gets the archive's path as its last argument.
func requireSameAs(t *testing.T, archive []byte, opts Options, program string, args ...string) {
	t.Helper()
	file, theirs := filepath.Join(t.TempDir(), "archive"), t.TempDir()
	require.NoError(t, os.WriteFile(file, archive, 0o644))
	cmd := exec.Command(need.Program(t, program), append(args, file)...)
	cmd.Dir, cmd.Env = theirs, []string{"PATH=" + os.Getenv("PATH"), "LC_ALL=C.UTF-8", "TZ=UTC"}
	said, err := cmd.CombinedOutput()
	if warned := program == "unzip" && cmd.ProcessState.ExitCode() == 1; !warned {
		require.NoError(t, err, "%s", said)
	}
	want := readLayout(t, theirs)
	require.NotEmpty(t, want, "%s", said)

	ours := unpacked(t, archive, opts)
	requireTree(t, want, ours)
	walk(t, theirs, func(name string, info fs.FileInfo) {
		if info.Mode().IsRegular() {
			assert.Equal(t, info.ModTime().Unix(), lstat(t, ours, name).ModTime().Unix(), "the mtime of %s", name)
		}
	})
}

// patchHeader returns a tar whose first header has text at an offset, and a new checksum.
func patchHeader(archive []byte, offset int, text string) []byte {
	archive = bytes.Clone(archive)
	copy(archive[offset:], text)
	copy(archive[148:], "        ")
	sum := 0
	for _, b := range archive[:tarBlockSize] {
		sum += int(b)
	}
	copy(archive[148:], fmt.Sprintf("%06o\x00", sum))
	return archive
}

func withoutEndBlocks(archive []byte) []byte { return archive[:len(archive)-2*tarBlockSize] }

func TestTarsOfOtherSystemsUnpackAsWithGNUTar(t *testing.T) {
	const sizeField, typeField, prefixField, starTrailerField = 124, 156, 345, 508
	bare := tarOf(t, regular("d/a", "1"), regular("b", noise(1, 700)))
	body, zeros := withoutEndBlocks(bare), make([]byte, tarBlockSize)
	solaris := patchHeader(tarOf(t, regular("données/"+strings.Repeat("n", 200), "long")), typeField, "X")
	global := func(key, value string) member {
		return member{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, PAXRecords: map[string]string{key: value}}}
	}
	exact := regular("exact", "2")
	exact.ModTime, exact.Format = packedAt.Add(time.Second/2), tar.FormatPAX
	star := patchHeader(patchHeader(bare, starTrailerField, "tar\x00"), prefixField+131, "13727410000 13727410000 ")

	for name, archive := range map[string][]byte{
		"Solaris X header":             solaris,
		"Solaris X header, later":      gzipOf(t, slices.Concat(body, solaris)),
		"a Solaris tar as a file":      tarOf(t, regular("inner.tar", string(solaris)), regular("block", string(solaris[:512]))),
		"Solaris ACL before its file":  slices.Concat(withoutEndBlocks(patchHeader(tarOf(t, regular("b", "acl")), typeField, "A")), bare),
		"star":                         patchHeader(star, prefixField, "prefix"),
		"contiguous file":              patchHeader(bare, typeField, "7"),
		"directory as a regular file":  patchHeader(tarOf(t, directory("d/"), regular("d/a", "1")), typeField, "0"),
		"directory with a size":        patchHeader(tarOf(t, directory("d/"), regular("d/a", "1")), sizeField, "00000010000"),
		"numbers padded with spaces":   patchHeader(bare, sizeField, "          1 "),
		"size in base 256":             patchHeader(bare, sizeField, "\x80"+strings.Repeat("\x00", 10)+"\x01"),
		"global comment":               tarOf(t, global("comment", "a commit"), regular("a", "1")),
		"global mtime":                 tarOf(t, global("mtime", "1500000000"), regular("a", "1"), exact),
		"stray byte in the end blocks": flipped(bare, -100),
		"stray byte, compressed":       gzipOf(t, flipped(bare, -512)),
		"one end block":                slices.Concat(body, zeros),
		"half an end block":            slices.Concat(body, zeros[:256]),
		"no end blocks, compressed":    gzipOf(t, body),
		"entries after one end block":  slices.Concat(body, zeros, tarOf(t, regular("late", "x"))),
		"two tars joined":              slices.Concat(bare, tarOf(t, regular("late", "x"))),
		"garbage after the tar":        slices.Concat(bare, []byte("signature")),
		"zeros after gzip":             slices.Concat(gzipOf(t, bare), zeros),
		"garbage after bzip2":          slices.Concat(piped(t, bare, "bzip2"), []byte("signature")),
	} {
		t.Run(name, func(t *testing.T) { requireSameAs(t, archive, Options{}, "tar", "xf") })
	}
}

// Here GNU tar writes the whole tree, and then passes on the decompressor's complaint.
func TestBytesAfterTheCompressedStreamAreIgnored(t *testing.T) {
	bare := tarOf(t, members(plain)...)
	requireTree(t, plain, unpacked(t, slices.Concat(gzipOf(t, bare), []byte("signature")), Options{}))
	requireTree(t, plain, unpacked(t, slices.Concat(piped(t, bare, "zstd"), make([]byte, 999)), Options{}))
}

func TestTarsOfRealPackersUnpackAsWithGNUTar(t *testing.T) {
	const sparse = "for i in 1 2 3 4 5 6 7; do truncate -s +100k holes; echo $i >>holes; done; ln holes same; "
	for _, script := range []string{
		"tar cSf $OUT --format=oldgnu .",
		"tar cSf $OUT --format=pax --sparse-version=0.0 .",
		"tar cSf $OUT --format=pax --sparse-version=0.1 .",
		"tar cSf $OUT --format=pax --sparse-version=1.0 -V label .",
		"tar cf $OUT --format=ustar -b 1 .",
		"tar cf $OUT -V label .; echo new >holes; tar rf $OUT ./holes",
		"tar cf $OUT --owner=big:3000000000 --mtime=@-1000 .",
		"bsdtar cf $OUT .",
		"bsdtar cf $OUT --format=pax .",
		"bsdtar cf $OUT --format=v7 .",
		"bsdtar czf - --format=gnutar . | cat >$OUT",
		"7z a -ttar -snl $OUT .",
	} {
		t.Run(script, func(t *testing.T) {
			requireSameAs(t, packedBy(t, sparse+script, links), Options{}, "tar", "xf")
		})
	}
}

func TestZipsOfOtherSystemsUnpackAsWithUnzip(t *testing.T) {
	bare := zipOf(t, members(plain)...)
	after := func(prefix string) []byte { return slices.Concat([]byte(prefix), bare) }
	text := strings.Repeat("more text\n", 100)
	withLabel := func(header *zip.FileHeader) {
		fromWindows(header)
		if header.Name == "DISK1" {
			header.ExternalAttrs = 0x08
		}
	}
	for name, archive := range map[string][]byte{
		"behind a Windows program": after("MZ" + noise(1, 70_000)),
		"behind a PHP launcher":    after("<?php __HALT_COMPILER();" + text),
		"behind a PowerShell one":  after("<# : batch\r\n" + text),
		"behind a shell test":      after("[ -x java ] && exec java -jar $0\n" + text),
		"behind a web page":        after("<!doctype html><title>Saved page</title>" + text),
		"behind zeros":             after(strings.Repeat("\x00", 4096)),
		"behind a spanning marker": after("PK00"),
		"garbage at the end":       slices.Concat(bare, []byte("signature")),
		"repeated name":            zipOf(t, regular("a", "old"), regular("a", "new")),
		"backslashes":              zipWith(t, fromWindows, regular(`a\b\c`, "1"), regular(`a\d\`, ""), regular(`a/e\f`, "2")),
		"volume label":             zipWith(t, withLabel, regular("DISK1", ""), regular("a", "1")),
		"bsdtar":                   packedBy(t, "bsdtar cf - --format=zip * | cat >$OUT", links),
		"zip -k":                   packedBy(t, "zip -qrk $OUT .", plain),
	} {
		t.Run(name, func(t *testing.T) { requireSameAs(t, archive, Options{}, "unzip", "-qo") })
	}
}
