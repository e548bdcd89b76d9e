package s3

import (
	"bytes"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/s3server"
)

// build returns a source that can reach nothing but loopback.
func build(t *testing.T, raw string, secret source.Secret) (source.Source, error) {
	t.Helper()
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
	require.NoError(t, err)
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	return New(source.Config{URI: uri, Secret: secret, Network: network})
}

func open(t *testing.T, raw string, secret source.Secret) source.Source {
	t.Helper()
	src, err := build(t, raw, secret)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, src.Close()) })
	return src
}

func resolve(t *testing.T, raw string, secret source.Secret) source.Resolution {
	t.Helper()
	resolved, err := sourcetest.Resolve(t.Context(), open(t, raw, secret), sourcetest.KeepAll)
	require.NoError(t, err)
	return resolved
}

func requireBytes(t *testing.T, want string, from source.Opener, blob content.Blob) {
	t.Helper()
	got, err := sourcetest.Read(t.Context(), from, blob, 0, -1)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func requireFault(t *testing.T, err error, reason fault.Reason, words string) {
	t.Helper()
	require.Equal(t, reason, fault.ReasonOf(err), "%v", err)
	require.ErrorContains(t, err, words)
}

func with(secret source.Secret, key, value string) source.Secret {
	changed := maps.Clone(secret)
	changed[key] = []byte(value)
	return changed
}

func paths(blobs []content.Blob) (all []string) {
	for _, blob := range blobs {
		all = append(all, blob.Path)
	}
	return all
}

type realServer struct{ *s3server.Server }

// No Secret here states the server's region, so every case also discovers it.
func TestMinIO(t *testing.T) {
	server := realServer{s3server.Start(t, s3server.Options{Region: "eu-north-1"})}
	t.Run("contract", func(t *testing.T) { server.contract(t, "plain", false) })
	t.Run("contract with versions", func(t *testing.T) { server.contract(t, "versioned", true) })
	t.Run("least rights", server.leastRights)
	t.Run("refusals", server.refusals)
	t.Run("mistakes", server.mistakes)
	t.Run("handshakes", server.handshakes)
	t.Run("anonymous", server.anonymous)
	t.Run("whole bucket", server.wholeBucket)
	t.Run("version in the URI", server.versionInURI)
	t.Run("object headers", server.objectHeaders)
	t.Run("TLS and requests", server.tlsAndRequests)
}

func (s realServer) contract(t *testing.T, bucket string, versioned bool) {
	s.MakeBucket(t, bucket)
	if versioned {
		require.NoError(t, s.Admin.EnableVersioning(t.Context(), bucket))
	}
	sourcetest.Run(t, sourcetest.Fixture{
		Put:    func(t *testing.T, path string, data []byte) { s.Put(t, bucket, path, data) },
		Delete: func(t *testing.T, path string) { s.Delete(t, bucket, path) },
		Source: func(t *testing.T, path string) source.Source {
			return open(t, (&url.URL{Scheme: "s3", Host: bucket, Path: "/" + path}).String(), s.Secret())
		},
		Directories: true,
		Immutable:   versioned,
	})
}

func (s realServer) leastRights(t *testing.T) {
	s.MakeBucket(t, "least")
	require.NoError(t, s.Admin.EnableVersioning(t.Context(), "least"))
	s.Put(t, "least", "dir/key", []byte("old"))
	reader := s.User(t, "least", "s3:GetObject")
	resolved := resolve(t, "s3a://least/dir/key", reader)
	assert.Equal(t, s.URL+"/least/dir/key", resolved.Origin)
	requireBytes(t, "old", open(t, "s3a://least/dir/key", reader), resolved.Blobs[0])

	lister := s.User(t, "least", "s3:GetObject", "s3:ListBucket")
	requireBytes(t, "old", open(t, "s3://least/dir/", lister), resolve(t, "s3://least/dir/", lister).Blobs[0])
}

func (s realServer) refusals(t *testing.T) {
	s.MakeBucket(t, "refusals")
	s.Put(t, "refusals", "data/file", []byte("x"))
	dead := httptest.NewServer(nil)
	dead.Close()
	admin := source.Secret(s.Secret())
	for name, c := range map[string]struct {
		uri    string
		secret source.Secret
		reason fault.Reason
		words  string
	}{
		"no object":      {"s3://refusals/nope", admin, fault.NotFound, "NoSuchKey"},
		"no bucket":      {"s3://nope/data/file", admin, fault.NotFound, "NoSuchBucket"},
		"no slash":       {"s3://refusals/data", admin, fault.NotFound, "add a /"},
		"wrong key id":   {"s3://refusals/data/file", with(admin, "AWS_ACCESS_KEY_ID", "hunter2"), fault.AccessDenied, "AWS_ACCESS_KEY_ID"},
		"wrong key":      {"s3://refusals/data/file", with(admin, "AWS_SECRET_ACCESS_KEY", "hunter2"), fault.AccessDenied, "AWS_SECRET_ACCESS_KEY"},
		"wrong token":    {"s3://refusals/data/file", with(s.User(t, "refusals", "s3:GetObject"), "AWS_SESSION_TOKEN", "hunter2"), fault.AccessDenied, "AWS_SESSION_TOKEN"},
		"anonymous":      {"s3://refusals/data/file", s.Anonymous(), fault.AccessDenied, "anonymous"},
		"may only list":  {"s3://refusals/data/", s.User(t, "refusals", "s3:ListBucket"), fault.AccessDenied, "s3:GetObject"},
		"may not list":   {"s3://refusals/data/", s.User(t, "refusals", "s3:GetObject"), fault.AccessDenied, "s3:ListBucket"},
		"dead server":    {"s3://refusals/data/file", with(admin, "AWS_ENDPOINT_URL", dead.URL), fault.SourceUnavailable, "server is up"},
		"denied address": {"s3://refusals/data/file", with(admin, "AWS_ENDPOINT_URL", strings.Replace(s.URL, "127.0.0.1", "127.0.0.2", 1)), fault.AddressDenied, "sources.allow"},
		"no TLS":         {"s3://refusals/data/file", with(admin, "AWS_ENDPOINT_URL", strings.TrimPrefix(s.URL, "http://")), fault.InvalidSpec, "http://"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := open(t, c.uri, c.secret).Resolve(t.Context(), sourcetest.KeepAll)
			requireFault(t, err, c.reason, c.words)
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
}

func (s realServer) anonymous(t *testing.T) {
	s.MakeBucket(t, "open", "s3:GetObject", "s3:ListBucket")
	s.Put(t, "open", "dir/file", []byte("for all"))
	// These would be refused, if they were used.
	t.Setenv("AWS_ACCESS_KEY_ID", "ambient")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "ambient")
	requireBytes(t, "for all", open(t, "s3://open/dir/", s.Anonymous()), resolve(t, "s3://open/dir/", s.Anonymous()).Blobs[0])
}

func (s realServer) wholeBucket(t *testing.T) {
	s.MakeBucket(t, "whole")
	for _, key := range []string{"a/", "a/file", "empty/", "emr_$folder$", "top"} {
		s.Put(t, "whole", key, nil)
	}
	for _, uri := range []string{"s3://whole", "s3://whole/"} {
		assert.Equal(t, []string{"a/file", "top"}, paths(resolve(t, uri, s.Secret()).Blobs))
	}
}

func (s realServer) versionInURI(t *testing.T) {
	s.MakeBucket(t, "asked")
	require.NoError(t, s.Admin.EnableVersioning(t.Context(), "asked"))
	uri := "s3://asked/key?versionId=" + s.Put(t, "asked", "key", []byte("first")).VersionID
	s.Put(t, "asked", "key", []byte("second"))
	requireBytes(t, "first", open(t, uri, s.Secret()), resolve(t, uri, s.Secret()).Blobs[0])
}

func (s realServer) objectHeaders(t *testing.T) {
	s.MakeBucket(t, "headers")
	data := sourcetest.Bytes(1, 6<<20)
	_, err := s.Admin.PutObject(t.Context(), "headers", "parts.gz", bytes.NewReader(data), int64(len(data)),
		minio.PutObjectOptions{ContentEncoding: "gzip", PartSize: 5 << 20, DisableContentSha256: true})
	require.NoError(t, err)
	resolved := resolve(t, "s3://headers/parts.gz", s.Secret())
	assert.True(t, strings.HasSuffix(resolved.Version, "-2"), resolved.Version)
	got, err := sourcetest.Read(t.Context(), open(t, "s3://headers/parts.gz", s.Secret()), resolved.Blobs[0], 0, -1)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got), "the bytes are as published")
}

func (s realServer) tlsAndRequests(t *testing.T) {
	const files = 20
	s.MakeBucket(t, "small")
	for i := range files {
		s.Put(t, "small", fmt.Sprint(i), fmt.Append(nil, i))
	}
	target, err := url.Parse(s.URL)
	require.NoError(t, err)
	var requests, connections atomic.Int32
	front := httptest.NewUnstartedServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		requests.Add(1)
		r.SetURL(target)
		r.Out.Host = r.In.Host
	}})
	front.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	front.StartTLS()
	defer front.Close()

	secret := with(s.Secret(), "AWS_ENDPOINT_URL", front.Listener.Addr().String()+"/\r\n")
	_, err = open(t, "s3://small/", secret).Resolve(t.Context(), sourcetest.KeepAll)
	requireFault(t, err, fault.SourceUnavailable, "ca.crt")
	secret["ca.crt"] = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw})
	blobs := resolve(t, "s3://small/", secret).Blobs

	requests.Store(0)
	connections.Store(0)
	src := open(t, "s3://small/", secret)
	for _, blob := range blobs {
		requireBytes(t, blob.Path, src, blob)
	}
	assert.EqualValues(t, files+1, requests.Load(), "one for each object, and one to learn the region")
	assert.Less(t, connections.Load(), int32(files/2))
}
