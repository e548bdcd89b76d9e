package itemspec

import (
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func specOf(items ...v1alpha1.Item) *v1alpha1.JobCacheSpec {
	spec := &v1alpha1.JobCacheSpec{}
	for _, item := range items {
		spec.Files = append(spec.Files, v1alpha1.File{Item: item})
	}
	return spec
}

func TestAnItemGetsItsName(t *testing.T) {
	for want, item := range map[string]v1alpha1.Item{
		"env.tar.gz": {URI: "https://example.org/v1/env.tar.gz?sig=a/b"},
		"look up":    {URI: "https://example.org/look%20up"},
		"fragment":   {URI: "https://example.org/a#fragment"},
		"given":      {URI: "https://example.org/a#fragment", Name: " given\n"},
		"events":     {URI: "s3://warehouse/events/"},
		"warehouse":  {URI: "s3://warehouse/"},
		"distilgpt2": {URI: "hf://distilbert/distilgpt2@main"},
	} {
		items, err := Parse(specOf(item), "")
		require.NoError(t, err)
		assert.Equal(t, want, items[0].Name)
	}
}

func TestANameThatCannotBeServedIsRefused(t *testing.T) {
	for name, cause := range map[string]string{
		"..": "not a valid file name", "a/b": "slash", "a,b": "comma", "a\tb": "printable",
		strings.Repeat("é", 128): "255 bytes", ".JobCache.json": "manifest", "GOOD": "also that of files[0]",
	} {
		items, err := Parse(specOf(v1alpha1.Item{URI: "/good"}, v1alpha1.Item{URI: "/a", Name: name}), "https://example.org")
		assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err), name)
		assert.ErrorContains(t, err, "files[1]: ")
		assert.ErrorContains(t, err, cause)
		assert.Len(t, items, 1, "the other item is still returned")
	}
}

func TestSpellingsOfAnItemAreEqual(t *testing.T) {
	digest := strings.Repeat("ab", 32)
	want, err := Parse(specOf(v1alpha1.Item{URI: "https://example.org/app/a%20b", SHA256: digest}), "")
	require.NoError(t, err)
	own := specOf(v1alpha1.Item{URI: "a b", SHA256: strings.ToUpper(digest)})
	own.BaseURI = "https://example.org/app"
	for _, spec := range []*v1alpha1.JobCacheSpec{
		own,
		specOf(v1alpha1.Item{URI: " HTTPS://Example.ORG/app/a b\n", SHA256: "sha256:" + digest + "\n"}),
		specOf(v1alpha1.Item{URI: "/app/a b", SHA256: digest}),
	} {
		got, err := Parse(spec, "https://example.org/default/")
		require.NoError(t, err)
		assert.Equal(t, want[0].URI.String(), got[0].URI.String())
		assert.Equal(t, digest, got[0].SHA256)
	}
}

func FuzzName(f *testing.F) {
	for _, seed := range [][2]string{{"", "a#.."}, {"", "a#x%2Fy"}, {"", "a/%2e%2e"}, {"", "a%00"}, {" . ", "a"}, {"", "hf://o/r@v/"}, {"", "oci://h/r:t/"}, {".JobCache.json", "a"}} {
		f.Add(seed[0], seed[1])
	}
	f.Fuzz(func(t *testing.T, name, uri string) {
		items, err := Parse(specOf(v1alpha1.Item{URI: uri, Name: name}), "https://example.org/base/")
		if err != nil {
			require.Equal(t, fault.InvalidSpec, fault.ReasonOf(err))
			return
		}
		// It becomes one file in the volume, and one element of a comma list in the environment.
		got := items[0].Name
		require.True(t, fs.ValidPath(got) && got != "." && len(got) <= maxName && !strings.ContainsAny(got, "/,\x00\n"), "%q", got)
		require.NotEqual(t, v1alpha1.ManifestName, got)
	})
}

func TestPlacesThatClashAreRefused(t *testing.T) {
	file := func(uri, mountPath string) v1alpha1.File {
		return v1alpha1.File{Item: v1alpha1.Item{URI: uri, MountPath: mountPath}}
	}
	for want, spec := range map[string]v1alpha1.JobCacheSpec{
		"overlaps /jobcache":            {Files: []v1alpha1.File{file("s3://b/a", "/jobcache/a")}},
		"which is that of files[0]":     {Files: []v1alpha1.File{file("s3://b/a", "/mnt//a/"), file("s3://b/b", "/mnt/a/b")}},
		"files has no hf:// URI":        {HubCache: true, Files: []v1alpha1.File{file("s3://b/a", "")}},
		"the same part of a repository": {HubCache: true, Files: []v1alpha1.File{file("hf://o/r", ""), file("hf://o/r@main/onnx/", "")}},
		"is taken by hubCache":          {HubCache: true, Files: []v1alpha1.File{file("hf://o/r#.huggingface", "")}},
	} {
		_, err := Parse(&spec, "")
		require.ErrorContains(t, err, want)
	}
	items, err := Parse(&v1alpha1.JobCacheSpec{HubCache: true, Files: []v1alpha1.File{
		file("hf://datasets/o/r/a", "/mnt/a"), file("hf://datasets/o/r/ab", "/mnt/ab/"), file("hf://datasets/o/r@v1", ""),
	}}, "")
	require.NoError(t, err)
	assert.Equal(t, "/mnt/ab", items[1].MountPath)
	assert.Equal(t, content.HubPlace{Repository: "datasets--o--r", Ref: "main", Path: "ab"}, items[1].Hub)
}
