package revision

import (
	"context"
	"iter"

	appsv1 "k8s.io/api/apps/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/s3"
)

// ignoreReupload gives an S3 item what the last check found, if the same bytes have only been uploaded again.
// Their new times and version ids would otherwise make a new revision.
func (r *Resolver) ignoreReupload(ctx context.Context, request *Request, found *source.Resolution) error {
	old := request.sameURI
	onS3 := request.URI.Scheme == "s3" || request.URI.Scheme == "s3a"
	if !onS3 || request.URI.RawQuery != "" || old.Origin != content.KeyOf(found.Origin) {
		return nil
	}
	if !found.Directory {
		if old.Blob != nil && s3.SameBytes(*old.Blob, found.Blobs[0]) {
			found.Blobs = []content.Blob{*old.Blob}
		}
		return nil
	}
	// A long listing is not stored. It must stay what the source lists, since that is how it is recovered.
	_, short := found.Listing.Bytes()
	if !short || old.Directory == nil || old.Directory.Digest == found.Listing.Digest || old.Size != found.Listing.FileBytes {
		return nil
	}
	var stored appsv1.ControllerRevision
	name := listingName(request.lastRevision, old.Directory.Digest)
	if err := r.Client.Live.Get(ctx, r.Client.Own(name), &stored); err != nil {
		return client.IgnoreNotFound(err)
	}
	// A stored listing that cannot be read only costs a new revision.
	if packed, err := decodeListing(&stored); err == nil {
		before := listing.FromBytes(packed, old.Directory.Digest).Blobs()
		if sameFiles(before, found.Listing.Blobs()) {
			found.Listing, err = listing.Write(nil, before) // Both are in memory, so neither has a file to close.
			return err
		}
	}
	return nil
}

// sameFiles reports whether two listings of one S3 directory have the same bytes at the same paths.
func sameFiles(before, now listing.Blobs) bool {
	next, stop := iter.Pull2(now)
	defer stop()
	for old, oldErr := range before {
		current, err, ok := next()
		if !ok || err != nil || oldErr != nil || !s3.SameBytes(old, current) {
			return false
		}
	}
	_, _, more := next()
	return !more
}
