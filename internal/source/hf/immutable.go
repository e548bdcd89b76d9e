package hf

import (
	"net/url"
	"strings"
)

// Immutable reports whether a URI names a commit, and not a branch or a tag.
func Immutable(uri *url.URL) bool {
	at, err := parse(uri)
	return err == nil && sha1Hex.MatchString(strings.ToLower(at.revision))
}
