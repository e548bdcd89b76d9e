package revision

import (
	"strconv"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxVersion bounds what a server can make us store for an item.
const maxVersion = 2048

var errFilteredFile = fault.New(fault.InvalidSpec, "include and exclude choose among a directory's files, but this is one file; remove them, or name the directory")

func (r *Request) pinBlob(item *Item, namespace string, found source.Resolution) error {
	blob := found.Blobs[0]
	if r.location.filtered() {
		return errFilteredFile
	}
	if len(blob.Version) > maxVersion {
		return fault.New(fault.TooLarge, "the source's version of it has %d bytes, and the limit is %d; have the server send a shorter ETag", len(blob.Version), maxVersion)
	}
	item.Blob, item.Size = &blob, blob.Size
	item.Key = keyOf(&item.Entry, "blob", found.Origin, blob.Version, blob.Digest, strconv.FormatInt(blob.Size, 10), r.sha256)
	item.setDigestKey(namespace, found)
	r.keepPrevious(item)
	return nil
}

// setDigestKey lets an item with a sha256 use a copy from another URI. Any tenant can claim any digest for a server of
// their own, so the key is shared between namespaces only if the copy was fetched with no credentials.
func (i *Item) setDigestKey(namespace string, found source.Resolution) {
	// A sign-in page proves no access to the file. If the page itself is wanted, its download will match.
	if i.SHA256 == "" || found.WebPage {
		return
	}
	scoped := i.Entry
	if i.PublicOnHDFS() {
		i.DigestScope = content.AnyNamespace
		if i.Location.Secret != "" {
			i.DigestScope, scoped.Namespace = namespace, namespace
		}
	}
	i.DigestKey = keyOf(&scoped, "sha256", i.SHA256)
}

func (r *Request) expected() source.Expected {
	return source.Expected{Name: r.Name, Archive: r.Archive, Checksummed: r.sha256 != ""}
}
