// Package content has the data types that the controller and the agent share. Their JSON form is stored in revisions
// and on cache disks, so fields may be added but never renamed.
package content

import "time"

// MaxFiles is the most files that a directory or an archive may hold.
const MaxFiles = 1_000_000

// FewFiles is the most files of a directory that counts as small.
const FewFiles = 5000

// UnknownSize is the size of a blob whose source does not state one.
const UnknownSize = -1

// These modes let any user read and run what is cached, and let the owner of a copy edit it.
// The mount is what makes a volume read-only.
const (
	FileMode      = 0o755
	DirectoryMode = 0o755
)

// BlockSize is what most filesystems round a file up to, and give a directory.
const BlockSize = 4 << 10

// WholeBlocks returns the disk space that a file of this size takes. It returns 0 for UnknownSize.
func WholeBlocks(size int64) int64 { return (max(size, 0) + BlockSize - 1) &^ (BlockSize - 1) }

// Kind is the form in which an item is served.
type Kind string

// The kinds of item.
const (
	File      Kind = "File"
	Directory Kind = "Directory"
	Archive   Kind = "Archive"
)

// Blob is one object at a source, pinned to a version. It holds no credential.
type Blob struct {
	// Path is the blob's slash-separated place in a directory, and empty for a lone file.
	Path string `json:"path,omitempty"`
	// Version is opaque to all but its source. It is empty if the source cannot tell one version from the next.
	Version string `json:"version,omitempty"`
	// Size is in bytes, or UnknownSize.
	Size int64 `json:"size"`
	// ModTime is in Unix seconds, or 0 if the source states none.
	ModTime int64 `json:"modTime,omitempty"`
	// Digest is what the source says the bytes hash to, if it does: "sha256:HEX", or "git-sha1:HEX" for a git blob id.
	// It may also be the digest in the item's URI, such as "sha512:HEX".
	Digest string `json:"digest,omitempty"`
	// Checksum is what the source has stored beside the bytes to detect damage: "crc32c:HEX" or "md5:HEX". Unlike Digest,
	// it does not show that two blobs are the same.
	Checksum string `json:"checksum,omitempty"`
	// Target is a digest of where an HTTP redirect led, if Version alone would not tell that file from another.
	Target Key `json:"target,omitempty"`
	// Unpack marks a directory's blob that is a tar archive, whose members are served instead of it. Their names are
	// relative to the directory's root. Path is then only a label, and need not be unique.
	Unpack bool `json:"unpack,omitempty"`
	// Selection, if set, serves only some members of a blob that is unpacked.
	Selection *Selection `json:"selection,omitempty"`
}

// Entry describes one thing in a node's cache. Items of any name, in any JobCache, may share it.
type Entry struct {
	// Key hashes all that decides the entry's bytes, and who may see them.
	Key Key `json:"key"`
	// DigestKey is a second key, under which the entry can be found once its SHA256, or the Hub's digest of the file,
	// has been verified.
	DigestKey Key `json:"digestKey,omitempty"`
	// DigestScope is set for a public HDFS entry that has a DigestKey. It is the namespace whose items may use that
	// key, or AnyNamespace.
	DigestScope string `json:"digestScope,omitempty"`
	// Lineage is the same for every version of a directory, so that a new version can reuse an old one's files. It is
	// empty for other kinds.
	Lineage Key  `json:"lineage,omitempty"`
	Kind    Kind `json:"kind"`
	// URI has no credentials or query. It is for showing, and cannot be used to fetch.
	URI     string `json:"uri"`
	Version string `json:"version,omitempty"`
	// Size is that of the bytes as published, or UnknownSize.
	Size int64 `json:"size"`
	// Namespace is the only namespace that may use a private entry. It is empty for a public one.
	Namespace string `json:"namespace,omitempty"`
	// SHA256 is the digest that the user demands, in lower-case hex.
	SHA256          string `json:"sha256,omitempty"`
	StripComponents int    `json:"stripComponents,omitempty"`
	// OnDemand marks a file or directory for which a node caches only the listing and the pages that were read.
	OnDemand bool `json:"onDemand,omitempty"`
	// ManyFiles marks a directory of more than FewFiles, which takes long to list and to fetch whatever its Size.
	ManyFiles bool `json:"manyFiles,omitempty"`
}

// EagerSize is what a node must fetch before a pod starts, or UnknownSize.
func (e Entry) EagerSize() int64 {
	if e.OnDemand {
		return 0
	}
	return e.Size
}

// Item is an entry under the name that pods see.
type Item struct {
	Entry
	Name string `json:"name"`
	// Streaming lets pods start before the entry is whole.
	Streaming bool `json:"streaming,omitempty"`
	// Hub is set if the item is in the volume's Hugging Face cache.
	Hub HubPlace `json:"hub,omitzero"`
}

// HubPlace is where Hugging Face's libraries look for an item.
type HubPlace struct {
	// Repository is its directory in their cache, such as "models--owner--name".
	Repository string `json:"repository"`
	// Ref is the branch, tag or commit in the item's URI, and Commit is what that is pinned to.
	Ref    string `json:"ref"`
	Commit string `json:"commit"`
	// Path is the item's in the repository, and empty for all of it.
	Path string `json:"path,omitempty"`
}

// Revision is a JobCache's items, each pinned to a version.
type Revision struct {
	ID    string `json:"id"`
	Items []Item `json:"items"`
	// Retention is how long its entries stay on a node with no job.
	Retention time.Duration `json:"retention"`
}

// Job is a set of pods that must all see the same bytes.
type Job struct {
	// ID is unique within the namespace.
	ID        string `json:"id"`
	Namespace string `json:"namespace"`
	Kind      string `json:"kind"`
	Name      string `json:"name"`
}
