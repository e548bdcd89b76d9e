package s3

import (
	"regexp"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
)

// version is a blob's Version, parsed. An ordinary object has only an ETag, and perhaps an id.
type version struct {
	etag string
	// id is the version id, if the server gave one.
	id string
	// modified is the object's time, if its ETag does not show that the bytes changed.
	modified string
	// listedAs is the key below the directory's prefix, if that is not the blob's path.
	listedAs string
}

const versionSeparator = " "

func versionOf(blob content.Blob) version {
	var fields [4]string
	copy(fields[:], strings.SplitN(blob.Version, versionSeparator, len(fields)))
	return version{etag: fields[0], id: fields[1], modified: fields[2], listedAs: fields[3]}
}

// String leaves empty fields off the end. It is part of an entry's key, so its spelling must not change.
func (v version) String() string {
	fields := []string{v.etag, v.id, v.modified, v.listedAs}
	for len(fields) > 1 && fields[len(fields)-1] == "" {
		fields = fields[:len(fields)-1]
	}
	return strings.Join(fields, versionSeparator)
}

// SameBytes reports whether two blobs of one URI are known to be the same file, whenever each was uploaded.
func SameBytes(a, b content.Blob) bool {
	if a.Path != b.Path || a.Size != b.Size {
		return false
	}
	first, second := versionOf(a), versionOf(b)
	if isDigest(first.etag, a.Size) {
		first.id, second.id = "", ""
	}
	return first == second
}

// WithoutTime returns a directory's blob as it was listed before any object was pinned by its time. Revisions from
// then hold the digest of such a listing.
func WithoutTime(blob content.Blob) content.Blob {
	pinned := versionOf(blob)
	pinned.modified = ""
	blob.Version = pinned.String()
	return blob
}

// etagOf removes an ETag's quotes and weakness, so that it is the same whether it came in a header or in a listing.
func etagOf(text string) string { return strings.Trim(strings.TrimPrefix(text, "W/"), `"`) }

// digestETag matches a hash, which is followed by the number of parts if the upload had several.
var digestETag = regexp.MustCompile(`^([0-9a-f]{32,128})(-\d+)?$`)

const emptyMD5 = "d41d8cd98f00b204e9800998ecf8427e"

// isDigest reports whether an ETag looks like a hash of the object. A gateway to a filesystem has none for a file
// that was written directly to that filesystem, and gives all such files one placeholder, such as 32 zeros and "-1".
func isDigest(etag string, size int64) bool {
	parts := digestETag.FindStringSubmatch(strings.ToLower(etag))
	if parts == nil {
		return false
	}
	hash := parts[1]
	repeats := strings.Contains((hash + hash)[1:2*len(hash)-1], hash)
	padded := strings.Contains(hash, "000000000000")
	return !repeats && !padded && (hash != emptyMD5 || size == 0)
}
