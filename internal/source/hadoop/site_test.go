package hadoop

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

// siteXML takes names and values, in turn.
func siteXML(pairs ...string) string {
	text := "<?xml version=\"1.0\"?>\n<?xml-stylesheet href=\"configuration.xsl\"?>\n<!-- licence -->\n<configuration>\n"
	for pair := range slices.Chunk(pairs, 2) {
		text += fmt.Sprintf("<property>\n <name>%s</name>\n <value>\n  %s\n </value>\n</property>\n", pair[0], pair[1])
	}
	return text + "</configuration>\n"
}

func clusterOf(t *testing.T, raw, core, site string) (*Cluster, error) {
	t.Helper()
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	return NewCluster(source.Config{URI: uri, Secret: source.Secret{"core-site.xml": []byte(core), "hdfs-site.xml": []byte(site)}})
}

func TestNameNodesFromXML(t *testing.T) {
	pair := siteXML("dfs.nameservices", "Prod, other", "dfs.ha.namenodes.Prod", "b, a", "domain", "${env.DOMAIN:-test}",
		"dfs.namenode.rpc-address.Prod.a", "A.${domain}:9000", "dfs.namenode.rpc-address.Prod.b", "b.test",
		"dfs.namenode.http-address.Prod.a", "0.0.0.0:50070", "dfs.namenode.rpc-address.other", "c.test:1")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(pair, "\n", "\r\n"))
	require.NoError(t, err)
	const both = "hdfs://a.test:9000,b.test:8020/f"
	for name, c := range map[string]struct{ uri, core, site, want string }{
		"no XML":             {"hdfs://NN.test//a/../f", "", "", "hdfs://nn.test:8020/f"},
		"default web port":   {"swebhdfs://nn.test/f", "", "", "swebhdfs://nn.test:9871/f"},
		"pair":               {"hdfs://Prod/f", "", pair, both},
		"other letter case":  {"hdfs://prod/f", "", pair, both},
		"saved on Windows":   {"hdfs://Prod/f", "", utf16, both},
		"wildcard and unset": {"webhdfs://Prod/f", "", pair, "webhdfs://a.test:50070,b.test:9870/f"},
		"federated":          {"hdfs://other/f", "", pair, "hdfs://c.test:1/f"},
		"default":            {"hdfs:///f", siteXML("fs.defaultFS", "hdfs://Prod"), pair, both},
		"default over HTTP":  {"webhdfs:///f", siteXML("fs.default.name", "hdfs://nn.test:9000"), "", "webhdfs://nn.test:9870/f"},
		"final": {
			"hdfs:///f", "<configuration><property><name>fs.defaultFS</name><value>hdfs://kept.test</value><final>true</final></property></configuration>",
			siteXML("fs.defaultFS", "hdfs://lost.test"), "hdfs://kept.test:8020/f",
		},
	} {
		cluster, err := clusterOf(t, c.uri, c.core, c.site)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, cluster.origin(), name)
	}
}

func TestBadXMLNamesTheCause(t *testing.T) {
	member := func(address string) string {
		return siteXML("dfs.ha.namenodes.prod", "a", "dfs.namenode.rpc-address.prod.a", address, "loop", "${loop}${loop}")
	}
	for _, c := range []struct{ uri, site, words string }{
		{"hdfs:///f", "", "fs.defaultFS"},
		{"webhdfs://nn.test/f?user.name=alice", "", "HADOOP_USER_NAME"},
		{"hdfs://prod/f", "/etc/hadoop/conf/hdfs-site.xml", "--from-file"},
		{"hdfs://prod/f", member(""), "does not set dfs.namenode.rpc-address.prod.a"},
		{"hdfs://prod/f", member("${undefined}:8020"), "${property}"},
		{"hdfs://prod/f", member("${loop}"), "${property}"},
		{"hdfs://prod/f", siteXML("dfs.ha.namenodes.prod", strings.Repeat("a,", 17)), "limit is 16"},
	} {
		_, err := clusterOf(t, c.uri, "", c.site)
		assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err), "%v", err)
		assert.ErrorContains(t, err, c.words)
	}
}
