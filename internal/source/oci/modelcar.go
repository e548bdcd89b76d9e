package oci

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// A ModelCar is a container image that holds a model in /models, as KServe defines it. Its item is that directory.

const (
	modelsDir = "models"

	dockerImageConfig = "application/vnd.docker.container.image.v1+json"

	// olot gives each layer that it adds the kind and the path of what that holds.
	olotTypeAnnotation = "olot.layer.content.type"
	olotPathAnnotation = "olot.layer.content.inlayerpath"
)

var (
	imageLayerType = regexp.MustCompile(`^application/vnd\.(oci\.image\.layer\.v1|docker\.image\.rootfs\.diff)\.tar`)
	archiveName    = regexp.MustCompile(`(?i)\.(tar|tgz|gz|zst|tzst)$`)
	// namesModelsDir matches a line of an image's history such as "COPY . /models", and not "COPY . /app/models".
	namesModelsDir = regexp.MustCompile(`(^|[\s="'\[,])/` + modelsDir + `([/\s"',;\]]|$)`)
)

// modelCar is the part of an image that holds a model.
type modelCar struct {
	// layers are applied in order, and root is the directory that is then served, or "" for all.
	layers []ocispec.Descriptor
	root   string
	// modelLayers leaves out the base image, which differs between platforms.
	modelLayers []ocispec.Descriptor
}

// imageConfig is what we read of an image's configuration.
type imageConfig struct {
	RootFS  ocispec.RootFS
	History []struct {
		CreatedBy  string `json:"created_by"`
		EmptyLayer bool   `json:"empty_layer"`
	}
}

func hasName(layer ocispec.Descriptor) bool { return layerName(layer) != "" }

// asModelCar returns nil for an artifact, and refuses a container image that holds no model.
func (r *repository) asModelCar(ctx context.Context, image manifest) (*modelCar, error) {
	if image.Config.MediaType != ocispec.MediaTypeImageConfig && image.Config.MediaType != dockerImageConfig {
		return nil, nil
	}
	config, err := r.imageConfig(ctx, image.Config)
	if err != nil {
		return nil, err
	}
	runnable := len(config.RootFS.DiffIDs) == len(image.Layers)
	first := min(config.firstModelLayer(len(image.Layers)), len(image.Layers))
	titled := slices.IndexFunc(image.Layers, hasName)
	if titled < 0 {
		if first == len(image.Layers) {
			return nil, fault.New(fault.InvalidSpec, "%s is a container image whose history puts nothing in /models: "+
				"mount it with a Kubernetes image volume (volumes[].image), or push its files with oras or modctl", r.ref)
		}
		return &modelCar{layers: image.Layers, root: modelsDir, modelLayers: image.Layers[first:]}, nil
	}

	member, err := r.wrappedFile(ctx, image.Layers[titled], runnable)
	if member == "" {
		return nil, err
	}
	car := &modelCar{layers: image.Layers, modelLayers: image.Layers[min(first, titled):]}
	if strings.HasPrefix(member, modelsDir+"/") || first < len(image.Layers) {
		car.root = modelsDir
	}
	// The layers with no title are needed only if they are a base image, which may have files in /models too.
	if car.root == "" || !runnable {
		car.layers = slices.DeleteFunc(slices.Clone(car.layers), func(layer ocispec.Descriptor) bool { return !hasName(layer) })
	}
	return car, nil
}

// wrappedFile returns the path of a file in a titled layer, if the layer is a tar around what its title names.
// It returns "" if the layer is itself that file: some artifacts pose as images, for registries that take nothing else.
func (r *repository) wrappedFile(ctx context.Context, layer ocispec.Descriptor, runnable bool) (string, error) {
	if !imageLayerType.MatchString(layer.MediaType) || isOrasDirectory(layer) {
		return "", nil
	}
	if name := layer.Annotations[olotPathAnnotation]; name != "" {
		return strings.TrimPrefix(name, "/"), nil
	}
	blob, err := blobOf(layer)
	if err != nil {
		return "", err
	}
	member, err := r.firstMember(ctx, blob)
	title := path.Base(layerName(layer))
	if path.Base(member) == title || !archiveName.MatchString(title) && (runnable || within(member, modelsDir)) {
		return member, err
	}
	return "", err
}

// firstModelLayer returns the index of the first layer from the step that names /models, or count if no step does.
func (c imageConfig) firstModelLayer(count int) int {
	index := 0
	for _, step := range c.History {
		if namesModelsDir.MatchString(step.CreatedBy) {
			return index
		}
		if !step.EmptyLayer {
			index++
		}
	}
	return count
}

// imageConfig reads a configuration. It is a blob, so Docker Hub does not count that as a pull.
func (r *repository) imageConfig(ctx context.Context, descriptor ocispec.Descriptor) (imageConfig, error) {
	blob, err := blobOf(descriptor)
	if err != nil || blob.Size > maxManifestBytes {
		return imageConfig{}, err
	}
	key := "config " + blob.Version
	text, cached := r.cache.Get(key)
	if !cached {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		body, err := r.Open(ctx, blob, 0, -1)
		if err == nil {
			defer body.Close()
			text, err = io.ReadAll(body)
		}
		if err != nil {
			return imageConfig{}, r.explainMissing(err, blob)
		}
		if digest.FromBytes(text) != descriptor.Digest {
			return imageConfig{}, fault.New(fault.SourceUnavailable,
				"%s served a configuration that does not hash to %s: check the registry, and any proxy before it", r.ref.Registry, blob.Version)
		}
		r.cache.Put(key, text)
	}
	var config imageConfig
	_ = json.Unmarshal(text, &config) // An artifact that poses as an image may have anything here.
	return config, nil
}

// modelCarContents lists the layers in the image's order, for the agent to apply one over another.
func (r *repository) modelCarContents(image *modelCar, keep func(string) bool) (contents, error) {
	if r.path != "" {
		return contents{}, fault.New(fault.InvalidSpec, "%s is a ModelCar image, so a path cannot lead into its layers: %s", r.ref, useInclude)
	}
	var blobs []content.Blob
	// A layer that is there twice counts at its last place, where it replaces all that it did before.
	seen := map[digest.Digest]bool{}
	for _, layer := range slices.Backward(image.layers) {
		blob, err := blobOf(layer)
		if err != nil {
			return contents{}, err
		}
		selection := content.Selection{Root: image.root, Overlay: true}
		name, inModels := strings.CutPrefix(layer.Annotations[olotPathAnnotation], "/"+modelsDir+"/")
		oneFile := inModels && image.root == modelsDir && layer.Annotations[olotTypeAnnotation] == "file"
		if seen[layer.Digest] || oneFile && !keep(name) {
			continue
		}
		if !oneFile {
			selection.Include, selection.Exclude = r.filter.Include, r.filter.Exclude
		}
		seen[layer.Digest] = true
		blob.Path = cmp.Or(layerName(layer), blob.Version)
		blobs = append(blobs, withSelection(blob, selection))
	}
	slices.Reverse(blobs)
	return contents{blobs: blobs, directory: true}, nil
}

// choosePlatform takes one image from an index of a ModelCar for several platforms. All nodes must get the same bytes,
// so it is refused if its model differs between amd64 and arm64. Any other index with a choice is refused too.
func (r *repository) choosePlatform(ctx context.Context, children []ocispec.Descriptor) (manifest, error) {
	var candidates []digest.Digest
	for _, architecture := range []string{"amd64", "arm64"} {
		at := slices.IndexFunc(children, func(child ocispec.Descriptor) bool {
			return child.Platform != nil && child.Platform.OS == "linux" && child.Platform.Architecture == architecture
		})
		if at >= 0 {
			candidates = append(candidates, children[at].Digest)
		}
	}
	// With no candidate, the first child still tells whether this is an ordinary image, which has another remedy.
	chosen, image, err := r.childModelCar(ctx, append(candidates, children[0].Digest)[0])
	if err != nil {
		return manifest{}, err
	}
	if image == nil || len(candidates) == 0 {
		return manifest{}, fault.New(fault.InvalidSpec, "%s is an index of %d artifacts: name one by its digest, such as @%s or @%s",
			r.ref, len(children), children[0].Digest, children[1].Digest)
	}
	if len(candidates) == 1 {
		return chosen, nil
	}
	_, other, err := r.childModelCar(ctx, candidates[1])
	if err != nil {
		return manifest{}, err
	}
	sameDigest := func(a, b ocispec.Descriptor) bool { return a.Digest == b.Digest }
	if other == nil || !slices.EqualFunc(image.modelLayers, other.modelLayers, sameDigest) {
		return manifest{}, fault.New(fault.InvalidSpec,
			"%s has other model layers for each platform: name one image by its digest (linux/amd64 is @%s, and linux/arm64 is @%s)",
			r.ref, candidates[0], candidates[1])
	}
	return chosen, nil
}

func (r *repository) childModelCar(ctx context.Context, child digest.Digest) (manifest, *modelCar, error) {
	found, err := r.childManifest(ctx, child)
	if err != nil {
		return manifest{}, nil, err
	}
	image, err := r.asModelCar(ctx, found)
	return found, image, err
}
