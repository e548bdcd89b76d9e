package revision

import (
	"cmp"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// checkDirectory refuses the settings that only a file can have.
func (r *Request) checkDirectory() error {
	switch {
	case r.Archive:
		return fault.New(fault.InvalidSpec, "it is a directory, not an archive; "+
			"list it under files, or add /<path> to the URI to name an archive in it")
	case r.SHA256 != "":
		return fault.New(fault.InvalidSpec, "it is a directory, and sha256 is for one file; remove sha256")
	}
	return nil
}

func (r *Request) setDirectory(item *Item, found source.Resolution) ([]byte, error) {
	if err := r.checkDirectory(); err != nil {
		return nil, err
	}
	if found.Listing.Files == 0 && r.location.filtered() {
		return nil, fault.New(fault.NotFound, "include and exclude leave none of its files; correct the patterns")
	}
	files, digest := found.Listing, found.Listing.Digest
	item.Kind = content.Directory
	item.Size = files.FileBytes
	item.ManyFiles = files.Files > content.FewFiles
	item.Directory = &Directory{Digest: digest, NewestModTime: files.NewestModTime}
	item.Version = cmp.Or(item.Version, digest[:idLength])
	item.Key = keyOf(&item.Entry, "listing", found.Origin, digest)
	// An on-demand entry has no files that the next version could link to.
	if !r.OnDemand {
		item.Lineage = keyOf(&item.Entry, "lineage", found.Origin)
	}
	packed, _ := files.Bytes()
	return packed, nil
}
