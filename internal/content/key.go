package content

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// Key is 32 hex digits that stand for a list of strings. It is safe as a file name, an object name and a label value.
type Key string

// KeyOf hashes parts. No two different lists share an input, as each part carries its length.
func KeyOf(parts ...string) Key {
	hash := sha256.New()
	for _, part := range parts {
		_, _ = fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	return Key(hex.EncodeToString(hash.Sum(nil)[:16]))
}
