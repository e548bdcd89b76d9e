package revision

import (
	"cmp"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

func (r *Request) pinDirectory(item *Item, found source.Resolution) ([]byte, error) {
	switch {
	case r.Archive:
		return nil, fault.New(fault.InvalidSpec, "it is a directory, not an archive; list it under files, or add /<path> to the URI to name an archive in it")
	case r.sha256 != "":
		return nil, fault.New(fault.InvalidSpec, "it is a directory, and sha256 is for one file; remove sha256")
	case len(found.Blobs) == 0 && r.location.filtered():
		return nil, fault.New(fault.NotFound, "include and exclude leave none of its files; correct the patterns")
	}
	if err := source.CheckListing(found.Blobs); err != nil {
		return nil, err
	}
	packed, digest, err := listing.Pack(found.Blobs)
	if err != nil {
		return nil, err
	}
	item.Kind, item.Directory = content.Directory, &Directory{Digest: digest}
	for _, blob := range found.Blobs {
		item.Size += max(blob.Size, 0)
		item.Directory.NewestModTime = max(item.Directory.NewestModTime, blob.ModTime)
	}
	item.Version = cmp.Or(item.Version, digest[:idLength])
	item.Key = keyOf(&item.Entry, "listing", found.Origin, digest)
	if !r.onDemand { // which has no files for the next version to link
		item.Lineage = keyOf(&item.Entry, "lineage", found.Origin)
	}
	return packed, nil
}
