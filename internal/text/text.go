// Package text turns bytes into text, and fits text into fields whose length the API server checks.
package text

import (
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode reads UTF-8 or UTF-16 after a byte order mark, and drops the mark. Bytes with no mark stay as they are, even
// if they are not UTF-8, because a server compares a password's bytes.
func Decode(data []byte) string {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // Bad UTF-16 is replaced, not refused.
	return string(decoded)
}

// MaxEventNote is the API server's limit on the length of an event's note, in bytes.
const MaxEventNote = 1024

// Clip cuts s to at most limit bytes of valid UTF-8.
func Clip(s string, limit int) string {
	return strings.ToValidUTF8(s[:min(len(s), limit)], "")
}
