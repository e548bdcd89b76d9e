package revision

import (
	"strconv"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxVersion bounds what a server can make us store for an item.
const maxVersion = 2048

func (r *Request) pinBlob(item *Item, found source.Resolution) error {
	blob := found.Blobs[0]
	if r.location.filtered() {
		return fault.New(fault.InvalidSpec, "include and exclude choose among a directory's files, but this is one file; remove them, or name the directory")
	}
	if len(blob.Version) > maxVersion {
		return fault.New(fault.TooLarge, "the source's version of it has %d bytes, and the limit is %d; have the server send a shorter ETag", len(blob.Version), maxVersion)
	}
	item.Blob, item.Size = &blob, blob.Size
	item.Key = keyOf(&item.Entry, "blob", found.Origin, blob.Version, blob.Digest, strconv.FormatInt(blob.Size, 10), r.sha256)
	if r.sha256 != "" {
		item.DigestKey = keyOf(&item.Entry, "sha256", r.sha256)
	}
	return nil
}
