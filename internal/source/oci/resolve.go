package oci

import (
	"context"
	"reflect"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// contents is what the URI names in one manifest. A manifest is at most maxManifestBytes long, so that fits in memory.
type contents struct {
	// blobs are in the order of the listing. There is one if directory is false.
	blobs     []content.Blob
	directory bool
}

// Resolve gives the manifest's digest as the version, and each blob its layer's digest.
func (r *repository) Resolve(ctx context.Context, keep func(string) bool) (source.Resolution, error) {
	version, current, err := r.readContents(ctx, r.ref.Reference, keep)
	if err != nil {
		return source.Resolution{}, err
	}
	if len(current.blobs) > 0 {
		if err := r.checkReadable(ctx, current.blobs[0]); err != nil {
			return source.Resolution{}, err
		}
	}
	if version != r.previousVersion && isDigest(r.previousVersion) && !isDigest(r.ref.Reference) {
		// The registry may have deleted the earlier manifest. Then the new version is the only choice.
		if _, previous, err := r.readContents(ctx, r.previousVersion, keep); err == nil && reflect.DeepEqual(previous, current) {
			version = r.previousVersion
		}
	}
	resolved := source.Resolution{Origin: r.baseURL + ":/" + r.path, Version: version, Directory: current.directory}
	if !current.directory {
		resolved.Blobs = current.blobs
		return resolved, nil
	}
	resolved.Listing, err = listing.Write(r.spill, source.CheckListing(listing.Of(current.blobs...)))
	return resolved, err
}

func (r *repository) readContents(ctx context.Context, reference string, keep func(string) bool) (version string, _ contents, _ error) {
	found, err := r.findManifest(ctx, reference)
	if err != nil {
		return "", contents{}, err
	}
	image, err := r.asModelCar(ctx, found)
	if err != nil {
		return "", contents{}, err
	}
	var named contents
	if image != nil {
		named, err = r.modelCarContents(image, keep)
	} else {
		named, err = r.artifactContents(ctx, found, keep)
	}
	return found.digest.String(), named, err
}

// checkReadable starts to read a layer, because layers may have other access rules than manifests, or be on another host.
func (r *repository) checkReadable(ctx context.Context, blob content.Blob) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := r.Open(ctx, blob, 0, min(1, blob.Size))
	if err != nil {
		return r.explainMissing(err, blob)
	}
	return body.Close()
}

// explainMissing is for an error of Open during a check. Nothing is pinned yet, so nothing can have changed.
func (r *repository) explainMissing(err error, blob content.Blob) error {
	if fault.ReasonOf(err) == fault.SourceChanged {
		return fault.New(fault.NotFound, "%s lacks the layer %s as its manifest describes it: push it again", r.ref, blob.Version)
	}
	return err
}
