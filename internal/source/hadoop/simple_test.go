package hadoop_test

import (
	"io"
	"io/fs"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/hadoop"
)

// An HA pair with simple authentication, whose first NameNode is standby.
func TestNameService(t *testing.T) {
	t.Parallel()
	cluster := hadoop.Start(t, hadoop.Options{Mode: hadoop.HA, DataNodes: 3, Properties: map[string]string{
		"dfs.blocksize": blockSize, "dfs.client.retry.window.base": "1",
	}})
	cluster.Failover(t, 1)
	cluster.Fill(t, "/many", 1001, 0)
	cluster.Put(t, "/many/000/past the first batch", nil)
	views := []view{{cluster, "hdfs"}, {cluster, "webhdfs"}}
	for _, v := range views {
		t.Run(v.scheme, func(t *testing.T) {
			t.Run("contract", v.contract)
			t.Run("permissions", v.permissions)
			t.Run("visibility", v.visibility)
			t.Run("excluded directory", v.excludedDirectory)
			t.Run("changes", v.changes)
			t.Run("addresses", v.addresses)
			t.Run("guarded DataNodes", v.guardedDataNodes)
			t.Run("corrupt block", v.corruptBlock)
			t.Run("long listing", v.longListing)
			t.Run("open files", v.openFiles)
			t.Run("copies under way", v.copiesUnderWay)
			t.Run("mistakes", v.mistakes)
		})
	}
	t.Run("erasure coding", func(t *testing.T) { erasureCoding(t, cluster) })
	t.Run("open file behind a gateway", views[1].openFileBehindAGateway)
	t.Run("observer", func(t *testing.T) { observer(t, views) })
	t.Run("failover", func(t *testing.T) { failover(t, views) })
}

func (v view) visibility(t *testing.T) {
	owner := v.Secret(t, "hdfs")
	for _, name := range []string{"top/dir/file", "top/dir/sub/deep"} {
		v.Put(t, v.path(name), []byte(name))
	}
	for _, c := range []struct {
		changed                 string
		mode                    fs.FileMode
		privateFile, privateDir bool
	}{
		{"top", 0o755, false, false},
		{"top", 0o711, false, false},
		{"top", 0o754, true, true},
		{"top/dir", 0o751, false, true},
		{"top/dir", 0o754, true, true},
		{"top/dir/file", 0o604, false, false},
		{"top/dir/file", 0o771, true, true},
		{"top/dir/sub", 0o751, false, true},
		{"top/dir/sub", 0o754, false, true},
		{"top/dir/sub/deep", 0o640, false, true},
	} {
		v.Chmod(t, v.path(c.changed), c.mode)
		_, file := pin(t, v.uri("top/dir/file"), owner)
		_, dir := pin(t, v.uri("top/dir"), owner)
		assert.Equal(t, [2]bool{c.privateFile, c.privateDir}, [2]bool{file.Private, dir.Private}, "%s at %o", c.changed, c.mode)
		v.Chmod(t, v.path(c.changed), 0o755)
	}
	v.Chmod(t, v.path("top"), 0o700)
	assertRefusal(t, v.uri("top/dir/file"), v.Secret(t, "bob"), fault.AccessDenied, "directories above")
}

func (v view) excludedDirectory(t *testing.T) {
	v.Put(t, v.path("table/day/part"), nil)
	v.Put(t, v.path("table/day/_temporary/part"), nil)
	v.Chmod(t, v.path("table/day/_temporary"), 0o700)
	assertRefusal(t, v.uri("table"), v.Secret(t, "bob"), fault.AccessDenied, "_temporary")
	config := configAllowing(t, "127.0.0.1", v.uri("table"), v.Secret(t, "bob"))
	config.Excluded = func(dir string) bool { return dir == "day/_temporary" }
	src, err := schemes.New(config)
	require.NoError(t, err)
	defer src.Close()
	resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
	require.NoError(t, err)
	assert.Len(t, resolved.Blobs, 1)
	assert.False(t, resolved.Private)
}

func (v view) changes(t *testing.T) {
	then, data := time.UnixMilli(1_700_000_000_000), sourcetest.Bytes(1, 5000)
	for name, change := range map[string]func(path string){
		"time":    func(path string) { v.Touch(t, path, then.Add(time.Millisecond)) },
		"length":  func(path string) { v.Append(t, path, "more"); v.Touch(t, path, then) },
		"file id": func(path string) { v.Put(t, path, sourcetest.Bytes(2, len(data))); v.Touch(t, path, then) },
	} {
		v.Put(t, v.path(name), data)
		v.Touch(t, v.path(name), then)
		src, resolved := pin(t, v.uri(name), v.Secret(t, "alice"))
		assert.Equal(t, then.Unix(), resolved.Blobs[0].ModTime)
		body, err := src.Open(t.Context(), resolved.Blobs[0], 0, -1)
		require.NoError(t, err)
		_, err = io.ReadFull(body, make([]byte, 10))
		require.NoError(t, err)

		change(v.path(name))
		_, err = io.ReadAll(body)
		assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "%s, after the copy: %v", name, err)
		assert.NoError(t, body.Close())
		_, err = src.Open(t.Context(), resolved.Blobs[0], 0, -1)
		assert.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "%s, before the copy: %v", name, err)
	}
}

func (v view) addresses(t *testing.T) {
	data, path, alice := []byte("found"), v.path("address"), v.Secret(t, "alice")
	v.Put(t, path, data)
	named := requireFile(t, data, v.uri("address"), alice)
	assert.Equal(t, named, requireFile(t, data, v.scheme+"://"+path, alice), "fs.defaultFS")
	renamed := with(alice, "hdfs-site.xml", strings.ReplaceAll(string(alice["hdfs-site.xml"]), "minidfs", "Other"))
	assert.Equal(t, named, requireFile(t, data, v.scheme+"://Other"+path, renamed), "each tenant has its own name for a cluster")
	assert.False(t, requireFile(t, data, v.scheme+"://"+v.Address(v.scheme, 1)+path, nil).Private)

	assertRefusal(t, v.scheme+"://"+v.Address(v.scheme, 0)+path, nil, fault.SourceUnavailable, "standby")
	assertRefusal(t, v.uri("address/"), alice, fault.InvalidSpec, "remove the slash")
	assertRefusal(t, v.uri("no/such/file"), alice, fault.NotFound, "does not exist")
	other := map[string]string{"hdfs": "webhdfs", "webhdfs": "hdfs"}[v.scheme]
	assertRefusal(t, v.scheme+"://"+v.Address(other, 1)+path, nil, fault.SourceUnavailable, other+"://")
}

// The NameNode is allowed by its name, and it names the DataNodes by address.
func (v view) guardedDataNodes(t *testing.T) {
	v.Put(t, v.path("guarded"), []byte("data"))
	uri := v.scheme + "://" + strings.Replace(v.Address(v.scheme, 1), "127.0.0.1", "localhost", 1) + v.path("guarded")
	src, err := buildAllowing(t, "localhost", uri, nil)
	require.NoError(t, err)
	resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
	require.NoError(t, err)
	_, err = sourcetest.Read(t.Context(), src, resolved.Blobs[0], 0, -1)
	assert.Equal(t, fault.AddressDenied, fault.ReasonOf(err), "%v", err)
}

func (v view) corruptBlock(t *testing.T) {
	const damaged = 100_000
	data := sourcetest.Bytes(v.scheme[0], 200_000)
	v.Put(t, v.path("corrupt"), data)
	v.Corrupt(t, data, damaged)
	src, resolved := pin(t, v.uri("corrupt"), v.Secret(t, "alice"))
	// Checksums cover 512 bytes each, and a range may start or end within those.
	ranges := [][2]int64{{0, -1}, {0, damaged + 1}, {damaged, 1}, {damaged - 1000, 1001}, {damaged, -1}}
	if v.scheme == "webhdfs" {
		ranges = ranges[:1] // The DataNode is the one that verifies.
	}
	for _, r := range ranges {
		_, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], r[0], r[1])
		assert.Equal(t, fault.SourceUnavailable, fault.ReasonOf(err), "%v: %v", r, err)
	}
}

func (v view) longListing(t *testing.T) {
	_, resolved := pin(t, v.URI(v.scheme, "/many"), v.Secret(t, "alice"))
	require.Len(t, resolved.Blobs, 1002)
	assert.Equal(t, "000/past the first batch", resolved.Blobs[1000].Path)
}

func erasureCoding(t *testing.T, cluster *hadoop.Cluster) {
	data, alice := sourcetest.Bytes(3, 5<<19), cluster.Secret(t, "alice")
	cluster.Mkdir(t, "/striped")
	cluster.ErasureCode(t, "/striped", "XOR-2-1-1024k")
	cluster.Put(t, "/striped/file", data)
	requireFile(t, data, cluster.URI("webhdfs", "/striped/file"), alice)
	for _, path := range []string{"/striped/file", "/striped"} {
		assertRefusal(t, cluster.URI("hdfs", path), alice, fault.InvalidSpec, "erasure coding, which cannot be read over hdfs://: use a webhdfs://")
	}
}

// failover reads with sources that have already found the second NameNode.
func failover(t *testing.T, views []view) {
	cluster, data := views[0].Cluster, sourcetest.Bytes(4, 5000)
	cluster.Put(t, "/failover", data)
	var reads []func()
	for _, v := range views {
		src, resolved := pin(t, v.URI(v.scheme, "/failover"), v.Secret(t, "alice"))
		reads = append(reads, func() {
			got, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], 0, -1)
			require.NoError(t, err, v.scheme)
			assert.Equal(t, data, got)
		})
	}
	for _, event := range []func(){
		func() { cluster.Failover(t, 0) },
		func() { cluster.StopNameNode(t, 0); cluster.Failover(t, 1) },
	} {
		event()
		for _, read := range reads {
			read()
		}
	}
	cluster.StopNameNode(t, 1)
	for _, v := range views {
		assertRefusal(t, v.URI(v.scheme, "/failover"), v.Secret(t, "alice"), fault.SourceUnavailable, "no NameNode is active")
	}
}
