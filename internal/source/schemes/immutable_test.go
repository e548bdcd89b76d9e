package schemes

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/source"
)

func TestImmutable(t *testing.T) {
	commit, digest := strings.Repeat("a1", 20), "sha256:"+strings.Repeat("b2", 32)
	for text, want := range map[string]bool{
		"hf://owner/repo@" + commit + "/config.json": true,
		"hf://owner/repo@main":                       false,
		"hf://owner/repo/" + commit:                  false,
		"oci://registry.test/model@" + digest:        true,
		"oci://registry.test/model:v1@" + digest:     true,
		"oci://registry.test/model:v1":               false,
		"s3://bucket/key?versionId=3HL4kq":           true,
		"s3://bucket/key?versionId=null":             false,
		"s3a://bucket/key":                           false,
		"https://host.test/key?versionId=3HL4kq":     false,
	} {
		uri, _, err := source.ParseURI(text, "")
		require.NoError(t, err)
		assert.Equal(t, want, Immutable(uri), text)
	}
}
