// Package text fits text into fields whose length the API server checks.
package text

import "strings"

// MaxEventNote is the API server's limit on the length of an event's note, in bytes.
const MaxEventNote = 1024

// Clip cuts s to at most limit bytes of valid UTF-8.
func Clip(s string, limit int) string {
	return strings.ToValidUTF8(s[:min(len(s), limit)], "")
}
