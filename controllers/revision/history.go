package revision

import (
	"slices"
	"strconv"

	"github.com/jobcache/jobcache/internal/source"
)

// The Hub and registries version a whole repository, so an item's version also changes when only other files do. The
// code here keeps such a change from causing a new revision or a new download.

// findSameURI remembers the last revision's item with the same name and URI.
func (r *Request) findSameURI(items []Item) {
	at := slices.IndexFunc(items, func(item Item) bool {
		return item.Name == r.Name && item.URI == source.Redact(r.URI)
	})
	if at >= 0 {
		r.sameURI = items[at]
	}
}

// shareAcrossCommits lets a file from the Hub use a node's copy from any commit that has the same bytes at that path.
// A directory needs no such key, because its next version links the files that did not change.
func (r *Request) shareAcrossCommits(item *Item) {
	if r.URI.Scheme != "hf" || item.Blob == nil || item.Blob.Digest == "" || item.SHA256 != "" || item.OnDemand {
		return
	}
	if r.sameURI.Key == item.Key {
		// An item from an earlier release may have no such key, and adding one would make a new revision.
		item.DigestKey = r.sameURI.DigestKey
		return
	}
	item.DigestKey = keyOf(&item.Entry, "digest", string(item.Origin), item.Blob.Digest,
		strconv.FormatInt(item.Size, 10))
}
