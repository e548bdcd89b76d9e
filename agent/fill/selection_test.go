package fill

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func (b *bucket) selectedLayer(label string, selection content.Selection, members files) *bucket {
	archive := tarGzOf(b.t, members)
	digest := content.SelectionDigestPrefix + "sha256:" + sha256Of(archive)
	return b.add(content.Blob{Path: label, Digest: digest, Unpack: true, Selection: &selection}, archive)
}

// imageOf labels the layers "a", "b" and so on.
func imageOf(t *testing.T, layers ...files) *bucket {
	image := newBucket(t)
	for i, members := range layers {
		image.selectedLayer(string(rune('a'+i)), content.Selection{Root: "models", Overlay: true}, members)
	}
	return image
}

func TestPatternsChooseAmongALayersMembers(t *testing.T) {
	members := files{"d/a.json": "1", "d/a.bin": "2", "d/logs/b.json": "3", "d/.wh.json": "4"}
	selection := content.Selection{Include: []string{"*.json"}, Exclude: []string{"logs/"}}
	first, second := newStage(t), newStage(t)
	newBucket(t).selectedLayer("d", selection, members).requireFills(first, files{"d/a.json": "1", "d/.wh.json": "4"}, "d")
	assert.NoDirExists(t, first.DataPath()+"/d/logs")

	// What other patterns left of the layer is not the layer.
	second.predecessor = first
	selection = content.Selection{Exclude: []string{"*.json"}}
	newBucket(t).selectedLayer("d", selection, members).requireFills(second, files{"d/a.bin": "2"}, "d")

	none := newBucket(t).selectedLayer("d", content.Selection{Include: []string{"*.txt"}}, members)
	requireFault(t, none.fill(t.Context(), newStage(t)), fault.BadArchive, "leave none")
}

func TestAnImagesLayersAreAppliedInOrder(t *testing.T) {
	lower := files{"bin/sh": "shell", "models/a": "1", "models/d/b": "2", "models/link": linkTo + "d"}
	for name, c := range map[string]struct{ upper, want files }{
		"a new file":       {files{"models/d/c": "3"}, files{"a": "1", "d/b": "2", "d/c": "3", "link": linkTo + "d"}},
		"a changed file":   {files{"models/a": "new"}, files{"a": "new", "d/b": "2", "link": linkTo + "d"}},
		"changed kinds":    {files{"models/a/x": "3", "models/d": "4"}, files{"a/x": "3", "d": "4", "link": linkTo + "d"}},
		"whiteouts":        {files{"models/.wh.d": "", "models/.wh.link": "", "models/new/.wh.x": ""}, files{"a": "1"}},
		"deleted and made": {files{"models/.wh.d": "", "models/d/c": "3"}, files{"a": "1", "d/c": "3", "link": linkTo + "d"}},
		"opaque":           {files{"models/d/.wh..wh..opq": "", "models/d/c": "3"}, files{"a": "1", "d/c": "3", "link": linkTo + "d"}},
		"an opaque root":   {files{"models/.wh..wh..opq": "", "models/c": "3"}, files{"c": "3"}},
		"a deleted root":   {files{".wh.models": "", "models/c": "3"}, files{"c": "3"}},
		"not through link": {files{"models/link/.wh.b": "", "models/link/c": "3"}, files{"a": "1", "d/b": "2", "link/c": "3"}},
		"nameless":         {files{"models/d/.wh...": "", "models/d/.wh.": ""}, files{"a": "1", "d/b": "2", "link": linkTo + "d"}},
	} {
		t.Run(name, func(t *testing.T) { imageOf(t, lower, c.upper).requireFills(newStage(t), c.want, "a", "b") })
	}
	for _, upper := range []files{{".wh.models": ""}, {"models": linkTo + os.TempDir()}} {
		requireFault(t, imageOf(t, lower, upper).fill(t.Context(), newStage(t)), fault.BadArchive, "no files in /models")
	}
}

func TestANewImageLinksOnlyTheLayersThatAreWholeInTheOldOne(t *testing.T) {
	base, weights, config := files{"bin/sh": "shell"}, files{"models/weights": "w"}, files{"models/config": "old"}
	first, second := newStage(t), newStage(t)
	imageOf(t, base, weights, config, files{"models/config": "new"}).
		requireFills(first, files{"weights": "w", "config": "new"}, "a", "b", "c", "d")
	second.predecessor = first
	imageOf(t, base, weights, config).requireFills(second, files{"weights": "w", "config": "old"}, "c")
}
