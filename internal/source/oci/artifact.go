package oci

import (
	"cmp"
	"context"
	"path"
	"regexp"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/content/file"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// modelTar matches ModelPack's packed layers, under its present name and its former one. Other
// media types say nothing, since oras gives a plain file that of a tar.
var modelTar = regexp.MustCompile(`^application/vnd\.(cncf|cnai)\.model\.[a-z.]+\.v1\.tar(\+gzip|\+zstd)?$`)

func layerName(layer ocispec.Descriptor) string {
	return cmp.Or(layer.Annotations["org.cncf.model.filepath"], layer.Annotations["org.cnai.model.filepath"], layer.Annotations[ocispec.AnnotationTitle])
}

func isDirectory(layer ocispec.Descriptor) bool {
	return layer.Annotations[file.AnnotationUnpack] == "true"
}

func isPacked(layer ocispec.Descriptor) bool {
	return isDirectory(layer) || modelTar.MatchString(layer.MediaType)
}

func (a *artifact) Resolve(ctx context.Context, keep func(string) bool) (source.Resolution, error) {
	found, err := a.findManifest(ctx)
	if err != nil {
		return source.Resolution{}, err
	}
	resolved := source.Resolution{Origin: a.base + ":/" + a.path, Version: found.digest.String(), Private: a.private}
	// A manifest is at most maxManifestBytes long, so its layers fit in memory.
	blobs, directory, err := a.choose(append(found.Layers, found.Config), keep)
	if err != nil {
		return source.Resolution{}, err
	}
	if resolved.Directory = directory; !directory {
		resolved.Blobs = blobs
	} else if resolved.Listing, err = a.list(ctx, blobs); err != nil {
		return source.Resolution{}, err
	}
	if len(blobs) > 0 {
		if err := a.probe(ctx, blobs[0]); err != nil {
			resolved.Listing.Close()
			return source.Resolution{}, err
		}
	}
	return resolved, nil
}

func (a *artifact) list(ctx context.Context, blobs []content.Blob) (*listing.Listing, error) {
	sorter := listing.NewSorter(a.spill)
	defer sorter.Close()
	for _, blob := range blobs {
		if err := sorter.Add(blob); err != nil {
			return nil, err
		}
	}
	return listing.Write(a.spill, source.CheckListing(sorter.Sorted(ctx)))
}

// choose takes the layers at or below the URI's path. Like oras pull, it passes over those with no name.
func (a *artifact) choose(layers []ocispec.Descriptor, keep func(string) bool) (blobs []content.Blob, directory bool, err error) {
	found := false
	for _, layer := range layers {
		if layerName(layer) == "" && !modelTar.MatchString(layer.MediaType) {
			continue
		}
		name := path.Clean(layerName(layer))
		if layer.Digest.Validate() != nil || layer.Digest.Algorithm() != digest.SHA256 || layer.Size < 0 {
			return nil, false, fault.New(fault.InvalidSpec, "the layer %.300q has no valid SHA-256 digest and size: push the artifact again", name)
		}
		blob := content.Blob{Version: layer.Digest.String(), Digest: layer.Digest.String(), Size: layer.Size, Unpack: isPacked(layer)}
		switch {
		case blob.Unpack && a.path != "" && (within(a.path, name) || within(name, a.path)):
			return nil, false, fault.New(fault.InvalidSpec, "the layer %.300q is packed, so a path cannot lead into it: end the URI at the tag or digest, and choose layers with include", name)
		case name == a.path && !a.directory:
			return []content.Blob{blob}, false, nil
		case a.path == "":
			blob.Path = name
		case name != a.path && within(name, a.path):
			blob.Path = name[len(a.path)+1:]
		default:
			continue
		}
		found = true
		asked := blob.Path
		if isDirectory(layer) {
			asked = path.Join(asked, "file") // keep judges files, and a pattern such as dir/ matches only what is below.
		}
		if keep(asked) {
			blobs = append(blobs, blob)
		}
	}
	switch {
	case found:
		return blobs, true, nil
	case a.path != "":
		return nil, false, fault.New(fault.NotFound, "%s has no %.300q: check the path, letter case included, and leave the last / off a single file", a.ref, a.path)
	}
	return nil, false, fault.New(fault.NotFound, "%s has no layer with a file name: push the files with oras or modctl", a.ref)
}

func within(name, dir string) bool { return dir == "." || strings.HasPrefix(name+"/", dir+"/") }

// probe starts to read a layer, which may be kept behind other rules, or on another host, than the manifest.
func (a *artifact) probe(ctx context.Context, blob content.Blob) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	body, err := a.Open(ctx, blob, 0, min(1, blob.Size))
	if fault.ReasonOf(err) == fault.SourceChanged {
		return fault.New(fault.NotFound, "%s lacks the layer %s as its manifest describes it: push the artifact again", a.ref, blob.Digest)
	}
	if err != nil {
		return err
	}
	return body.Close()
}
