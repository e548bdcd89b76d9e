package unpack

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

func flipped(data []byte, at int) []byte {
	data = bytes.Clone(data)
	data[(at+len(data))%len(data)] ^= 0x55
	return data
}

func TestBadArchivesNameTheirCause(t *testing.T) {
	bare := tarOf(t, regular("a", "1"), regular("b", "2"))
	storedZip := zipWith(t, stored, regular("a", "payload"))
	inner := zipOf(t, regular("inner", "x"))
	nested := zipWith(t, stored, regular("lib.jar", string(inner)), regular("more", noise(1, 999)))
	innerEnd := bytes.Index(nested, inner) + len(inner)
	for name, c := range map[string]struct {
		archive []byte
		says    string
	}{
		"empty":            {nil, "the file is empty"},
		"HTML":             {[]byte("\ufeff\r\n<!DOCTYPE html><title>Sign in</title>"), "HTML page"},
		"XML":              {[]byte(`<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>`), "XML document"},
		"JSON":             {[]byte(`{"error":"not found"}`), "JSON document"},
		"LFS pointer":      {[]byte("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"), "Git LFS pointer"},
		"text":             {[]byte("a,b\n1,2\n"), "list it under files"},
		"7z":               {packedBy(t, "7z a -t7z $OUT .", plain), "a 7z archive"},
		"lzma":             {piped(t, bare, "xz", "-0", "--format=lzma"), "compressed with lzma"},
		"lone gzip":        {gzipOf(t, []byte("a,b\n")), "gzip but holds no tar; to serve it as it is, list it under files"},
		"gzip of nothing":  {gzipOf(t, nil), "holds no tar"},
		"UTF-16 page":      {[]byte("\xff\xfe<\x00p\x00>\x00"), "an HTML page"},
		"lone zstd":        {piped(t, []byte(noise(1, 999)), "zstd"), "zstd but holds no tar"},
		"disk image":       {gzipOf(t, append(make([]byte, 32<<10), "CD001"...)), "holds no tar"},
		"encrypted zip":    {packedBy(t, "zip -qr -P secret $OUT .", plain), "is encrypted"},
		"AES zip":          {packedBy(t, "7z a -tzip -psecret -mem=AES256 $OUT .", plain), "is encrypted"},
		"PPMd zip":         {packedBy(t, "7z a -tzip -mm=PPMd $OUT .", plain), "compression method 98"},
		"split zip":        {packedBy(t, "zip -q -s 64k $OUT.zip f; mv $OUT.zip $OUT", layout{"f": noise(1, 99_000)}), "split zip"},
		"zip CRC":          {flipped(storedZip, bytes.Index(storedZip, []byte("payload"))), "CRC does not match"},
		"zip directory":    {flipped(storedZip, bytes.Index(storedZip, []byte(zipCentralMagic))), "stated number of entries"},
		"cut in a jar":     {nested[:innerEnd], "truncated"},
		"cut in a program": {slices.Concat([]byte(launcher), nested[:innerEnd+99]), "truncated"},
		"tar header":       {flipped(bare, 2*tarBlockSize), "the tar is damaged"},
		"first tar header": {flipped(bare, 0), "first header"},
		"cut at an entry":  {bare[:2*tarBlockSize], "the tar is truncated"},
		"cut in padding":   {bare[:2*tarBlockSize-1], "the tar is truncated"},
		"cut in a header":  {bare[:2*tarBlockSize+1], "the tar is truncated"},
		"cut after a name": {tarOf(t, regular(strings.Repeat("n", 200), ""))[:2*tarBlockSize], "the tar is truncated"},
		"gzip CRC":         {flipped(gzipOf(t, append(bare, make([]byte, 4<<20)...)), -5), "checksum does not match"},
		"gzip length":      {flipped(gzipOf(t, bare), -1), "checksum does not match"},
		"zstd checksum":    {flipped(piped(t, bare, "zstd"), -1), "zstd stream is damaged"},
		"xz footer":        {flipped(piped(t, bare, "xz"), -9), "xz stream is damaged"},
		"bzip2 checksum":   {flipped(piped(t, bare, "bzip2"), -2), "bzip2 stream is damaged"},
		"long name":        {tarOf(t, regular(strings.Repeat("n", 256), "x")), "too long"},
		"below a file":     {tarOf(t, regular("a", "1"), regular("a/b", "2")), "which is a file"},
		"link loop":        {tarOf(t, symlink("a", "a"), regular("a/b", "2")), "loop"},
		"link to nothing":  {tarOf(t, hardLink("a", "b")), "not an earlier file"},
		"link to a dir":    {tarOf(t, directory("b"), hardLink("a", "b")), "not an earlier file"},
		"file as the top":  {tarOf(t, regular(".", "x")), "no name"},
	} {
		t.Run(name, func(t *testing.T) { requireFault(t, refusal(t, c.archive, Options{}), fault.BadArchive, c.says) })
	}
}

// everyFormat returns one tree in each format, cut off after the last byte that matters.
func everyFormat(t *testing.T) map[string][]byte {
	list := []member{regular("a", noise(1, 700)), regular("d/"+strings.Repeat("n", 200), strings.Repeat("text ", 300))}
	bare := tarOf(t, list...)
	return map[string][]byte{
		"tar": append(withoutEndBlocks(bare), 0), "gzip": gzipOf(t, bare), "zip": zipOf(t, list...),
		"zstd": piped(t, bare, "zstd"), "long zstd": piped(t, bare, "zstd", "--long=30"),
		"xz": piped(t, bare, "xz", "-0"), "bzip2": piped(t, bare, "bzip2", "-1"),
	}
}

// cuts are lengths short of size: all near the ends, and some between.
func cuts(size int) (lengths []int) {
	for n := range size {
		if n < 16 || n >= size-24 || n%64 == 0 {
			lengths = append(lengths, n)
		}
	}
	return lengths
}

func TestEveryTruncationIsRefused(t *testing.T) {
	for name, archive := range everyFormat(t) {
		dir := unpacked(t, archive, Options{})
		for _, n := range cuts(len(archive)) {
			err := Into(t.Context(), dir, inputOf(archive[:n]), Options{})
			require.Equal(t, fault.BadArchive, fault.ReasonOf(err), "%s cut to %d of %d: %v", name, n, len(archive), err)
		}
	}
}

func TestZerosInAStrippedFileAreNotTheEnd(t *testing.T) {
	archive := tarOf(t, regular("top/a", "1"), regular("zeros", strings.Repeat("\x00", tarBlockSize)), regular("top/b", "2"))
	requireTree(t, layout{"a": "1", "b": "2"}, unpacked(t, archive, Options{StripComponents: 1}))
	requireFault(t, refusal(t, archive[:4*tarBlockSize-1], Options{StripComponents: 1}), fault.BadArchive, "truncated")
}

func TestInputErrorsKeepTheirIdentity(t *testing.T) {
	failures := []error{io.ErrUnexpectedEOF, unix.EIO, fault.New(fault.SourceUnavailable, "cut off: %w", io.EOF)}
	for name, archive := range everyFormat(t) {
		dir := t.TempDir()
		for _, failure := range failures {
			for _, n := range []int{0, 5, 600, len(archive) - 1, len(archive)} {
				in := testInput{
					io.MultiReader(bytes.NewReader(archive[:n]), iotest.ErrReader(failure)),
					func() (io.ReaderAt, int64, error) { return nil, 0, failure },
				}
				require.Equal(t, failure, Into(t.Context(), dir, in, Options{}), "%s failing at %d", name, n)
			}
		}
	}
}

type badSector struct {
	*bytes.Reader
	at int64
}

func (b badSector) ReadAt(p []byte, offset int64) (int, error) {
	if offset <= b.at && b.at < offset+int64(len(p)) {
		return 0, unix.EIO
	}
	return b.Reader.ReadAt(p, offset)
}

func TestReadErrorInAZipKeepsItsIdentity(t *testing.T) {
	archive := zipOf(t, regular("a", noise(1, 400_000)))
	for _, at := range []int{0, 200_000, len(archive) - 1} {
		in := inputOf(archive)
		in.whole = func() (io.ReaderAt, int64, error) {
			return badSector{bytes.NewReader(archive), int64(at)}, int64(len(archive)), nil
		}
		assert.Equal(t, unix.EIO, Into(t.Context(), t.TempDir(), in, Options{}))
	}
}

func TestGrowErrorComesBackBeforeAnyWrite(t *testing.T) {
	full := fault.New(fault.NoSpace, "the cache is full")
	for name, archive := range everyFormat(t) {
		dir := t.TempDir()
		assert.Same(t, full, Into(t.Context(), dir, inputOf(archive), Options{Grow: func(int64) error { return full }}), name)
		assert.Empty(t, readLayout(t, dir), name)
	}
}

// stall is a source that says when it is reached, and then gives nothing until the test ends.
type stall struct {
	reached func()
	until   context.Context
}

func (s stall) Read([]byte) (int, error) {
	s.reached()
	<-s.until.Done()
	return 0, io.ErrClosedPipe
}

func TestCancelEndsAStalledUnpacking(t *testing.T) {
	archive := gzipOf(t, tarOf(t, regular("a", noise(1, 1<<20))))
	why := errors.New("no pod waits")
	for _, n := range []int{0, 1000, len(archive) - 1000} {
		ctx, cancel := context.WithCancelCause(t.Context())
		in := inputOf(archive)
		in.Reader = io.MultiReader(bytes.NewReader(archive[:n]), stall{func() { cancel(why) }, t.Context()})
		err := Into(ctx, t.TempDir(), in, Options{})
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorIs(t, err, why)
		assert.Equal(t, fault.Internal, fault.ReasonOf(err))
	}
}

func TestDiskErrorsKeepTheirIdentity(t *testing.T) {
	need.Root(t)
	for want, flags := range map[unix.Errno]uintptr{unix.ENOSPC: 0, unix.EROFS: unix.MS_RDONLY} {
		dir := t.TempDir()
		if err := unix.Mount("tmpfs", dir, "tmpfs", flags, "size=64k"); err != nil {
			need.Missing(t, "the right to mount a tmpfs")
		}
		t.Cleanup(func() { assert.NoError(t, unix.Unmount(dir, 0)) })
		for family, pack := range packers {
			for _, size := range []int{bufferSize / 2, bufferSize * 2} {
				err := Into(t.Context(), dir, inputOf(pack(t, regular("a", noise(1, size)))), Options{})
				require.ErrorIs(t, err, want, family)
				assert.Equal(t, fault.Internal, fault.ReasonOf(err))
			}
		}
	}
}

func TestZipCannotOutgrowItsDeclaredSize(t *testing.T) {
	archive := zipOf(t, regular("bomb", strings.Repeat("\x00", 4<<20)))
	le.PutUint32(archive[bytes.LastIndex(archive, []byte(zipCentralMagic))+24:], 5000)
	var granted meter
	dir := t.TempDir()
	requireFault(t, Into(t.Context(), dir, inputOf(archive), Options{Grow: granted.grow}), fault.BadArchive, "more than its declared size")
	assert.EqualValues(t, 2*content.BlockSize, granted.bytes)
	walk(t, dir, func(_ string, info fs.FileInfo) { assert.LessOrEqual(t, info.Size(), granted.bytes) })
}

func TestWindowsPastTheLimit(t *testing.T) {
	archive := piped(t, tarOf(t, regular("a", "1")), "zstd", "--long=31")
	archive[zstdWindowByte]++
	requireFault(t, refusal(t, archive, Options{}), fault.TooLarge, "zstd window is 2304 MiB")

	archive = piped(t, tarOf(t, regular("a", "1")), "xz", "-0")
	archive[bytes.Index(archive, []byte("\x21\x01"))+2] = 39
	requireFault(t, refusal(t, archive, Options{}), fault.TooLarge, "xz dictionary")
}

func TestLargeWindowsWaitForEachOther(t *testing.T) {
	archive := piped(t, tarOf(t, members(plain)...), "xz", "--lzma2=preset=0,dict=16MiB")
	require.NoError(t, largeWindows.Acquire(t.Context(), sharedWindows))
	dir, done := t.TempDir(), make(chan error)
	go func() { done <- Into(t.Context(), dir, inputOf(archive), Options{}) }()

	// Even a request for nothing fails while someone waits.
	require.Eventually(t, func() bool { return !largeWindows.TryAcquire(0) }, time.Minute, time.Millisecond)
	requireTree(t, plain, unpacked(t, piped(t, tarOf(t, members(plain)...), "xz"), Options{}))
	assert.Empty(t, readLayout(t, dir))

	largeWindows.Release(sharedWindows)
	require.NoError(t, <-done)
	requireTree(t, plain, dir)
	require.True(t, largeWindows.TryAcquire(sharedWindows), "the share must have been given back")
	largeWindows.Release(sharedWindows)
}

func TestZipWithTooManyEntries(t *testing.T) {
	archive := packedBy(t, "zip -qr -fz $OUT .", plain)
	le.PutUint64(archive[bytes.LastIndex(archive, []byte(zip64EndMagic))+32:], content.MaxFiles+1)
	requireFault(t, refusal(t, archive, Options{}), fault.TooLarge, "more than 1000000 entries")
}

func limitEntries(t *testing.T, limit int) {
	maxEntries = limit
	t.Cleanup(func() { maxEntries = content.MaxFiles })
}

func TestTheLimitOnEntriesIsExact(t *testing.T) {
	limitEntries(t, 2)
	for _, pack := range packers {
		unpacked(t, pack(t, regular("a", ""), regular("b", "")), Options{})
		requireFault(t, refusal(t, pack(t, regular("a", ""), regular("b", ""), regular("c", "")), Options{}), fault.TooLarge, "more than 2 entries")
	}
}

func TestTarWithTooManyEntriesIsRefusedBeforeItIsWritten(t *testing.T) {
	limitEntries(t, countAfter+2)
	start := bytes.Repeat(tarOf(t, directory("d"))[:tarBlockSize], countAfter+1)
	requireTree(t, layout{"d": aDir, "late": aDir}, unpacked(t, slices.Concat(start, tarOf(t, directory("late"))), Options{}))

	dir := t.TempDir()
	err := Into(t.Context(), dir, inputOf(slices.Concat(start, tarOf(t, directory("late"), directory("extra")))), Options{})
	requireFault(t, err, fault.TooLarge, "entries")
	assert.NoDirExists(t, dir+"/late")
}
