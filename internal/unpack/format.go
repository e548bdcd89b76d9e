package unpack

import (
	"bytes"
	"strconv"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
)

// format is an archive's outermost layer.
type format string

const (
	zipFormat   format = "zip"
	tarFormat   format = "tar"
	gzipFormat  format = "gzip"
	zstdFormat  format = "zstd"
	xzFormat    format = "xz"
	bzip2Format format = "bzip2"
)

const tarBlockSize = 512

// identify tells the format from the first tar block's worth of bytes. What it does not know
// may be a zip, since a zip is told by its end and can follow any program.
func identify(head []byte) (format, error) {
	text := string(head)
	lead := strings.ToLower(strings.TrimLeft(text, "\ufeff \t\r\n"))
	if strings.ContainsAny(text, "\x00\x01\x02\x03") {
		lead = "" // binary, so no page
	}
	const checkURI = "check the URI and its credentials"
	switch {
	case len(head) == 0:
		return "", bad("the file is empty; upload the archive again")
	case startsTar(head): // first, since a tar starts with a name, which can look like any magic number
		return tarFormat, nil
	case strings.HasPrefix(text, "\x1f\x8b"):
		return gzipFormat, nil
	case strings.HasPrefix(text, zstdMagic), isSkippableFrame(head):
		return zstdFormat, nil
	case strings.HasPrefix(text, "\xfd7zXZ\x00"):
		return xzFormat, nil
	case strings.HasPrefix(text, "BZh"):
		return bzip2Format, nil
	case strings.HasPrefix(lead, "version https://git-lfs."):
		return "", bad("the file is a Git LFS pointer, not the archive itself; use the URI that downloads its content")
	case strings.HasPrefix(lead, "<?php"): // a phar's launcher
		return zipFormat, nil
	case strings.HasPrefix(lead, "<?xml") && !strings.Contains(lead, "<html"), strings.HasPrefix(lead, "<error"):
		return "", bad("the file is an XML document, perhaps an error page, not an archive; %s", checkURI)
	case strings.HasPrefix(lead, "<"):
		return "", bad("the file is an HTML page, perhaps a login or error page, not an archive; %s", checkURI)
	case strings.HasPrefix(lead, "{"), strings.HasPrefix(lead, "["):
		return "", bad("the file is a JSON document, perhaps an error message, not an archive; %s", checkURI)
	}
	return zipFormat, nil
}

// startsTar goes by the header's checksum, since a V7 tar has no magic number. An empty tar starts with zeros.
func startsTar(head []byte) bool {
	if len(head) < tarBlockSize {
		return false
	}
	head = head[:tarBlockSize]
	const sumStart, sumEnd = 148, 156
	stated, err := strconv.ParseInt(string(bytes.Trim(head[sumStart:sumEnd], " \x00")), 8, 64)
	if err != nil {
		return allZero(head)
	}
	var unsigned, signed int64
	for i, b := range head {
		if i >= sumStart && i < sumEnd {
			b = ' '
		}
		unsigned += int64(b)
		signed += int64(int8(b))
	}
	return stated == unsigned || stated == signed
}

// unrecognized explains a file that is no tar, and has no zip directory at its end.
func unrecognized(head []byte) error {
	text := string(head)
	const ustarOffset = 257
	switch {
	case strings.HasPrefix(text, zipLocalMagic):
		return zipTruncated()
	case len(text) > ustarOffset && strings.HasPrefix(text[ustarOffset:], "ustar"):
		return bad("the tar's first header is truncated or damaged; upload the archive again")
	}
	for _, other := range []struct{ magic, kind string }{
		{"7z\xbc\xaf\x27\x1c", "a 7z archive"},
		{"Rar!", "a RAR archive"},
		{"\x04\x22\x4d\x18", "compressed with lz4"},
		{"LZIP", "compressed with lzip"},
		{"\x1f\x9d", "compressed with compress (.Z)"},
		{"Salted__", "encrypted with OpenSSL"},
		{"age-encryption.org/", "encrypted with age"},
		{"-----BEGIN PGP MESSAGE", "encrypted with PGP"},
	} {
		if strings.HasPrefix(text, other.magic) {
			return bad("the file is %s, which cannot be unpacked; publish it as a zip or tar, or list it under files", other.kind)
		}
	}
	return notAnArchive()
}

func notAnArchive() error {
	return bad("the file is not a whole zip or a tar (plain, gzip, zstd, xz or bzip2); to serve it as it is, list it under files")
}

// noTarInside explains a stream that turned out to hold something else.
func noTarInside(form format) error {
	if form == tarFormat {
		return notAnArchive()
	}
	return bad("the file is compressed with %s but holds no tar; to serve it as it is, list it under files", form)
}

var zeroBlock [content.BlockSize]byte

func allZero(data []byte) bool {
	for len(data) > 0 {
		n := min(len(data), len(zeroBlock))
		if !bytes.Equal(data[:n], zeroBlock[:n]) {
			return false
		}
		data = data[n:]
	}
	return true
}
