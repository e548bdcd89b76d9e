package web

import (
	"bytes"
	"crypto/md5"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
)

func mustCheck(t *testing.T, url string) source.Resolution {
	t.Helper()
	resolved, err := checkAsController(t, url, nil)
	require.NoError(t, err)
	return resolved
}

// tagsOfTimeAndSize are what servers give every file of that size from longAgo.
func tagsOfTimeAndSize(size int) map[string]string {
	return map[string]string{
		"none":      "",
		"nginx":     nginxTag(size),
		"Apache":    fmt.Sprintf(`"%x-%x"`, size, longAgo.UnixMicro()),
		"Tomcat":    fmt.Sprintf(`W/"%d-%d"`, size, longAgo.UnixMilli()),
		"IIS":       fmt.Sprintf(`"%x:0"`, (longAgo.Unix()+11_644_473_600)*1e7),
		"Caddy":     `"` + strconv.FormatInt(longAgo.UnixNano(), 36) + strconv.FormatInt(int64(size), 36) + `"`,
		"Starlette": fmt.Sprintf(`"%x"`, md5.Sum(fmt.Appendf(nil, "%d.0-%d", longAgo.Unix(), size))),
	}
}

func TestOneUseLinksWithAnETagOfTheBytesAreOneVersion(t *testing.T) {
	data := noise(1, splitSize)
	for _, format := range []string{"/once/%d/weights.bin", "/once/%d", "/once?n=%d"} {
		for _, etag := range []string{`"v1"`, `"9e107d9d372bb6826bd81d3542a419d6"`} {
			var reused atomic.Int64
			url := serve(t, oneUse(format, &reused).wrap(t, serveBytes(data, etag))) + "/weights.bin"
			first := mustCheck(t, url)
			assert.Equal(t, etag, first.Blobs[0].Version)
			assert.Equal(t, first, mustCheck(t, url), format)
			got, err := downloadAnew(t, url, weights, first.Blobs[0])
			require.NoError(t, err)
			assert.True(t, bytes.Equal(data, got))
			assert.Zero(t, reused.Load(), format)
		}
	}
}

func TestOneUseLinksWithOnlyTimeAndSizeAreNoVersion(t *testing.T) {
	for server, etag := range tagsOfTimeAndSize(len(text)) {
		url := serve(t, oneUse("/once/%d", new(atomic.Int64)).wrap(t, serveBytes([]byte(text), etag))) + "/weights.bin"
		assert.Empty(t, mustCheck(t, url).Blobs[0].Version, server)
	}
}

func TestLatestNeverGivesAPinOtherBytes(t *testing.T) {
	tags := tagsOfTimeAndSize(len("release 1"))
	tags["a counter"] = `"1"`
	for server, etag := range tags {
		for _, format := range []string{"/v%d/weights.bin", "/get?release=%d", "/get?release=%d&sig=abc&expires=1900000000"} {
			var release atomic.Int64
			release.Store(1)
			url := serve(t, func(w http.ResponseWriter, r *http.Request) {
				var number int
				if _, err := fmt.Sscanf(r.RequestURI, format, &number); err != nil {
					redirect(w, http.StatusFound, fmt.Sprintf(format, release.Load()))
					return
				}
				serveBytes(fmt.Append(nil, "release ", number), etag)(w, r)
			}) + "/latest"
			pinned := mustCheck(t, url)
			release.Store(2)
			_, err := downloadAnew(t, url, weights, pinned.Blobs[0])
			require.Equal(t, fault.SourceChanged, fault.ReasonOf(err), "%s, %s: %v", server, format, err)

			current, err := checkAsController(t, url, &pinned.Blobs[0])
			require.NoError(t, err)
			assert.NotEqual(t, pinned.Origin, current.Origin, "a new job must not get the cached bytes")
			got, err := downloadAnew(t, url, weights, current.Blobs[0])
			require.NoError(t, err)
			assert.Equal(t, "release 2", string(got))
		}
	}
}

func TestANewSignatureIsNotAnotherFile(t *testing.T) {
	for _, format := range []string{
		"/f?md5=AAAAAAAAAAAAAAAAAAAAA%[1]d&expires=190000000%[1]d",
		"/f?st=AAAAAAAAAAAAAAAAAAAAA%[1]d&e=190000000%[1]d",
		"/f?X-Amz-Date=20260101T00000%[1]dZ&X-Amz-Signature=%[1]d",
	} {
		var hour atomic.Int64
		url := serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/f" {
				redirect(w, http.StatusFound, fmt.Sprintf(format, hour.Load()))
				return
			}
			serveText(w, r)
		}) + "/weights.bin"
		pinned := mustCheck(t, url)
		hour.Add(1)
		assert.Equal(t, pinned, mustCheck(t, url), format)
		assert.Equal(t, url+" /f", pinned.Origin, "cached entries have keys made from this")
		for _, blob := range []content.Blob{pinned.Blobs[0], {Version: pinned.Blobs[0].Version, Size: int64(len(text))}} {
			_, err := downloadAnew(t, url, weights, blob)
			require.NoError(t, err, format)
		}
	}
}

func TestALastingLinkSparesRangesTheRedirect(t *testing.T) {
	var redirects atomic.Int64
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/f" {
			redirect(w, http.StatusFound, fmt.Sprint("/f?sig=", redirects.Add(1)))
			return
		}
		serveText(w, r)
	}) + "/weights.bin"
	blob, src := mustCheck(t, url).Blobs[0], openItem(t, url, weights, nil)
	redirects.Store(0)
	for offset := range int64(5) {
		_, err := sourcetest.Read(t.Context(), src, blob, offset, 1)
		require.NoError(t, err)
	}
	assert.EqualValues(t, 1, redirects.Load())
}

func TestCookiesFollowCookieRules(t *testing.T) {
	// The proxy stands for every host.
	proxy := serve(t, func(w http.ResponseWriter, r *http.Request) {
		cookies := r.Header.Get("Cookie")
		switch r.Host {
		case "www.data.test":
			assert.Empty(t, cookies, "each chain starts with none")
			for _, cookie := range []string{"site=1; Domain=data.test", "host=1", "all=1; Domain=test", "tls=1; Domain=data.test; Secure"} {
				w.Header().Add("Set-Cookie", cookie)
			}
			redirect(w, http.StatusFound, "http://other.test/f")
		case "other.test":
			assert.Empty(t, cookies)
			redirect(w, http.StatusFound, "http://files.data.test/f")
		default:
			assert.Equal(t, "site=1", cookies)
			serveText(w, r)
		}
	})
	_, err := fetch(t, "http://www.data.test/f", nil, source.Policy{Proxy: proxy})
	require.NoError(t, err)
}

func TestAPasswordInALocationIsUsed(t *testing.T) {
	storage := serve(t, func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		assert.Equal(t, "a@b", password)
		serveText(w, r)
	})
	portal := serve(t, http.RedirectHandler(strings.Replace(storage, "//", "//guest:a%40b@", 1)+"/f", http.StatusFound).ServeHTTP)
	_, err := fetch(t, portal+"/f", secretOf("token", "hush"), source.Policy{})
	require.NoError(t, err)
}

func TestABadRedirectIsExplainedWithoutItsLocation(t *testing.T) {
	for location, cause := range map[string]string{
		"http://me:hush@h:port/f": "no URL", "ftp://me:hush@h/f?sig=hush": `scheme "ftp"`, "/f?sig=hush": "more than 50 times",
	} {
		url := serve(t, func(w http.ResponseWriter, _ *http.Request) { redirect(w, http.StatusFound, location) })
		_, err := checkAsController(t, url+"/f", nil)
		require.ErrorContains(t, err, cause)
		assert.ErrorContains(t, err, strings.TrimPrefix(url, "http://"))
		assert.NotContains(t, err.Error(), "hush")
	}
}
