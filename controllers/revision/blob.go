package revision

import (
	"strconv"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// maxVersion limits the length of a version, so that a server cannot make the record arbitrarily large.
const maxVersion = 2048

var errFilteredFile = fault.New(fault.InvalidSpec,
	"include and exclude choose among a directory's files, but this is one file; remove them, or name the directory")

func (r *Request) setBlob(item *Item, namespace string, found source.Resolution) error {
	blob := found.Blobs[0]
	if r.location.filtered() {
		return errFilteredFile
	}
	if len(blob.Version) > maxVersion {
		return fault.New(fault.TooLarge, "its version at the source has %d bytes, and the limit is %d; "+
			"have the server send a shorter ETag", len(blob.Version), maxVersion)
	}
	item.Blob, item.Size = &blob, blob.Size
	item.Key = keyOf(&item.Entry, "blob", found.Origin, blob.Version, blob.Digest,
		strconv.FormatInt(blob.Size, 10), r.SHA256)
	item.setDigestKey(namespace, found)
	r.reusePrevious(item)
	return nil
}

// setDigestKey lets an item with a sha256 use a cached copy from another URI. A tenant can claim any digest for their
// own server, so the key is shared between namespaces only if the copy was fetched without credentials.
func (i *Item) setDigestKey(namespace string, found source.Resolution) {
	// A sign-in page does not prove access to the file, so it gets no such key. If the page is really what the user
	// wants, its download will match the sha256.
	if i.SHA256 == "" || found.WebPage {
		return
	}
	scoped := i.Entry
	if i.PublicOnHDFS() {
		i.DigestScope = content.AnyNamespace
		if i.Location.Secret != "" {
			i.DigestScope = namespace
			scoped.Namespace = namespace
		}
	}
	i.DigestKey = keyOf(&scoped, "sha256", i.SHA256)
}

func (r *Request) expected() source.Expected {
	return source.Expected{Name: r.Name, Archive: r.Archive, Checksummed: r.Checksummed()}
}
