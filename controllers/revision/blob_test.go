package revision

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
)

func specOf(items ...v1alpha1.Item) *v1alpha1.JobCacheSpec {
	spec := &v1alpha1.JobCacheSpec{}
	for _, item := range items {
		spec.Files = append(spec.Files, v1alpha1.File{Item: item})
	}
	return spec
}

func checksummed(t *testing.T, uri, secret string) *Request {
	item := v1alpha1.Item{URI: uri, SHA256: strings.Repeat("a", 64)}
	if secret != "" {
		item.SecretRef = &v1alpha1.SecretReference{Name: secret}
	}
	requests, err := Parse(specOf(item), "")
	require.NoError(t, err)
	return &requests[0]
}

func newFileItem(t *testing.T, request *Request, namespace string, found source.Resolution) Item {
	item, _, err := request.newItem(namespace, found)
	require.NoError(t, err)
	return item
}

func fileAt(version string, size int64) source.Resolution {
	return source.Resolution{Origin: "origin", Version: version, Blobs: []content.Blob{{Version: version, Size: size}}}
}

func TestADigestKeyCrossesNamespacesOnlyWithoutCredentials(t *testing.T) {
	found := fileAt("v1", 1)
	mirror := newFileItem(t, checksummed(t, "https://mirror/table", ""), "outsider", found)
	for _, scheme := range []string{"hdfs", "webhdfs", "swebhdfs"} {
		request := checksummed(t, scheme+"://namenode/table", "keytab")
		ours, theirs := newFileItem(t, request, "team", found), newFileItem(t, request, "outsider", found)
		assert.Equal(t, ours.Key, theirs.Key, "those who can read it share one copy")
		assert.NotContains(t, []content.Key{"", mirror.DigestKey, theirs.DigestKey}, ours.OfferedDigestKey())

		anonymous := newFileItem(t, checksummed(t, scheme+"://namenode/table", ""), "team", found)
		assert.Equal(t, mirror.DigestKey, anonymous.OfferedDigestKey())
	}

	found.WebPage = true
	assert.Empty(t, newFileItem(t, checksummed(t, "https://mirror/table", ""), "team", found).DigestKey, "a sign-in page proves no access")
}

func TestAChecksummedHTTPItemKeepsItsVersionWhileItsSizeStays(t *testing.T) {
	for uri, keeps := range map[string]bool{"https://host/table": true, "s3://bucket/table": false} {
		request := checksummed(t, uri, "")
		first := newFileItem(t, request, "team", fileAt("replica 1", 1))
		request.findPrevious([]Item{first})
		assert.Equal(t, keeps, assert.ObjectsAreEqual(first, newFileItem(t, request, "team", fileAt("replica 2", 1))), uri)
		assert.NotEqual(t, first.Key, newFileItem(t, request, "team", fileAt("replica 1", 2)).Key, uri)
	}
}
