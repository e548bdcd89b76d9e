package fill

import (
	"os"
	"testing"
	"testing/fstest"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/oci"
	"github.com/jobcache/jobcache/test/fixed"
	"github.com/jobcache/jobcache/test/registry"
)

func TestTheFilesOfImagesAndArtifactsInARegistry(t *testing.T) {
	r := registry.Start(t, registry.Options{})
	base := registry.BaseLayer("amd64")
	config, weights := registry.OlotLayer("config.json", "c"), registry.OlotLayer("onnx/model.onnx", string(small))
	card := registry.OlotLayer("README.md", "r")
	card.Gzip = true
	model := files{"config.json": "c", "onnx/model.onnx": string(small), "README.md": "r"}
	titleOnly := func(layer registry.ImageLayer) registry.ImageLayer {
		layer.Annotations = map[string]string{ocispec.AnnotationTitle: layer.Annotations[ocispec.AnnotationTitle]}
		return layer
	}
	step := func(line string, members files) registry.ImageLayer {
		return registry.ImageLayer{CreatedBy: line, Files: members, Gzip: true}
	}
	copied := step("COPY . /models # buildkit", files{"models/config.json": "old", "models/tmp/x": "x", "models/w": "w"})

	r.PushIndex(t, "m", "platforms",
		r.PushImage(t, "m", "arm", "arm64", registry.BaseLayer("arm64"), config, weights, card),
		r.PushImage(t, "m", "olot", "amd64", base, config, weights, card))
	r.PushImage(t, "m", "titles", "amd64", base, titleOnly(card), titleOnly(config), titleOnly(weights))
	r.PushImage(t, "m", "flat", "amd64", titleOnly(registry.ImageLayer{Files: files{"config.json": "c"}, Annotations: config.Annotations}))
	r.PushImage(t, "m", "containerfile", "amd64", base, step("WORKDIR /", nil), copied,
		step("RUN ./convert", files{"models/.wh.tmp": "", "models/config.json": "new", "var/log/convert": "done"}))
	r.PushImage(t, "m", "extended", "amd64", base, copied, config)
	r.PushImage(t, "m", "repeated", "amd64", config, copied, config)

	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{
		"top.json": {Data: []byte("t")}, "data/a.json": {Data: []byte("a")}, "data/a.bin": {Data: []byte("b")}, "data/logs/l": {},
	}))
	r.PushDir(t, "m", "oras", dir)
	modelPack := func(kind, name string, members files) ocispec.Descriptor {
		return r.PushLayer(t, "m", "application/vnd."+kind+".v1.tar", registry.Tar(t, members), map[string]string{"org.cncf.model.filepath": name})
	}
	r.PushManifest(t, "m", "modelpack",
		modelPack("cncf.model.weight", "w.bin", files{"w.bin": "w"}),
		modelPack("cncf.model.code", "src", files{"src/a.py": "a", "src/b.json": "b"}))
	r.PushManifest(t, "m", "modelkit", modelPack("kitops.modelkit.model", "w.bin", files{"w.bin": "w"}))

	for name, c := range map[string]struct {
		tag              string
		include, exclude []string
		want             files
	}{
		"olot":                     {tag: "olot", want: model},
		"olot, for two platforms":  {tag: "platforms", want: model},
		"olot, with include":       {tag: "olot", include: []string{"/onnx/"}, want: files{"onnx/model.onnx": string(small)}},
		"only titles":              {tag: "titles", want: model},
		"only titles, and exclude": {tag: "titles", exclude: []string{"onnx/"}, want: files{"config.json": "c", "README.md": "r"}},
		"no models directory":      {tag: "flat", want: files{"config.json": "c"}},
		"a Containerfile":          {tag: "containerfile", want: files{"config.json": "new", "w": "w"}},
		"olot on a Containerfile":  {tag: "extended", want: files{"config.json": "c", "tmp/x": "x", "w": "w"}},
		"one layer twice":          {tag: "repeated", want: files{"config.json": "c", "tmp/x": "x", "w": "w"}},
		"oras, with exclude":       {tag: "oras", exclude: []string{"*.bin", "logs/"}, want: files{"top.json": "t", "data/a.json": "a"}},
		"oras, with include":       {tag: "oras", include: []string{"*.json"}, want: files{"top.json": "t", "data/a.json": "a"}},
		"ModelPack, with include":  {tag: "modelpack", include: []string{"*.json"}, want: files{"src/b.json": "b"}},
		"ModelPack, with exclude":  {tag: "modelpack", exclude: []string{"*.py"}, want: files{"w.bin": "w", "src/b.json": "b"}},
		"a ModelKit":               {tag: "modelkit", want: files{"w.bin": "w"}},
	} {
		t.Run(name, func(t *testing.T) {
			network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
			require.NoError(t, err)
			uri, _, err := source.ParseURI("oci://"+r.Address+"/m:"+c.tag, "")
			require.NoError(t, err)
			filter, err := pathfilter.New(c.include, c.exclude)
			require.NoError(t, err)
			from, err := oci.New(source.Config{URI: uri, Secret: r.Secret(), Network: network, Filter: filter})
			require.NoError(t, err)
			defer func() { assert.NoError(t, from.Close()) }()
			resolved, err := from.Resolve(t.Context(), filter.Keeps)
			require.NoError(t, err)
			defer resolved.Listing.Close()

			s := newStage(t)
			_, err = s.run(t.Context(), aDir, resolved.Listing.Blobs(), fixed.Config(from))
			require.NoError(t, err)
			s.requireTree(t, c.want)
		})
	}
}
