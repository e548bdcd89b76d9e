package unpack

import (
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	plain = layout{"bin/run": "#!/bin/sh\necho ran\n", "data/a.txt": strings.Repeat("alpha\n", 400), "data/empty": ""}
	links = layout{
		"lib/libx.so.1": "elf", "lib/libx.so": linkTo("libx.so.1"), "lib64": linkTo("lib"),
		"bin/python": linkTo("/usr/bin/python3"), "bin/up": linkTo("../lib/libx.so"), "empty-dir": aDir,
	}
	names = layout{"données/报告 v2.txt": "u", "d/" + strings.Repeat("n", 200): "long", "a..b/..c": "dots"}
	// large has files on both sides of a buffer's size, and matches that only Deflate64 can reach.
	large = layout{
		"exact": noise(1, bufferSize), "over": noise(2, bufferSize+1), "small": "s",
		"far": strings.Repeat(noise(3, 60_000), 4), "run": strings.Repeat("z", 700_000),
	}
)

const launcher = "#!/bin/sh\nexec java -jar $0\n"

func TestArchivesFromRealPackers(t *testing.T) {
	sparse := layout{"f": "start" + strings.Repeat("\x00", 3<<20-5) + "end\n"}
	const makeSparse = "printf start >f; truncate -s 3M f; echo end >>f; "
	for name, c := range map[string]struct {
		script string
		files  layout
		want   layout // if it is not files
	}{
		"dot-root.tar.xz":     {script: "tar c . | xz >$OUT", files: plain},
		"plain.tar.bz2":       {script: "tar c * | bzip2 >$OUT", files: plain},
		"long-window.tar.zst": {script: "tar c . | zstd -q --long=30 >$OUT", files: plain},
		"git-archive.tar.gz": {files: plain, script: "git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm a; " +
			"git archive --format=tar.gz -o $OUT HEAD"},
		"venv-links.tar.gz": {script: "tar czf $OUT .", files: links},
		"links.zip":         {script: "zip -qry $OUT .", files: links},
		"hard-links.tar":    {script: "ln a/x b; tar cf $OUT a b", files: layout{"a/x": "same"}, want: layout{"a/x": "same", "b": "same"}},
		"sparse.tar":        {script: makeSparse + "tar cSf $OUT f", want: sparse},
		"zip64.zip":         {script: "zip -qr -fz $OUT .", files: plain},
		"streamed.zip":      {script: "zip -qr - . | cat >$OUT", files: plain},
		"deflate64.zip":     {script: "7z a -tzip -mm=Deflate64 $OUT .", files: plain},

		"v7.tar":               {script: "tar cf $OUT --format=v7 .", files: links},
		"pax.tar":              {script: "tar cf $OUT --format=pax .", files: names},
		"labelled.tar":         {script: "tar cf $OUT -V label .", files: plain},
		"incremental.tar":      {script: "tar cf $OUT -g $OUT.snar .", files: plain},
		"empty.tar":            {script: "tar cf $OUT -T /dev/null"},
		"empty.tar.gz":         {script: "tar czf $OUT -T /dev/null"},
		"fifo.tar":             {script: "mkfifo p; ln p q; tar cf $OUT .", files: plain},
		"large.tar.gz":         {script: "tar czf $OUT .", files: large},
		"large.tar.zst":        {script: "tar c . | zstd -q --long=31 >$OUT", files: large},
		"sized.tar.zst":        {script: "tar cf $OUT.tar .; zstd -q $OUT.tar -o $OUT", files: large},
		"large.zip":            {script: "zip -qr $OUT .", files: large},
		"large-deflate64.zip":  {script: "7z a -tzip -mm=Deflate64 $OUT .", files: large},
		"stored.zip":           {script: "zip -qr0 $OUT .", files: large},
		"bzip2.zip":            {script: "zip -qr -Z bzip2 $OUT .", files: plain},
		"commented.zip":        {script: "echo hello | zip -qrz $OUT .", files: plain},
		"launcher-zip64.zip":   {script: "zip -qr -fz $OUT.zip .; (echo '#!/bin/sh'; cat $OUT.zip) >$OUT", files: plain},
		"launcher-counted.zip": {script: "zip -qr $OUT.zip .; (echo '#!/bin/sh'; cat $OUT.zip) >$OUT; zip -qA $OUT", files: plain},
		"filtered.tar.xz":      {script: "tar c . | xz --x86 --lzma2=dict=16MiB >$OUT", files: plain},
		"blocks.tar.xz":        {script: "tar c . | xz -T2 --block-size=2k >$OUT", files: plain},
		"padded.tar.xz":        {script: "tar c . | xz >$OUT; truncate -s 10k $OUT", files: plain},
		"padded.tar.bz2":       {script: "tar c . | bzip2 >$OUT; truncate -s 10k $OUT", files: plain},
	} {
		t.Run(name, func(t *testing.T) {
			if c.want == nil {
				c.want = c.files
			}
			requireTree(t, c.want, unpacked(t, packedBy(t, c.script, c.files), Options{}))
		})
	}
}

// Into never sees a file name, so a misleading one cannot matter.
func TestHandMadeArchives(t *testing.T) {
	bare := tarOf(t, members(plain)...)
	for name, c := range map[string]struct {
		archive []byte
		want    layout
	}{
		"no-dir-entries.tar":  {bare, plain},
		"really-plain.tar.gz": {bare, plain},
		"UPPER.TGZ":           {gzipOf(t, bare), plain},
		"no-extension":        {gzipOf(t, bare), plain},
		"two-members.tar.gz":  {slices.Concat(gzipOf(t, bare[:1500]), gzipOf(t, bare[1500:])), plain},
		"zero-padded.tar.gz":  {slices.Concat(gzipOf(t, bare), make([]byte, 4096)), plain},
		"read-only-dirs.tar":  {tarOf(t, directory("mod").with(0o555, 0), regular("mod/go.mod", "m").with(0o444, 0)), layout{"mod/go.mod": "m"}},
		"owner-only.tar":      {tarOf(t, directory("d").with(0o700, 0), regular("d/f", "s").with(0o600, 501)), layout{"d/f": "s"}},
		"appended.tar":        {tarOf(t, regular("conf", "old and long"), regular("conf", "new")), layout{"conf": "new"}},
		"names.tar.gz":        {gzipOf(t, tarOf(t, members(names)...)), names},
		"names.zip":           {zipOf(t, members(names)...), names},
		"plain.jar":           {zipOf(t, members(plain)...), plain},
		"launcher.jar":        {slices.Concat([]byte(launcher), zipOf(t, members(plain)...)), plain},
		"powershell.zip":      {zipWith(t, fromWindows, regular(`dir\sub\a.txt`, "w"), regular(`dir\empty\`, "")), layout{"dir/sub/a.txt": "w", "dir/empty": aDir}},

		"unix-backslash.zip":   {zipOf(t, regular(`a\b`, "w")), layout{`a\b`: "w"}},
		"empty.zip":            {zipOf(t), layout{}},
		"padded.zip":           {slices.Concat(zipOf(t, members(plain)...), make([]byte, 999)), plain},
		"magic-name.tar":       {tarOf(t, regular("BZh91AY", "x")), layout{"BZh91AY": "x"}},
		"half-marker.tar":      {bare[:len(bare)-tarBlockSize], plain},
		"no-marker.tar.gz":     {gzipOf(t, bare[:len(bare)-2*tarBlockSize]), plain},
		"setuid.tar":           {tarOf(t, regular("su", "x").with(0o6755, 7)), layout{"su": "x"}},
		"leading-slashes.tar":  {tarOf(t, regular("/etc/a", "1"), regular(".//b/./c", "2"), hardLink("d", "/etc/a")), layout{"etc/a": "1", "b/c": "2", "d": "1"}},
		"leading-slashes.zip":  {zipOf(t, regular("/etc/a", "1"), regular("./b", "2")), layout{"etc/a": "1", "b": "2"}},
		"link-to-itself.tar":   {tarOf(t, regular("a", "1"), hardLink("a", "a")), layout{"a": "1"}},
		"link-to-a-link.tar":   {tarOf(t, symlink("a", "/etc/passwd"), hardLink("b", "a")), layout{"a": linkTo("/etc/passwd"), "b": linkTo("/etc/passwd")}},
		"link-then-update.tar": {tarOf(t, regular("a", "1"), hardLink("b", "a"), regular("a", "2")), layout{"a": "2", "b": "1"}},
	} {
		t.Run(name, func(t *testing.T) {
			in, dir := inputOf(c.archive), t.TempDir()
			in.Reader = iotest.OneByteReader(in.Reader)
			require.NoError(t, Into(t.Context(), dir, in, Options{}))
			requireTree(t, c.want, dir)
		})
	}
}

func TestZstdFrames(t *testing.T) {
	bare := tarOf(t, members(plain)...)
	skippable := []byte("\x5e\x2a\x4d\x18\x03\x00\x00\x00abc")
	archive := slices.Concat(skippable, piped(t, bare[:700], "zstd"), skippable, piped(t, bare[700:], "zstd", "--long=31"), skippable)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	dir := unpacked(t, archive, Options{})
	runtime.ReadMemStats(&after)
	requireTree(t, plain, dir)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(16<<20), "a small tar must not cost its stated window")
}

func TestZstdMatchFromFarBack(t *testing.T) {
	repeated := noise(1, 1<<20)
	list := []member{regular("a", repeated), regular("b", noise(2, smallWindow+1<<20)), regular("c", repeated)}
	archive := piped(t, tarOf(t, list...), "zstd", "-1", "--long=31")
	require.Less(t, len(archive), smallWindow+5<<19, "the packer should have found the repeat")
	assert.True(t, repeated == string(readFile(t, filepath.Join(unpacked(t, archive, Options{}), "c"))))
}
