package web

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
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

var (
	weights    = source.Expected{Name: "weights.bin"}
	signInPage = "\n<!DOCTYPE html><title>Sign in</title>" + strings.Repeat("<p>Welcome</p>", 1000)
)

func openItem(t *testing.T, raw string, expected source.Expected, previous *content.Blob) source.Source {
	t.Helper()
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	network, err := source.NewNetwork(source.Policy{})
	require.NoError(t, err)
	src, err := New(source.Config{URI: uri, Network: network, Expected: expected, Previous: previous})
	require.NoError(t, err)
	t.Cleanup(func() { _ = src.Close() })
	return src
}

func serveAs(contentType, data string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", contentType)
		http.ServeContent(w, r, "", longAgo, strings.NewReader(data))
	}
}

// pageServers are the ways in which a server sends signInPage.
var pageServers = map[string]http.HandlerFunc{
	"whole, with no length": func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, signInPage) },
	"in ranges":             serveAs("text/html; charset=utf-8", signInPage),
	"with no label":         serveAs("application/octet-stream", signInPage),
	"compressed": func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		w.Header().Set("Content-Encoding", "gzip")
		compressor := gzip.NewWriter(w)
		_, _ = io.WriteString(compressor, signInPage)
		_ = compressor.Close()
	},
}

func TestTheCheckRefusesAWebPage(t *testing.T) {
	for name, handler := range pageServers {
		page := serve(t, handler)
		redirecting := serve(t, http.RedirectHandler(page+"/gate?state=hush", http.StatusFound).ServeHTTP)
		for _, server := range []string{page, redirecting} {
			url := server + "/weights.bin?sig=hush"
			_, err := openItem(t, url, weights, nil).Resolve(t.Context(), nil)
			requireFault(t, err, fault.AccessDenied, strings.TrimPrefix(page, "http://")+" sent an HTML web page")
			_, err = openItem(t, url, source.Expected{Name: "env", Archive: true}, nil).Resolve(t.Context(), nil)
			requireFault(t, err, fault.BadArchive, "web page")

			for _, wanted := range []source.Expected{{Name: "page.html"}, {Name: "weights.bin", Checksummed: true}} {
				src := openItem(t, url, wanted, nil)
				resolved, err := src.Resolve(t.Context(), nil)
				require.NoError(t, err, name)
				assert.Equal(t, wanted.Checksummed, resolved.WebPage, name)
				_, err = sourcetest.Read(t.Context(), src, resolved.Blobs[0], 0, -1)
				require.NoError(t, err, name)
			}
		}
	}
}

func TestAReadRefusesAWebPage(t *testing.T) {
	// The file may have the page's size and date, or be so large that a range of it lies beyond the page's end.
	for _, size := range []int{len(signInPage), 1 << 20} {
		for name, handler := range pageServers {
			var expired atomic.Bool
			src := openItem(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
				if expired.Load() {
					handler(w, r)
					return
				}
				serveAs("application/octet-stream", string(make([]byte, size)))(w, r)
			})+"/weights.bin", weights, nil)
			resolved, err := src.Resolve(t.Context(), nil)
			require.NoError(t, err)
			expired.Store(true)

			for _, blob := range []content.Blob{resolved.Blobs[0], {Size: content.UnknownSize}} {
				_, err = src.Open(t.Context(), blob, 0, -1)
				requireFault(t, err, fault.AccessDenied, "web page")
			}
			if name != "with no label" || size != len(signInPage) { // Nothing could tell the middle of that page from the file's.
				_, err = src.Open(t.Context(), resolved.Blobs[0], int64(size)-10, 10)
				requireFault(t, err, fault.AccessDenied, "web page")
			}
		}
	}
}

func TestAFileThatIsLabelledAsHTMLIsServed(t *testing.T) {
	for _, data := range []string{"", "<", string(bytes.Repeat([]byte("<\x00\x01"), 5000)), strings.Repeat("id,text\n", 5000)} {
		var requests atomic.Int64
		url := serve(t, func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			serveAs("text/html", data)(w, r)
		}) + "/weights.bin"
		resolved, err := openItem(t, url, weights, nil).Resolve(t.Context(), nil)
		require.NoError(t, err)

		requests.Store(0)
		src, offsets := openItem(t, url, weights, nil), []int{len(data) / 2, len(data) / 3, 0}
		for _, offset := range offsets {
			got, err := sourcetest.Read(t.Context(), src, resolved.Blobs[0], int64(offset), -1)
			require.NoError(t, err)
			assert.Equal(t, data[offset:], string(got))
		}
		assert.LessOrEqual(t, requests.Load(), int64(len(offsets)+1), "the head is asked for once")
	}
}
