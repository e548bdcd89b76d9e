package unpack

import (
	"bytes"
	"strings"

	"github.com/jobcache/jobcache/internal/text"
)

// format is the outermost layer of a tar.
type format string

const (
	unknownFormat format = ""
	tarFormat     format = "tar"
	gzipFormat    format = "gzip"
	zstdFormat    format = "zstd"
	xzFormat      format = "xz"
	bzip2Format   format = "bzip2"
)

// identify tells the format from a file's first tarBlockSize bytes.
func identify(head []byte) format {
	switch {
	case startsTar(head): // This comes first, since a tar starts with a name, which can look like any magic number.
		return tarFormat
	case hasMagic(head, "\x1f\x8b"):
		return gzipFormat
	case hasMagic(head, zstdMagic), isSkippableFrame(head):
		return zstdFormat
	case hasMagic(head, "\xfd7zXZ\x00"):
		return xzFormat
	case hasMagic(head, "BZh"):
		return bzip2Format
	}
	return unknownFormat
}

// unsupportedFormats says what a file is, by its magic number.
var unsupportedFormats = map[string]string{
	"7z\xbc\xaf\x27\x1c":     "a 7z archive",
	"Rar!":                   "a RAR archive",
	"\x04\x22\x4d\x18":       "compressed with lz4",
	"\x5d\x00\x00":           "compressed with lzma",
	"LZIP":                   "compressed with lzip",
	"\x89LZO":                "compressed with lzop",
	"\x1f\x9d":               "compressed with compress (.Z)",
	"Salted__":               "encrypted with OpenSSL",
	"age-encryption.org/":    "encrypted with age",
	"-----BEGIN PGP MESSAGE": "encrypted with PGP",
}

// unrecognized explains a file that is not a tar, and has no zip directory at its end.
func unrecognized(head []byte) error {
	for magic, kind := range unsupportedFormats {
		if hasMagic(head, magic) {
			return badArchive("the file is %s, which cannot be unpacked; publish it as a zip or tar, or list it under files", kind)
		}
	}
	start := strings.ToLower(strings.TrimSpace(text.Decode(head)))
	if strings.ContainsAny(start, "\x00\x01\x02\x03") || strings.HasPrefix(start, "<?php") {
		start = "" // A binary file or a phar is not a page.
	}
	const checkURI = "check the URI and its credentials"
	switch {
	case len(head) == 0:
		return badArchive("the file is empty; upload the archive again")
	case hasMagic(head, zipLocalMagic):
		return errZipTruncated
	case hasMagic(head[min(len(head), tarMagicField):], "ustar"):
		return badArchive("the tar's first header is truncated or damaged; upload the archive again")
	case strings.HasPrefix(start, "version https://git-lfs."):
		return badArchive("the file is a Git LFS pointer, not the archive itself; use the URI that downloads its content")
	case strings.HasPrefix(start, "<?xml") && !strings.Contains(start, "<html"), strings.HasPrefix(start, "<error"):
		return badArchive("the file is an XML document, perhaps an error page, not an archive; %s", checkURI)
	case strings.HasPrefix(start, "<"):
		return badArchive("the file is an HTML page, perhaps a login or error page, not an archive; %s", checkURI)
	case strings.HasPrefix(start, "{"), strings.HasPrefix(start, "["):
		return badArchive("the file is a JSON document, perhaps an error message, not an archive; %s", checkURI)
	}
	return badArchive("the file is not a whole zip or a tar (plain, gzip, zstd, xz or bzip2); " + listUnderFiles)
}

func hasMagic(data []byte, magic string) bool { return bytes.HasPrefix(data, []byte(magic)) }

func allZero(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }
