package revision

import (
	"context"
	"strings"

	"github.com/jobcache/jobcache/controllers/kube"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/s3"
	"github.com/jobcache/jobcache/internal/spill"
)

// Spill is the directory of this replica's temporary files.
func (a *Access) Spill() *spill.Dir { return a.resolver.listings.dir }

// Listing returns a directory's pinned listing, which the caller closes.
func (a *Access) Listing(ctx context.Context, record *Record, item *Item) (*listing.Listing, error) {
	digest := item.Directory.Digest
	if files := a.resolver.listings.get(digest); files != nil {
		return files, nil
	}
	packed, err := a.loadListing(ctx, record, item)
	if err == nil && packed == nil {
		name := listingName(ObjectName(record.Owner(), record.ID), digest)
		packed, err = kube.SingleFlight(ctx, &a.flights, name, func(ctx context.Context) ([]byte, error) {
			item, with, err := a.currentCredentials(ctx, record, item)
			if err != nil {
				return nil, err
			}
			return a.relist(ctx, record, item, with)
		})
	}
	if err != nil {
		return nil, err
	}
	if packed != nil {
		return listing.FromBytes(packed, digest), nil
	}
	if files := a.resolver.listings.get(digest); files != nil {
		return files, nil
	}
	return nil, fault.New(fault.SourceUnavailable,
		"the controller has no room for its listing just now: wait for other large directories")
}

// relist lists a directory again, for a listing that this replica never had or has evicted. It returns a small listing
// packed. It puts a large one in the cache, and returns nil.
func (a *Access) relist(ctx context.Context, record *Record, item *Item, with credentials) ([]byte, error) {
	found, err := a.resolveAgain(ctx, record, item, with)
	if err != nil {
		return nil, err
	}
	defer found.Listing.Close()
	pinned := found.Listing
	if pinned == nil || pinned.Digest != item.Directory.Digest {
		if pinned, err = a.rebuildListing(item, found); err != nil {
			return nil, err
		}
		defer pinned.Close()
	}
	a.resolver.listings.add(pinned)
	packed, _ := pinned.Bytes()
	return packed, nil
}

// rebuildListing derives the pinned listing from a current one that differs from it.
func (a *Access) rebuildListing(item *Item, found source.Resolution) (*listing.Listing, error) {
	older := notAfter(item.Directory.NewestModTime, blobsOf(found))
	candidates := []listing.Blobs{older}
	if strings.HasPrefix(item.URI, "s3://") || strings.HasPrefix(item.URI, "s3a://") {
		candidates = append(candidates, withoutS3Times(older))
	}
	for _, candidate := range candidates {
		files, err := listing.Write(a.Spill(), candidate)
		if err != nil || files.Digest == item.Directory.Digest {
			return files, err
		}
		files.Close()
	}
	return nil, fault.New(fault.SourceChanged,
		"the directory no longer holds the files that this job was pinned to; start a new job")
}

func withoutS3Times(blobs listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		for blob, err := range blobs {
			if !yield(s3.WithoutTime(blob), err) {
				return
			}
		}
	}
}

func notAfter(modTime int64, blobs listing.Blobs) listing.Blobs {
	return func(yield func(content.Blob, error) bool) {
		for blob, err := range blobs {
			if (err != nil || blob.ModTime <= modTime) && !yield(blob, err) {
				return
			}
		}
	}
}
