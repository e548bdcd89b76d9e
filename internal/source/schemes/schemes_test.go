package schemes

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

func config(t *testing.T, raw string) source.Config {
	t.Helper()
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
	require.NoError(t, err)
	return source.Config{URI: uri, Network: network}
}

func TestEverySchemeOpensAndNames(t *testing.T) {
	for raw, name := range map[string]string{
		"http://web.test/a.tgz":           "a.tgz",
		"HTTPS://web.test/a%20b?sig=1":    "a b",
		"hdfs://namenode.test/app/lib/":   "lib",
		"webhdfs://namenode.test/a.jar":   "a.jar",
		"swebhdfs://namenode.test/a.jar":  "a.jar",
		"s3://bucket/events/":             "events",
		"s3a://bucket/":                   "bucket",
		"hf://owner/model@v1":             "model",
		"oci://registry.test/team/set:v1": "set",
	} {
		item := config(t, raw)
		src, err := New(item)
		require.NoError(t, err, raw)
		assert.NoError(t, src.Close())
		assert.Equal(t, name, DefaultName(item.URI), raw)
	}
}

func TestUnknownSchemeListsTheKnown(t *testing.T) {
	_, err := New(config(t, "ftp://host/a"))
	assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err))
	assert.ErrorContains(t, err, "gs, hdfs, hf, http, https, oci, s3, s3a, swebhdfs")
}
