package oci

import "net/url"

// Immutable reports whether a URI names a digest, and not only a tag.
func Immutable(uri *url.URL) bool {
	at, err := parse(uri)
	return err == nil && at.ref.ValidateReferenceAsDigest() == nil
}
