package s3

import (
	"bytes"
	"compress/gzip"
	"crypto/md5"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

// gateway is a server of one bucket, for the habits and the keys that MinIO does not have.
type gateway struct {
	// etag, if set, is every object's.
	etag string
	// send, if set, may answer a request for an object in its own way.
	send func(w http.ResponseWriter, r *http.Request, stored []byte) (answered bool)

	mu      sync.Mutex
	objects map[string]gatewayObject
}

type gatewayObject struct {
	data     []byte
	modified time.Time
}

var longAgo = time.Unix(1_700_000_000, 0)

func (g *gateway) put(key, data string, modified time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.objects == nil {
		g.objects = map[string]gatewayObject{}
	}
	g.objects[key] = gatewayObject{[]byte(data), modified}
}

func (g *gateway) etagOf(object gatewayObject) string {
	if g.etag != "" {
		return `"` + g.etag + `"`
	}
	return fmt.Sprintf(`"%x"`, md5.Sum(object.data))
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	g.mu.Lock()
	defer g.mu.Unlock()
	object, found := g.objects[strings.TrimPrefix(r.URL.Path, "/bucket/")]
	switch query := r.URL.Query(); {
	case query.Has("versions"):
		w.WriteHeader(http.StatusNotImplemented)
	case query.Has("list-type"):
		fmt.Fprint(w, "<ListBucketResult>")
		for _, key := range slices.Sorted(maps.Keys(g.objects)) {
			if object := g.objects[key]; strings.HasPrefix(key, query.Get("prefix")) {
				fmt.Fprintf(w, "<Contents><Key>%s</Key><ETag>%s</ETag><Size>%d</Size><LastModified>%s</LastModified></Contents>",
					key, g.etagOf(object), len(object.data), object.modified.UTC().Format(time.RFC3339Nano))
			}
		}
		fmt.Fprint(w, "</ListBucketResult>")
	case !found:
		http.Error(w, "<Error><Code>NoSuchKey</Code></Error>", http.StatusNotFound)
	default:
		w.Header().Set("ETag", g.etagOf(object))
		if g.send == nil || !g.send(w, r, object.data) {
			http.ServeContent(w, r, "object.bin", object.modified, bytes.NewReader(object.data))
		}
	}
}

func gzipped(data []byte) []byte {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, _ = writer.Write(data)
	_ = writer.Close()
	return packed.Bytes()
}

func acceptsGzip(r *http.Request) bool {
	return strings.Contains(r.Header.Get("Accept-Encoding"), "gzip")
}

// bothWays runs a test on the object dir/file, and on its directory.
func bothWays(t *testing.T, name string, test func(t *testing.T, uri string)) {
	t.Run(name+", object", func(t *testing.T) { test(t, "s3://bucket/dir/file") })
	t.Run(name+", directory", func(t *testing.T) { test(t, "s3://bucket/dir/") })
}

func requireWholeAndRange(t *testing.T, want []byte, uri string, secret source.Secret) {
	t.Helper()
	blob, src := resolve(t, uri, secret).Blobs[0], open(t, uri, secret)
	require.EqualValues(t, len(want), blob.Size)
	requireBytes(t, string(want), src, blob)
	part, err := sourcetest.Read(t.Context(), src, blob, 5, 10)
	require.NoError(t, err)
	assert.Equal(t, want[5:15], part)
}

func TestAnObjectThatTheServerInflatesIsServedAsStored(t *testing.T) {
	plain := bytes.Repeat([]byte("a"), 2000)
	for name, inflate := range map[string]http.HandlerFunc{
		"as GCS does": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("X-Goog-Stored-Content-Encoding", "gzip")
			w.Header().Set("ETag", "W/"+w.Header().Get("ETag"))
			_ = http.NewResponseController(w).Flush()
			_, _ = w.Write(plain)
		},
		"with a length": func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(plain) },
		"with no length or ETag": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Del("ETag")
			_ = http.NewResponseController(w).Flush()
			_, _ = w.Write(plain)
		},
		"with ranges": func(w http.ResponseWriter, r *http.Request) {
			http.ServeContent(w, r, "", longAgo, bytes.NewReader(plain))
		},
	} {
		bothWays(t, name, func(t *testing.T, uri string) {
			server := &gateway{send: func(w http.ResponseWriter, r *http.Request, _ []byte) bool {
				if acceptsGzip(r) {
					w.Header().Set("Content-Encoding", "gzip")
					return false
				}
				inflate(w, r)
				return true
			}}
			server.put("dir/file", string(gzipped(plain)), longAgo)
			secret := serve(t, server.ServeHTTP)
			requireWholeAndRange(t, gzipped(plain), uri, secret)
			if name == "with a length" {
				inflated := resolve(t, uri, secret).Blobs[0]
				inflated.Size = int64(len(plain))
				requireBytes(t, string(plain), open(t, uri, secret), inflated) // A job that was pinned to these keeps them.
			}
		})
	}
}

func TestAProxyThatCompressesDoesNotChangeTheBytes(t *testing.T) {
	data := bytes.Repeat([]byte("text "), 400)
	for name, keepsRanges := range map[string]bool{"whole objects": false, "ranges too": true} {
		bothWays(t, name, func(t *testing.T, uri string) {
			server := &gateway{send: func(w http.ResponseWriter, r *http.Request, stored []byte) bool {
				if !acceptsGzip(r) {
					return false
				}
				w.Header().Set("Content-Encoding", "gzip")
				var first, last int
				if _, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last); err == nil && keepsRanges {
					w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, len(stored)))
					w.WriteHeader(http.StatusPartialContent)
					stored = stored[first : last+1]
				}
				_, _ = io.Copy(w, bytes.NewReader(gzipped(stored)))
				return true
			}}
			server.put("dir/file", string(data), longAgo)
			requireWholeAndRange(t, data, uri, serve(t, server.ServeHTTP))
		})
	}
}

func TestOneETagForEveryObject(t *testing.T) {
	for _, etag := range []string{
		"00000000000000000000000000000000-1", "d41d8cd98f00b204e9800998ecf8427e", "0123456789abcdef0123456789abcdef", "etag",
	} {
		bothWays(t, etag, func(t *testing.T, uri string) { requireReplacementNoticed(t, &gateway{etag: etag}, uri) })
	}
	t.Run("one that only the listing gives away", func(t *testing.T) {
		server := &gateway{etag: "9e107d9d372bb6826bd81d3542a419d6"}
		server.put("dir/other", "of another size", longAgo)
		requireReplacementNoticed(t, server, "s3://bucket/dir/")
	})
	bothWays(t, "replaced at once", func(t *testing.T, uri string) {
		t.Parallel()
		server := &gateway{etag: "etag"}
		secret := serve(t, server.ServeHTTP)
		server.put("dir/file", "old", time.Now().Truncate(time.Second))
		old := resolve(t, uri, secret).Blobs[0]
		server.put("dir/file", "new", time.Now().Truncate(time.Second))
		assert.NotEqual(t, old.Version, resolve(t, uri, secret).Blobs[0].Version)
	})
}

func requireReplacementNoticed(t *testing.T, server *gateway, uri string) {
	server.put("dir/file", "old", longAgo)
	secret := serve(t, server.ServeHTTP)
	old, src := resolve(t, uri, secret).Blobs[0], open(t, uri, secret)
	require.Equal(t, old, resolve(t, uri, secret).Blobs[0])
	requireBytes(t, "old", src, old)

	server.put("dir/file", "new", longAgo.Add(time.Second))
	current := resolve(t, uri, secret).Blobs[0]
	assert.NotEqual(t, old.Version, current.Version)
	requireBytes(t, "new", src, current)
	_, err := sourcetest.Read(t.Context(), src, old, 0, -1)
	requireFault(t, err, fault.SourceChanged, "overwritten")
}

// An entry's key is made of these fields, so another spelling would have every object fetched again.
func TestAnOrdinaryObjectsVersionIsItsETag(t *testing.T) {
	bothWays(t, "MD5", func(t *testing.T, uri string) {
		server := &gateway{}
		server.put("dir/file", "data", longAgo)
		server.put("dir/same", "data", longAgo)
		blob := resolve(t, uri, serve(t, server.ServeHTTP)).Blobs[0]
		want := content.Blob{Path: blob.Path, Version: "8d777f385d3dfec8815d20f7496026dc", Size: 4, ModTime: longAgo.Unix()}
		assert.Equal(t, want, blob)
	})
}

func TestKeysWithEmptyElements(t *testing.T) {
	server := &gateway{}
	for _, key := range []string{"run//c.txt", "run/a//b c.txt", "run/./d", "run/plain"} {
		server.put(key, key, longAgo)
	}
	secret := serve(t, server.ServeHTTP)
	const object, directory = "s3://bucket/run//c.txt", "s3://bucket/run/"
	requireBytes(t, "run//c.txt", open(t, object, secret), resolve(t, object, secret).Blobs[0])

	blobs, src := resolve(t, directory, secret).Blobs, open(t, directory, secret)
	require.Equal(t, []string{"a/b c.txt", "c.txt", "d", "plain"}, paths(blobs))
	for i, key := range []string{"run/a//b c.txt", "run//c.txt", "run/./d", "run/plain"} {
		requireBytes(t, key, src, blobs[i])
		require.NoError(t, src.(source.FileChecker).CheckRead(t.Context(), blobs[i]))
	}

	server.put("run/c.txt", "another", longAgo)
	_, err := src.Resolve(t.Context(), sourcetest.KeepAll)
	requireFault(t, err, fault.InvalidSpec, `"run//c.txt"`)
	require.ErrorContains(t, err, `"run/c.txt"`)
	_, err = src.Resolve(t.Context(), func(path string) bool { return path != "c.txt" })
	require.NoError(t, err, "exclude is a remedy")
}
