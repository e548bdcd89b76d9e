package s3

import "net/url"

// Immutable reports whether a URI names a version id. The id "null" is given to each write while versioning is off.
func Immutable(uri *url.URL) bool {
	id := uri.Query().Get("versionId")
	return id != "" && id != "null"
}
