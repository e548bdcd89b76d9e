package oci

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// maxManifestBytes is the limit that registries and their clients agree on.
	maxManifestBytes = 4 << 20
	maxIndexDepth    = 4

	manifestTypes = ocispec.MediaTypeImageManifest + ", " + ocispec.MediaTypeImageIndex +
		", application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json"
)

// manifest is the manifest of an artifact or an image, or else an index of Manifests.
type manifest struct {
	SchemaVersion int
	Config        ocispec.Descriptor
	Layers        []ocispec.Descriptor
	Manifests     []ocispec.Descriptor

	digest digest.Digest
}

// findManifest returns the manifest that a tag or digest leads to, through any indexes.
func (r *repository) findManifest(ctx context.Context, reference string) (manifest, error) {
	found, err := r.checkManifest(ctx, reference)
	for range maxIndexDepth {
		children := slices.DeleteFunc(found.Manifests, func(child ocispec.Descriptor) bool {
			return child.Annotations["vnd.docker.reference.type"] == "attestation-manifest" || child.Digest.Validate() != nil
		})
		switch {
		case err != nil || len(children) == 0:
			return found, err
		case len(children) > 1:
			return r.choosePlatform(ctx, children)
		}
		found, err = r.childManifest(ctx, children[0].Digest)
	}
	return manifest{}, fault.New(fault.InvalidSpec, "%s is indexes within indexes, %d deep: name the artifact by its digest", r.ref, maxIndexDepth)
}

// checkManifest asks the registry what a reference names now, which also proves access. It asks with HEAD, because
// Docker Hub counts each GET of a manifest as a pull. If HEAD does not lead to a cached manifest, GET decides.
func (r *repository) checkManifest(ctx context.Context, reference string) (manifest, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	resp, err := r.request(ctx, http.MethodHead, "/manifests/"+reference, http.Header{"Accept": {manifestTypes}})
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" { // A GET would only wait as long again.
		return manifest{}, err
	}
	if err == nil {
		_ = resp.Body.Close()
		current := resp.Header.Get("Docker-Content-Digest")
		if isDigest(reference) {
			current = reference
		}
		if body, ok := r.cache.Get(manifestKey(current)); ok {
			return r.parseManifest(body)
		}
	}
	return r.fetchManifest(ctx, reference)
}

// childManifest returns a manifest that an index lists. Access has been proved with the index.
func (r *repository) childManifest(ctx context.Context, child digest.Digest) (manifest, error) {
	if body, ok := r.cache.Get(manifestKey(child.String())); ok {
		return r.parseManifest(body)
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	found, err := r.fetchManifest(ctx, child.String())
	if fault.ReasonOf(err) == fault.NotFound {
		return manifest{}, fault.New(fault.NotFound, "%s is an index that lists %s, which the registry lacks: push it again", r.ref, child)
	}
	return found, err
}

// fetchManifest gets a manifest, and caches it under the digest of its bytes.
func (r *repository) fetchManifest(ctx context.Context, reference string) (manifest, error) {
	resp, err := r.request(ctx, http.MethodGet, "/manifests/"+reference, http.Header{"Accept": {manifestTypes}})
	if err != nil {
		return manifest{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxManifestBytes+1))
	if err != nil {
		return manifest{}, source.TransportFault(err)
	}
	if len(body) > maxManifestBytes {
		return manifest{}, fault.New(fault.TooLarge, "the manifest is over the limit of 4 MiB: push the files as a directory, which is one layer")
	}
	actual := digest.FromBytes(body)
	if isDigest(reference) {
		actual = digest.Digest(reference).Algorithm().FromBytes(body)
		if actual.String() != reference {
			return manifest{}, fault.New(fault.SourceUnavailable,
				"%s served a manifest that does not hash to %s: check the registry, and any proxy before it", r.ref.Registry, reference)
		}
	}
	found, err := r.parseManifest(body)
	if err == nil {
		r.cache.Put(manifestKey(actual.String()), body)
	}
	return found, err
}

func (r *repository) parseManifest(body []byte) (manifest, error) {
	found := manifest{digest: digest.FromBytes(body)}
	err := json.Unmarshal(body, &found)
	switch {
	case found.SchemaVersion == 1:
		return manifest{}, fault.New(fault.InvalidSpec, "%s has a manifest in Docker's obsolete schema 1: push it again with a current tool", r.ref)
	case err != nil || found.SchemaVersion != 2:
		return manifest{}, fault.New(fault.InvalidSpec,
			"%s answered with no OCI manifest: check that the URI names a registry, and not its web site", r.ref.Registry)
	}
	return found, nil
}

func manifestKey(manifestDigest string) string { return "manifest " + manifestDigest }

func isDigest(reference string) bool { return digest.Digest(reference).Validate() == nil }
