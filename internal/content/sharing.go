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

// PublicOnHDFS reports whether the entry is public because of its HDFS permissions. Unlike other public entries, it may
// have been fetched with credentials, from a cluster that other tenants cannot log in to.
func (e Entry) PublicOnHDFS() bool {
	return e.Namespace == "" && e.hasScheme("hdfs", "webhdfs", "swebhdfs")
}

// OfferedDigestKey returns the key by which items with other URIs may find the entry, or "" if they may not. A public
// HDFS entry that was stored without a DigestScope offers none, because any tenant could compute its key.
func (e Entry) OfferedDigestKey() Key {
	if e.PublicOnHDFS() && e.DigestScope == "" {
		return ""
	}
	return e.DigestKey
}
