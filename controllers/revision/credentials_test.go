package revision

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
)

func TestADefaultEndpointIsForItemsWhoseSecretNamesNone(t *testing.T) {
	resolver := loopbackResolver(t)
	location := Location{URI: "s3a://bucket/a", Endpoint: "http://minio.storage:9000"}
	for host, secret := range map[string]source.Secret{
		"minio.storage": {"AWS_ACCESS_KEY_ID": []byte("id"), "AWS_SECRET_ACCESS_KEY": []byte("key")},
		"own":           {"fs.s3a.endpoint": []byte("own")},
	} {
		c, err := resolver.connect(t.Context(), "team", false, location, credentials{secret: secret})
		require.NoError(t, err)
		assert.Equal(t, []string{host}, schemes.Hosts(location.URI, "", c.secret))
		assert.Equal(t, host != "own", c.tenant.FromChart)
		assert.Equal(t, host != "own", len(c.tenant.Hosts) > 0, "only the chart's host may be in another namespace")
		assert.NotContains(t, secret, "AWS_ENDPOINT_URL_S3", "the Secret itself is not changed")
	}
}

func TestCloudURIsAsUsersWriteThem(t *testing.T) {
	for raw, want := range map[string]struct {
		name, stored string
		immutable    bool
	}{
		"gs://bucket/a.bin#1767225600000000":               {"a.bin", "gs://bucket/a.bin", true},
		"gs://bucket/a.bin#2026":                           {"2026", "gs://bucket/a.bin", false},
		"abfss://models@team.dfs.core.windows.net/":        {"models", "abfss://models@team.dfs.core.windows.net/", false},
		"wasbs://models@team/a?sv=2021&sig=hush":           {"a", "wasbs://models@team/a", false},
		"az://models/a?versionid=2026-01-02T03:04:05.6Z":   {"a", "az://models/a", true},
		"https://hush@team.blob.core.windows.net/models/a": {"a", "https://team.blob.core.windows.net/models/a", false},
	} {
		item := v1alpha1.Item{URI: raw, SecretRef: &v1alpha1.SecretReference{Name: "login"}}
		spec := &v1alpha1.JobCacheSpec{Files: []v1alpha1.File{{Item: item}}}
		require.NoError(t, loopbackResolver(t).Validate(spec), raw)
		requests, err := Parse(spec, "")
		require.NoError(t, err)
		assert.Equal(t, want.name, requests[0].Name, raw)
		assert.Equal(t, want.stored, requests[0].location.redacted().URI, raw)
		assert.Equal(t, want.immutable, requests[0].immutable(), raw)
	}
}
