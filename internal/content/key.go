package content

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// Key is a hash of a list of strings, in 32 hex digits. It is safe as a file name, an object name and a label value.
type Key string

// KeyOf hashes parts. Each part is prefixed with its length, so ("ab", "c") and ("a", "bc") have different keys.
func KeyOf(parts ...string) Key {
	hash := sha256.New()
	for _, part := range parts {
		_, _ = fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	return Key(hex.EncodeToString(hash.Sum(nil)[:16]))
}
