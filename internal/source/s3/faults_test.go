package s3

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

func serve(t *testing.T, handler http.HandlerFunc) source.Secret {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return source.Secret{"AWS_ENDPOINT_URL": []byte(server.URL)}
}

// listingOf serves pages of empty objects.
func listingOf(t *testing.T, pages int, keys func(page int) []string) source.Secret {
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"e"`)
		if !r.URL.Query().Has("list-type") {
			return
		}
		page, _ := strconv.Atoi(r.URL.Query().Get("continuation-token"))
		fmt.Fprintf(w, "<ListBucketResult><IsTruncated>%t</IsTruncated><NextContinuationToken>%d</NextContinuationToken>", page+1 < pages, page+1)
		for _, key := range keys(page) {
			fmt.Fprintf(w, "<Contents><Key>%s</Key><ETag>e</ETag></Contents>", key)
		}
		fmt.Fprint(w, "</ListBucketResult>")
	})
}

func TestListingTakesEveryPage(t *testing.T) {
	secret := listingOf(t, 5, func(page int) (keys []string) {
		for i := range 500 {
			keys = append(keys, fmt.Sprintf("data/%d-%d", page, i))
		}
		return keys
	})
	assert.Len(t, resolve(t, "s3://bucket/data/", secret).Blobs, 2500)
}

func TestKeysThatMinIOCannotHold(t *testing.T) {
	only := func(keys ...string) source.Secret { return listingOf(t, 1, func(int) []string { return keys }) }
	resolved := resolve(t, "s3://bucket/data/", only("data/a", "data/a-b", "data/a/b", "data-old/c"))
	assert.Equal(t, []string{"a-b", "a/b"}, paths(resolved.Blobs))

	for _, key := range []string{"data/../escape", "data/a//../b"} {
		_, err := open(t, "s3://bucket/data/", only(key)).Resolve(t.Context(), sourcetest.KeepAll)
		requireFault(t, err, fault.InvalidSpec, "exclude")
	}
}

func TestResolveFaults(t *testing.T) {
	for name, c := range map[string]struct {
		uri, body string
		status    int
		reason    fault.Reason
		words     string
	}{
		"console, object":    {"s3://bucket/key", "<html></html>", 200, fault.InvalidSpec, "web console"},
		"console, directory": {"s3://bucket/", "<html></html>", 200, fault.InvalidSpec, "web console"},
		"no next page":       {"s3://bucket/", "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", 200, fault.SourceUnavailable, "ListObjectsV2"},
		"archived":           {"s3://bucket/key", "<Error><Code>InvalidObjectState</Code></Error>", 403, fault.AccessDenied, "restore"},
		"expired":            {"s3://bucket/key", "<Error><Code>ExpiredToken</Code><Message>hunter2</Message></Error>", 400, fault.AccessDenied, "renew"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := open(t, c.uri, serve(t, func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(c.status)
				fmt.Fprint(w, c.body)
			})).Resolve(t.Context(), sourcetest.KeepAll)
			requireFault(t, err, c.reason, c.words)
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
}

func TestOpenFaults(t *testing.T) {
	read := func(handler http.HandlerFunc) error {
		_, err := sourcetest.Read(t.Context(), open(t, "s3://bucket/key", serve(t, handler)), content.Blob{Version: "pinned id", Size: 10}, 2, 3)
		return err
	}
	t.Run("slow down", func(t *testing.T) {
		err := read(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "7")
			http.Error(w, "<Error><Code>SlowDown</Code></Error>", http.StatusServiceUnavailable)
		})
		requireFault(t, err, fault.SourceUnavailable, "SlowDown")
		known, _ := errors.AsType[*fault.Error](err)
		assert.Equal(t, 7*time.Second, known.RetryAfter)
	})
	t.Run("ignores If-Match", func(t *testing.T) {
		requireFault(t, read(func(w http.ResponseWriter, r *http.Request) {
			r.Header.Del("If-Match")
			w.Header().Set("ETag", `"other"`)
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("0123456789"))
		}), fault.SourceChanged, "ETag")
	})
	t.Run("ignores Range", func(t *testing.T) {
		require.ErrorIs(t, read(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("ETag", `"pinned"`)
			fmt.Fprint(w, "0123456789")
		}), source.ErrNoRanges)
	})
	for status, reason := range map[int]fault.Reason{403: fault.SourceChanged, 503: fault.SourceUnavailable} {
		t.Run(fmt.Sprint("the old version gives ", status), func(t *testing.T) {
			assert.Equal(t, reason, fault.ReasonOf(read(func(w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(map[bool]int{true: status, false: 412}[r.URL.Query().Has("versionId")])
			})))
		})
	}
}

type roundTripper func(*http.Request) *http.Response

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r), nil }

// AWS is played in memory, so nothing is dialled.
func TestAWSRegionDiscovery(t *testing.T) {
	src := open(t, "s3://bucket/a b", nil)
	var hosts []string
	src.(*bucketSource).http.Transport = roundTripper(func(r *http.Request) *http.Response {
		hosts = append(hosts, r.URL.Host)
		resp := &http.Response{Request: r, StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("")), Header: http.Header{"Etag": {`"e"`}}}
		if !strings.Contains(r.URL.Host, "ap-south-1") {
			resp.StatusCode, resp.Header = http.StatusMovedPermanently, http.Header{"X-Amz-Bucket-Region": {"ap-south-1"}}
		}
		return resp
	})
	resolved, err := sourcetest.Resolve(t.Context(), src, sourcetest.KeepAll)
	require.NoError(t, err)
	requireBytes(t, "", src, resolved.Blobs[0])
	assert.Equal(t, "https://bucket.s3.ap-south-1.amazonaws.com/a%20b", resolved.Origin)
	assert.Equal(t, []string{"bucket.s3.us-east-1.amazonaws.com", "bucket.s3.ap-south-1.amazonaws.com", "bucket.s3.ap-south-1.amazonaws.com"}, hosts)
}

func secretOf(pairs string) source.Secret {
	secret := source.Secret{}
	for pair := range strings.FieldsSeq(pairs) {
		key, value, _ := strings.Cut(pair, "=")
		secret[key] = []byte(value + "\n")
	}
	return secret
}

func TestEndpoints(t *testing.T) {
	for _, c := range [][3]string{
		{"a.b.c", "AWS_DEFAULT_REGION=eu-west-1", "https://s3.eu-west-1.amazonaws.com/a.b.c/key"},
		{"data", "AWS_REGION=cn-north-1", "https://data.s3.cn-north-1.amazonaws.com.cn/key"},
		{"data", "AWS_ENDPOINT_URL=https://s3.eu-west-2.amazonaws.com", "https://data.s3.eu-west-2.amazonaws.com/key"},
		{"data", "AWS_S3_ENDPOINT=HTTP://Store.test:9000/", "http://store.test:9000/data/key"},
		{"data", "S3_ENDPOINT=store.test S3_USE_HTTPS=0", "http://store.test/data/key"},
		{"data", "fs.s3a.endpoint=store.test S3_USE_VIRTUAL_BUCKET=True", "https://data.store.test/key"},
		{"data", "AWS_ENDPOINT_URL=other.test AWS_ENDPOINT_URL_S3=store.test/v1/s3/", "https://store.test/v1/s3/data/key"},
	} {
		src := open(t, "s3://"+c[0]+"/key", secretOf(c[1])).(*bucketSource)
		assert.Equal(t, c[2], src.url(src.Region, src.key).String())
	}
}

func TestBadSpecs(t *testing.T) {
	for _, c := range [][3]string{
		{"s3://id:hunter2@bucket/key", "", "Secret"},
		{"s3://store.test:9000/bucket/key", "", "AWS_ENDPOINT_URL"},
		{"s3:///key", "", "s3://bucket/key"},
		{"s3://bucket/key?X-Amz-Signature=hunter2", "", "https://"},
		{"s3://bucket/dir/?versionId=1", "", "one object"},
		{"s3://bucket/key", "AWS_SECRET_ACCESS_KEY=hunter2", "both"},
		{"s3://bucket/key", "AWS_REGION=other.test/", "AWS_REGION"},
		{"s3://bucket/key", "AWS_ENDPOINT_URL=https://id:hunter2@store.test", "AWS_ENDPOINT_URL"},
		{"s3://bucket/key", "S3_ENDPOINT=store.test S3_USE_HTTPS=maybe", "S3_USE_HTTPS"},
	} {
		_, err := build(t, c[0], secretOf(c[1]))
		requireFault(t, err, fault.InvalidSpec, c[2])
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
