package gcs_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/gcs"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/cloud"
)

func TestAgainstFakeGCSServer(t *testing.T) {
	site := cloud.NewSite(t, "127.0.0.1")
	server := site.StartGCS()
	open := func(t *testing.T, uri string) source.Source {
		return sourcetest.MustOpen(t, gcs.New, uri, server.Secret())
	}
	for bucket, versioned := range map[string]bool{"plain": false, "versioned": true} {
		server.MakeBucket(t, bucket, versioned)
		t.Run(bucket, func(t *testing.T) {
			sourcetest.Run(t, sourcetest.Fixture{
				Put:    func(t *testing.T, path string, data []byte) { server.Put(t, bucket, path, data) },
				Delete: func(t *testing.T, path string) { server.Delete(t, bucket, path) },
				Source: func(t *testing.T, path string) source.Source {
					return open(t, (&url.URL{Scheme: "gs", Host: bucket, Path: "/" + path}).String())
				},
				Directories: true, Immutable: versioned,
			})
		})
	}

	t.Run("a generation in the URI", func(t *testing.T) {
		old := server.Put(t, "versioned", "model", []byte("old"))
		server.Put(t, "versioned", "model", []byte("new"))
		assert.Equal(t, map[string]string{"": "old"}, sourcetest.MustFetch(t, open(t, "gs://versioned/model?generation="+old)))
	})

	t.Run("gzip is served as it is stored", func(t *testing.T) {
		var stored bytes.Buffer
		packer := gzip.NewWriter(&stored)
		_, _ = packer.Write(bytes.Repeat([]byte("row\n"), 1000))
		require.NoError(t, packer.Close())
		server.PutEncoded(t, "plain", "packed/rows", stored.Bytes(), "gzip")
		src := open(t, "gs://plain/packed/")
		resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
		require.NoError(t, err)
		sum := crc32.Checksum(stored.Bytes(), crc32.MakeTable(crc32.Castagnoli))
		assert.Equal(t, fmt.Sprintf("crc32c:%08x", sum), resolved.Blobs[0].Checksum)
		got, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], 5, 20)
		require.NoError(t, err)
		assert.Equal(t, stored.Bytes()[5:25], got)
	})

	t.Run("folder markers and careless keys", func(t *testing.T) {
		for _, marker := range []string{"run/", "run/a/", "run/b", "run/c_$folder$"} {
			server.Put(t, "plain", marker, nil)
		}
		server.Put(t, "plain", "run/b/file", []byte("b"))
		server.Put(t, "plain", "run/d//e f", []byte("e"))
		assert.Equal(t, map[string]string{"b/file": "b", "d/e f": "e"}, sourcetest.MustFetch(t, open(t, "GS://Plain/run/")))
		for uri, advice := range map[string]string{"gs://plain/run": "add a /", "gs://plain/run/*.bin": `include: ["/*.bin"]`} {
			_, err := sourcetest.Fetch(t, open(t, uri))
			assert.Equal(t, fault.NotFound, fault.ReasonOf(err))
			assert.ErrorContains(t, err, advice)
		}
	})

	t.Run("a listing of several pages", func(t *testing.T) {
		server.MakeBucket(t, "long", false)
		for i := range 1003 {
			server.Put(t, "long", fmt.Sprint("part-", i), nil)
		}
		resolved, err := sourcetest.Resolve(t.Context(), open(t, "gs://long"), sourcetest.KeepAll)
		require.NoError(t, err)
		assert.Len(t, resolved.Blobs, 1003)
	})

	t.Run("credentials", func(t *testing.T) { credentials(t, site, server) })
}

func credentials(t *testing.T, site *cloud.Site, server *cloud.GCS) {
	const email = "reader@project.iam.gserviceaccount.com"
	google := site.StartGoogle(server, nil)
	server.MakeBucket(t, "private", false)
	server.Put(t, "private", "file", []byte("data"))
	revoked, key, stranger := google.JSONKey(email), google.JSONKey(email), google.JSONKey("other@project.iam.gserviceaccount.com")
	google.Allow(email, "private")
	var fields map[string]string
	require.NoError(t, json.Unmarshal(key, &fields))
	property := func(name, value string) string {
		return "<property><name>fs.gs." + name + "</name><value>" + value + "</value></property>"
	}
	hadoop := "<configuration>" + property("auth.service.account.email", email) + property("token.server.url", fields["token_uri"]) +
		property("auth.service.account.private.key", strings.ReplaceAll(fields["private_key"], "\n", `\n`)) + "</configuration>"

	for name, c := range map[string]struct {
		secret source.Secret
		reason fault.Reason
		says   string
	}{
		"KServe":              {secret: source.Secret{"gcloud-application-credentials.json": key}},
		"saved on Windows":    {secret: source.Secret{"project-1a2b.json": []byte("\ufeff" + strings.ReplaceAll(string(key), "\n", "\r\n"))}},
		"under two names":     {secret: source.Secret{"key.json": key, "GOOGLE_APPLICATION_CREDENTIALS": key}},
		"Hadoop":              {secret: source.Secret{"core-site.xml": []byte(hadoop)}},
		"none":                {nil, fault.AccessDenied, "the request was anonymous"},
		"revoked":             {source.Secret{"key.json": revoked}, fault.AccessDenied, "Invalid JWT Signature"},
		"with no role":        {source.Secret{"key.json": stranger}, fault.AccessDenied, "grant storage.objects.get"},
		"two keys":            {source.Secret{"a.json": key, "b.json": stranger}, fault.InvalidSpec, "a.json and b.json"},
		"an HMAC key":         {source.Secret{"AWS_ACCESS_KEY_ID": []byte("GOOG1")}, fault.InvalidSpec, "s3://"},
		"an external account": {source.Secret{"key.json": []byte(`{"type":"external_account"}`)}, fault.InvalidSpec, "serviceAccountName"},
	} {
		secret := source.Secret{gcs.EndpointKey: []byte(google.URL + "/storage/v1/\n"), "ca.crt": site.CA}
		maps.Copy(secret, c.secret)
		src, err := sourcetest.Open(t, gcs.New, "gs://private/file", secret)
		var files map[string]string
		if err == nil {
			files, err = sourcetest.Fetch(t, src)
		}
		require.Equal(t, c.reason, fault.ReasonOf(err), "%s: %v", name, err)
		if err == nil {
			assert.Equal(t, "data", files[""], name)
		} else {
			assert.ErrorContains(t, err, c.says, name)
		}
	}
}

func TestWhatCannotWorkIsRefusedWithNoRequest(t *testing.T) {
	for uri, says := range map[string]string{
		"gs://a/file": "bucket's name", "gs://me@bucket/file": "bucket's name", "gs://bucket:443/file": "bucket's name",
		"gs://bucket/dir/?generation=1": "one object's", "gs://bucket/file?X-Goog-Signature=hush": "https://",
	} {
		_, err := sourcetest.Open(t, gcs.New, uri, nil)
		assert.ErrorContains(t, err, says, uri)
	}
	_, err := sourcetest.Open(t, gcs.New, "gs://bucket/file", source.Secret{"key.json": []byte(`{"type": "service_acc`)})
	assert.ErrorContains(t, err, "no Google credentials (it has key.json)")
}

func TestALongListingOutlastsItsTokenAndAThrottledPage(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		count := requests.Add(1)
		assert.Equal(t, fmt.Sprint("Bearer ", count), r.Header.Get("Authorization"))
		switch count {
		case 1:
			fmt.Fprint(w, `{"kind":"storage#objects","nextPageToken":"next"}`)
		case 2:
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			fmt.Fprint(w, `{"kind":"storage#objects","items":[{"name":"file","generation":"7","size":"1"}]}`)
		}
	}))
	defer server.Close()
	renewed := func(config source.Config) (source.Source, error) {
		config.Renew = func(context.Context) (source.Secret, error) {
			return source.Secret{gcs.TokenKey: fmt.Append(nil, requests.Load()+1)}, nil
		}
		return gcs.New(config)
	}
	src := sourcetest.MustOpen(t, renewed, "gs://bucket/", source.Secret{gcs.EndpointKey: []byte(server.URL)})
	resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
	require.NoError(t, err)
	assert.Len(t, resolved.Blobs, 1)
}

func TestEachAnswerOfTheServerHasItsReason(t *testing.T) {
	const described = `{"name":"file","generation":"7","size":"4"}`
	for name, c := range map[string]struct {
		status       int
		header, body string
		reason       fault.Reason
		says         string
	}{
		"throttled":      {429, "Retry-After: 9", "Slow down, hush.", fault.SourceUnavailable, "Slow down, ***."},
		"requester pays": {400, "", `{"error":{"message":"Bucket is a requester pays bucket"}}`, fault.AccessDenied, gcs.BillingKey},
		"encrypted":      {400, "", "The target object is encrypted by a customer-supplied encryption key.", fault.AccessDenied, "Cloud KMS"},
		"no uniform ACL": {412, "", "", fault.AccessDenied, "uniform bucket-level access"},
		"compressed":     {200, "X-Goog-Stored-Content-Encoding: gzip", "data", fault.SourceUnavailable, "encoding"},
		"another":        {200, "X-Goog-Generation: 8", "data", fault.SourceUnavailable, "changed while"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Query().Get("alt") != "media" {
				fmt.Fprint(w, described)
				return
			}
			if key, value, ok := strings.Cut(c.header, ": "); ok {
				w.Header().Set(key, value)
			}
			w.WriteHeader(c.status)
			fmt.Fprint(w, c.body)
		}))
		secret := source.Secret{gcs.EndpointKey: []byte(server.URL), gcs.TokenKey: []byte("hush\n")}
		_, err := sourcetest.Fetch(t, sourcetest.MustOpen(t, gcs.New, "gs://bucket/file", secret))
		server.Close()
		assert.Equal(t, c.reason, fault.ReasonOf(err), name)
		assert.ErrorContains(t, err, c.says, name)
		assert.Equal(t, c.status == http.StatusTooManyRequests, fault.RetryAfterOf(err) > 0, name)
	}
}
