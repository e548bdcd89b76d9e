package revision

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/origin"
)

func hexOf(bytes int) string { return strings.Repeat("ab", bytes) }

func TestAFragmentGivesDigestsOrAName(t *testing.T) {
	const wheel = "demo-1.0-py3-none-any.whl"
	sum := hexOf(32)
	for fragment, want := range map[string][3]string{
		"sha256=" + sum:                             {wheel, sum},
		"SHA256=" + strings.ToUpper(sum):            {wheel, sum},
		"sha-256=" + sum:                            {wheel, sum},
		"sha256:" + sum:                             {wheel, sum},
		"sha256%3D" + sum:                           {wheel, sum},
		"sha256=" + sum + "&subdirectory=a/b":       {wheel, sum},
		"egg=demo[x,y]&sha256=" + sum:               {wheel, sum},
		"env&sha256=" + sum:                         {"env", sum},
		"sha256=" + sum + "#env":                    {"env", sum},
		"blake2b=" + hexOf(64) + "&sha256=" + sum:   {wheel, sum},
		"md5=" + hexOf(16):                          {wheel, "", "md5:" + hexOf(16)},
		"sha1=" + hexOf(20):                         {wheel, "", "sha1:" + hexOf(20)},
		"sha3_256=" + sum:                           {wheel, "", "sha3_256:" + sum},
		"sha512=" + hexOf(64) + "&md5=" + hexOf(16): {wheel, "", "sha512:" + hexOf(64)},
		"sha384=" + hexOf(48) + "&sha256=" + sum:    {wheel, sum, "sha384:" + hexOf(48)},
		"egg=demo":                                  {wheel},
		"R&D":                                       {"R&D"},
		"date=2026":                                 {"date=2026"},
		"shard1=12":                                 {"shard1=12"},
		"sha256":                                    {"sha256"},
	} {
		requests, err := Parse(specOf(v1alpha1.Item{URI: "https://example.org/" + wheel + "#" + fragment}), "")
		require.NoError(t, err, fragment)
		assert.Equal(t, want, [3]string{requests[0].Name, requests[0].SHA256, requests[0].Digest}, fragment)
	}
}

func TestADigestThatCannotBeHonouredIsRefused(t *testing.T) {
	const file = "https://example.org/f#"
	for cause, item := range map[string]v1alpha1.File{
		"64 hex digits":        {Item: v1alpha1.Item{URI: file + "sha256=abc"}},
		"32 hex digits":        {Item: v1alpha1.Item{URI: file + "md5="}},
		"remove the wrong one": {Item: v1alpha1.Item{URI: file + "sha256=" + hexOf(32), SHA256: strings.Repeat("0", 64)}},
		"two different":        {Item: v1alpha1.Item{URI: file + "md5=" + hexOf(16) + "&md5=" + strings.Repeat("0", 32)}},
		"cannot be verified":   {Item: v1alpha1.Item{URI: file + "blake2b=" + hexOf(64)}},
		"own digests":          {Item: v1alpha1.Item{URI: "hf://org/repo/f#md5=" + hexOf(16)}},
		"sha256 cannot be":     {Item: v1alpha1.Item{URI: file + "sha256=" + hexOf(32)}, FetchPolicy: v1alpha1.OnDemand},
		"sha512 cannot be":     {Item: v1alpha1.Item{URI: file + "sha512=" + hexOf(64)}, FetchPolicy: v1alpha1.OnDemand},
	} {
		_, err := Parse(&v1alpha1.JobCacheSpec{Files: []v1alpha1.File{item}}, "")
		assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err), cause)
		assert.ErrorContains(t, err, cause)
	}
}

func TestADigestInTheURIIsPinned(t *testing.T) {
	server, err := origin.Start("127.0.0.1:0")
	require.NoError(t, err)
	defer server.Down()
	url := server.Put("f", []byte("bytes"))
	check := func(item v1alpha1.Item) Item { return checkAfter(t, v1alpha1.File{Item: item}, nil) }

	field := check(v1alpha1.Item{URI: url, SHA256: hexOf(32)})
	assert.Equal(t, field, check(v1alpha1.Item{URI: url + "#sha256=" + hexOf(32)}))
	assert.Equal(t, field, check(v1alpha1.Item{URI: url + "#sha256=" + hexOf(32), SHA256: "sha256:" + hexOf(32)}))
	other := check(v1alpha1.Item{URI: url + "#sha512=" + hexOf(64)})
	assert.Equal(t, "sha512:"+hexOf(64), other.Blob.Digest)
	assert.NotEqual(t, check(v1alpha1.Item{URI: url}).Key, other.Key, "a copy that was never verified must not serve")
}

func TestATrailingSlashIsAFileIfTheItemSaysSo(t *testing.T) {
	const url = "https://example.org/api/sets/5/download/"
	spec := specOf(v1alpha1.Item{URI: url, Name: "set.csv"}, v1alpha1.Item{URI: url + "#other.csv"})
	spec.Archives = []v1alpha1.Archive{{Item: v1alpha1.Item{URI: url}}}
	requests, err := Parse(spec, "")
	require.NoError(t, err)
	assert.Equal(t, "download", requests[2].Name)

	for _, uri := range []string{url, "https://example.org"} {
		_, err = Parse(specOf(v1alpha1.Item{URI: uri}), "")
		assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err))
		assert.ErrorContains(t, err, "set the item's name")
	}
}
