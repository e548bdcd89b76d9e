package unpack

import (
	"hash/crc32"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/runes"
	"golang.org/x/text/transform"
)

// zipName returns an entry's name in UTF-8, with slashes between its elements.
func zipName(name string, unicodePath []byte, isUTF8, fromWindows bool) string {
	// A Unicode Path field has a version, the CRC of the name that it stands for, and that name in UTF-8.
	if !isUTF8 && len(unicodePath) > 5 && unicodePath[0] == 1 && le.Uint32(unicodePath[1:]) == crc32.ChecksumIEEE([]byte(name)) {
		name, isUTF8 = string(unicodePath[5:]), true
	}
	if fromWindows && !strings.Contains(name, "/") { // This is unzip's rule.
		name = strings.ReplaceAll(name, `\`, "/")
	}
	return decodeZipText(name, isUTF8)
}

var notUTF8 = runes.Predicate(func(r rune) bool { return r == utf8.RuneError })

// decodeZipText reads each byte that is not UTF-8 as code page 850, since a zip does not say which code page it uses.
// A folder's name comes out the same whatever follows it.
func decodeZipText(text string, isUTF8 bool) string {
	if !isUTF8 {
		// This cannot fail, as the code page has a character for every byte.
		text, _, _ = transform.String(runes.If(notUTF8, charmap.CodePage850.NewDecoder(), nil), text)
	}
	return text
}
