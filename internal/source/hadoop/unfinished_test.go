package hadoop_test

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pathfilter"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

// resolveWith resolves a directory with the given patterns, as a new job does, or as one that is pinned already.
func (v view) resolveWith(t *testing.T, name string, include, exclude []string, pinned string) error {
	filter, err := pathfilter.New(include, exclude)
	require.NoError(t, err)
	config := configAllowing(t, "127.0.0.1", v.uri(name), v.Secret(t, "alice"))
	config.Filter, config.Excluded, config.Pinned = filter, filter.Excludes, pinned
	src, err := schemes.New(config)
	require.NoError(t, err)
	defer src.Close()
	_, err = sourcetest.Resolve(t.Context(), src, filter.Keeps)
	return err
}

func (v view) openFiles(t *testing.T) {
	alice := v.Secret(t, "alice")
	for name, c := range map[string]struct{ before, flushed string }{
		"empty":       {},
		"flushed":     {flushed: "rows"},
		"past-blocks": {flushed: strings.Repeat("r", 1<<20+5)},
		"appended":    {before: "old ", flushed: "rows"},
	} {
		dir := "open/" + name
		file := dir + "/sub/log"
		v.Put(t, v.path(dir+"/done"), nil)
		if c.before != "" {
			v.Put(t, v.path(file), []byte(c.before))
		}
		finish := v.StartWriting(t, v.path(file), c.flushed)
		for _, uri := range []string{v.uri(file), v.uri(dir)} {
			assertRefusal(t, uri, alice, fault.SourceUnavailable, `sub/log" is still being written`)
		}
		assert.NoError(t, v.resolveWith(t, dir, nil, []string{"log"}, ""), "exclude is a remedy")
		assert.NoError(t, v.resolveWith(t, dir, nil, nil, "earlier"), "a new file does not hold a pinned job up")
		finish("the end")
		requireFile(t, []byte(c.before+c.flushed+"the end"), v.uri(file), alice)
		pin(t, v.uri(dir), alice)
	}
}

func (v view) copiesUnderWay(t *testing.T) {
	alice := v.Secret(t, "alice")
	v.Put(t, v.path("copy/a.csv"), nil)
	v.Put(t, v.path("copy/x.csv._COPYING_"), []byte("the first half"))
	for _, uri := range []string{v.uri("copy/"), v.uri("copy/x.csv")} {
		assertRefusal(t, uri, alice, fault.SourceUnavailable, "x.csv._COPYING_")
	}
	tables := []string{"*.csv"}
	assert.ErrorContains(t, v.resolveWith(t, "copy/", tables, nil, ""), "x.csv._COPYING_")
	assert.NoError(t, v.resolveWith(t, "copy/", tables, []string{"*._COPYING_", "!other"}, ""))
	assert.NoError(t, v.resolveWith(t, "copy/", []string{"a.*"}, nil, ""))
	v.Delete(t, v.path("copy/x.csv._COPYING_"))
	pin(t, v.uri("copy/"), alice)
}

func (v view) mistakes(t *testing.T) {
	alice := v.Secret(t, "alice")
	v.Put(t, v.path("libs/a.jar"), nil)
	assertRefusal(t, v.uri("libs/*.jar"), alice, fault.NotFound, `include: ["/*.jar"]`)
	assertRefusal(t, v.uri("libs/a.jar/b"), alice, fault.NotFound, `a.jar" is a file`)
	assertRefusal(t, v.uri("libs/a.jar/b/c/"), alice, fault.NotFound, `a.jar" is a file`)
}

// An older HttpFS does not say where a file's blocks are, nor whether it is open.
func (v view) openFileBehindAGateway(t *testing.T) {
	nameNode := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: v.Address("webhdfs", 1)})
	gateway := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("op") == "GET_BLOCK_LOCATIONS" {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		nameNode.ServeHTTP(w, r)
	}))
	defer gateway.Close()
	uri := "webhdfs://" + gateway.Listener.Addr().String() + v.path("gateway/")
	v.Put(t, v.path("gateway/_SUCCESS"), nil)
	finish := v.StartWriting(t, v.path("gateway/log"), "rows")
	assertRefusal(t, uri, nil, fault.SourceUnavailable, `log" is still being written`)
	finish("")
	requireFile(t, []byte("rows"), uri+"log", nil)
	pin(t, uri, nil)
}

// observer leaves the first NameNode an observer that has not heard of the last write, and that answers first.
func observer(t *testing.T, views []view) {
	cluster := views[0].Cluster
	cluster.Observe(t, 0)
	cluster.Put(t, "/observed", []byte("new"))
	for _, v := range views {
		t.Run(v.scheme, func(t *testing.T) {
			active, secret := v.Address(v.scheme, 1), source.Secret(v.Secret(t, "alice"))
			site := strings.ReplaceAll(string(secret["hdfs-site.xml"]), active, delayed(t, active))
			// It is not read, since for WebHDFS a DataNode chooses a NameNode by itself.
			_, resolved := pin(t, v.URI(v.scheme, "/observed"), with(secret, "hdfs-site.xml", site))
			assert.EqualValues(t, len("new"), resolved.Blobs[0].Size)
		})
	}
}

// delayed returns an address that leads to another after a pause.
func delayed(t *testing.T, address string) string {
	listener := listen(t, "127.0.0.1")
	relay := func(client net.Conn) {
		defer client.Close()
		time.Sleep(500 * time.Millisecond)
		server, err := net.Dial("tcp", address)
		if err != nil {
			return
		}
		go func() {
			_, _ = io.Copy(server, client)
			_ = server.Close()
		}()
		_, _ = io.Copy(client, server)
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go relay(client)
		}
	}()
	return listener.Addr().String()
}

func TestAnUnknownExceptionIsQuoted(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer := `{"RemoteException": {"exception": "IOException", "message": "No mount point for %s\n\tat Router.java"}}`
		http.Error(w, strings.Replace(answer, "%s", r.URL.RawQuery+" of "+r.URL.Query().Get("delegation"), 1), http.StatusForbidden)
	}))
	defer server.Close()
	assertRefusal(t, "webhdfs://"+server.Listener.Addr().String()+"/f", with(nil, "token", "hunter2"),
		fault.SourceUnavailable, "No mount point for")
	assertRefusal(t, "swebhdfs://"+server.Listener.Addr().String()+"/f", nil, fault.SourceUnavailable, "use a webhdfs:// URI")
}
