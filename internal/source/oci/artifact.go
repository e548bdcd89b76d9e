package oci

import (
	"cmp"
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"oras.land/oras-go/v2/content/file"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// layersAtOnce is how many layers a check looks into at one time.
const layersAtOnce = 8

// These match the media types of ModelPack's layers, and of KitOps's packed ones. Other media types
// do not say whether to unpack a layer, because oras gives a plain file that of a tar.
var (
	modelTar = regexp.MustCompile(`^application/vnd\.(cncf\.model|cnai\.model|kitops\.modelkit)\.[a-z.]+\.v1\.tar(\+gzip|\+zstd)?$`)
	modelRaw = regexp.MustCompile(`^application/vnd\.(cncf|cnai)\.model\.[a-z.]+\.v1\.raw$`)
)

// isOrasDirectory reports whether oras packed the layer from a directory, whose path is the layer's name.
func isOrasDirectory(layer ocispec.Descriptor) bool {
	return layer.Annotations[file.AnnotationUnpack] == "true"
}

// namedLayer is a layer with its blob, which has a path.
type namedLayer struct {
	layer ocispec.Descriptor
	blob  content.Blob
}

// artifactContents takes the layers at or below the URI's path. Like oras pull, it passes over those with no name.
func (r *repository) artifactContents(ctx context.Context, artifact manifest, keep func(string) bool) (contents, error) {
	var found []namedLayer
	for _, layer := range append(artifact.Layers, artifact.Config) {
		if layerName(layer) == "" && modelRaw.MatchString(layer.MediaType) {
			return contents{}, fault.New(fault.InvalidSpec,
				"%s has a model file with no path, in the layer %.100s: push it again with the annotation org.cncf.model.filepath", r.ref, layer.Digest)
		}
		if layerName(layer) == "" && !modelTar.MatchString(layer.MediaType) {
			continue
		}
		blob, err := blobOf(layer)
		if err != nil {
			return contents{}, err
		}
		blob.Unpack = isOrasDirectory(layer) || modelTar.MatchString(layer.MediaType)
		switch name := path.Clean(layerName(layer)); {
		case blob.Unpack && r.path != "" && (within(r.path, name) || within(name, r.path)):
			return contents{}, fault.New(fault.InvalidSpec, "the layer %.300q is packed, so a path cannot lead into it: %s", name, useInclude)
		case name == r.path && !r.directory:
			return contents{blobs: []content.Blob{blob}}, nil
		case r.path == "":
			blob.Path = name
		case name != r.path && within(name, r.path):
			blob.Path = name[len(r.path)+1:]
		default:
			continue
		}
		found = append(found, namedLayer{layer, blob})
	}
	switch {
	case len(found) > 0:
		blobs, err := r.applyFilter(ctx, found, keep)
		return contents{blobs: blobs, directory: true}, err
	case r.path != "":
		return contents{}, fault.New(fault.NotFound,
			"%s has no %.300q: check the path, letter case included, and leave the last / off a single file", r.ref, r.path)
	}
	return contents{}, fault.New(fault.NotFound, "%s has no layer with a file name: push the files with oras or modctl", r.ref)
}

// useInclude is the remedy for a URI whose path leads into a packed layer.
const useInclude = "end the URI at the tag or digest, and choose files with include"

// applyFilter returns the blobs of the layers that may hold a wanted file, in the order of a listing.
func (r *repository) applyFilter(ctx context.Context, layers []namedLayer, keep func(string) bool) ([]content.Blob, error) {
	wanted := make([]bool, len(layers))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(layersAtOnce)
	for i := range layers {
		group.Go(func() error {
			all, none, err := r.wantedMembers(ctx, layers[i], keep)
			wanted[i] = !none
			if !all && !none {
				layers[i].blob = withSelection(layers[i].blob, content.Selection{Include: r.filter.Include, Exclude: r.filter.Exclude})
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	var blobs []content.Blob
	for i, named := range layers {
		if wanted[i] {
			blobs = append(blobs, named.blob)
		}
	}
	slices.SortFunc(blobs, func(a, b content.Blob) int {
		return cmp.Or(strings.Compare(a.Path, b.Path), strings.Compare(a.Digest, b.Digest))
	})
	return blobs, nil
}

// wantedMembers reports whether all of a layer's files are wanted, or none. If neither is known, the agent chooses.
func (r *repository) wantedMembers(ctx context.Context, named namedLayer, keep func(string) bool) (all, none bool, err error) {
	name := named.blob.Path
	if !named.blob.Unpack || r.filter.Empty() {
		if isOrasDirectory(named.layer) {
			name = path.Join(name, "file") // keep judges files, so it is asked about one in the directory.
		}
		return keep(name), !keep(name), nil
	}
	all, none = r.filter.Below(name)
	if isOrasDirectory(named.layer) || name == "." {
		return all, none, nil
	}
	// A model's tar layer holds one file or one directory, and only its first member tells which.
	keptAsFile := keep(name)
	if all && keptAsFile || none && !keptAsFile {
		return all, none, nil
	}
	member, err := r.firstMember(ctx, named.blob)
	switch {
	case member == name:
		return keptAsFile, !keptAsFile, nil
	case within(member, name):
		return all, none, nil
	}
	return false, false, err
}
