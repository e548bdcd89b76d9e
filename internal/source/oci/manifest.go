package oci

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	answerTimeout = 15 * time.Second
	// maxManifestBytes is what registries and their clients agree on.
	maxManifestBytes = 4 << 20
	maxIndexDepth    = 4

	manifestTypes = ocispec.MediaTypeImageManifest + ", " + ocispec.MediaTypeImageIndex +
		", application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json"
	dockerImageConfig = "application/vnd.docker.container.image.v1+json"
)

// manifest is an artifact's manifest, or an index of Manifests.
type manifest struct {
	SchemaVersion int
	Config        ocispec.Descriptor
	Layers        []ocispec.Descriptor
	Manifests     []ocispec.Descriptor

	digest digest.Digest
}

// findManifest follows any index that leaves no choice.
func (a *artifact) findManifest(ctx context.Context) (manifest, error) {
	reference := a.ref.Reference
	var choices []string
	for range maxIndexDepth {
		found, err := a.fetchManifest(ctx, reference)
		if err != nil {
			return manifest{}, err
		}
		children := slices.DeleteFunc(found.Manifests, func(child ocispec.Descriptor) bool {
			return child.Annotations["vnd.docker.reference.type"] == "attestation-manifest" || child.Digest.Validate() != nil
		})
		switch {
		case isImage(found):
			return manifest{}, fault.New(fault.InvalidSpec, "%s is a container image, not an artifact: mount it with a Kubernetes image volume (volumes[].image), or push its files with oras or modctl", a.ref)
		case len(children) == 0 && len(choices) > 1:
			return manifest{}, fault.New(fault.InvalidSpec, "%s is an index of %d artifacts: name one by its digest, such as @%s", a.ref, len(choices), strings.Join(choices[:2], " or @"))
		case len(children) == 0:
			return found, nil
		}
		// Even where there is a choice, the first child tells whether this is an image.
		reference = children[0].Digest.String()
		if len(choices) <= 1 {
			choices = choices[:0]
			for _, child := range children {
				choices = append(choices, child.Digest.String())
			}
		}
	}
	return manifest{}, fault.New(fault.InvalidSpec, "%s is indexes within indexes, %d deep: name the artifact by its digest", a.ref, maxIndexDepth)
}

// isImage allows for artifacts that pose as images, for the sake of registries that take nothing else.
func isImage(m manifest) bool {
	return (m.Config.MediaType == ocispec.MediaTypeImageConfig || m.Config.MediaType == dockerImageConfig) &&
		!slices.ContainsFunc(m.Layers, func(layer ocispec.Descriptor) bool { return layerName(layer) != "" })
}

func (a *artifact) fetchManifest(ctx context.Context, reference string) (manifest, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	resp, err := a.get(ctx, "/manifests/"+reference, http.Header{"Accept": {manifestTypes}})
	if fault.ReasonOf(err) == fault.NotFound {
		return manifest{}, fault.New(fault.NotFound, "%s has no %s in %s: check the repository, and the tag or digest", a.ref.Registry, reference, a.ref.Repository)
	}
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
	found := manifest{digest: digest.FromBytes(body)}
	if asked, err := digest.Parse(reference); err == nil && asked.Algorithm().FromBytes(body) != asked {
		return manifest{}, fault.New(fault.SourceUnavailable, "%s served a manifest that does not hash to %s: check the registry, and any proxy before it", a.ref.Registry, asked)
	}
	if json.Unmarshal(body, &found) != nil || found.SchemaVersion != 2 {
		return manifest{}, fault.New(fault.InvalidSpec, "%s answered with no OCI manifest: check that the URI names a registry, and not its web site", a.ref.Registry)
	}
	return found, nil
}
