// Package text fits text into fields whose length the API server checks.
package text

import "strings"

// MaxEventNote is the most bytes that an event may say.
const MaxEventNote = 1024

// Clip cuts s to at most limit bytes of valid UTF-8.
func Clip(s string, limit int) string {
	return strings.ToValidUTF8(s[:min(len(s), limit)], "")
}
