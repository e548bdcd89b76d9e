package content

import (
	"slices"
	"strings"
)

// AnyNamespace is the DigestScope of an entry that was fetched with no credentials.
const AnyNamespace = "*"

func (e Entry) hasScheme(schemes ...string) bool {
	scheme, _, _ := strings.Cut(e.URI, ":")
	return slices.Contains(schemes, scheme)
}

// OverHTTP reports whether the entry's URI is http or https.
func (e Entry) OverHTTP() bool { return e.hasScheme("http", "https") }

// PublicOnHDFS reports whether the entry is public by its mode bits. Unlike other public entries,
// it may have been fetched with credentials, from a cluster that other tenants cannot log in to.
func (e Entry) PublicOnHDFS() bool {
	return e.Namespace == "" && e.hasScheme("hdfs", "webhdfs", "swebhdfs")
}

// OfferedDigestKey is the key under which items of other URIs may find the entry, or "".
// A public HDFS entry that was stored with no DigestScope has a key that any tenant could make, and so offers none.
func (e Entry) OfferedDigestKey() Key {
	if e.PublicOnHDFS() && e.DigestScope == "" {
		return ""
	}
	return e.DigestKey
}
