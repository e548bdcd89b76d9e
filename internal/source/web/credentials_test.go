package web

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

func TestHeadersAndQueryAsEditorsSaveThem(t *testing.T) {
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Accept") != "application/octet-stream" {
			_, _ = io.WriteString(w, `{"asset": 5}`)
			return
		}
		assert.Equal(t, "hush: 1", r.Header.Get("X-Api-Key"))
		assert.Equal(t, "token hush", r.Header.Get("Authorization"), "a header wins over the token")
		assert.Equal(t, "id=5&sig=hush%2B%2f+&a=b%20c%23", r.URL.RawQuery)
		serveText(w, r)
	}) + "/assets/5?id=5"
	const headers, query = "accept: application/octet-stream\nX-API-Key:hush: 1\nAuthorization: token hush", "?sig=hush%2B%2f+\na=b c#"
	for name, save := range map[string]func(string) string{
		"as typed":     func(s string) string { return s },
		"BOM and CRLF": func(s string) string { return "\ufeff" + strings.ReplaceAll(s+"\n", "\n", "\r\n") },
		"blank lines":  func(s string) string { return "\n# for the API\n " + strings.ReplaceAll(s+"\n", "\n", " \n\n") },
		"UTF-16": func(s string) string {
			saved, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s + "\r\n")
			return saved
		},
	} {
		resolved, err := fetch(t, url, secretOf("headers", save(headers), "query", save(query), "token", "other"), source.Policy{})
		require.NoError(t, err, name)
		assert.NotContains(t, fmt.Sprint(resolved), "hush")
	}
}

func TestHeadersAndQueryStayBehindOnARedirect(t *testing.T) {
	storage := serve(t, func(w http.ResponseWriter, r *http.Request) {
		assert.NotContains(t, fmt.Sprint(r.Host, r.RequestURI, r.Header), "hush")
		serveText(w, r)
	})
	portal := serve(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "key=hush hush a=hush", r.URL.RawQuery+" "+r.Header.Get("X-Key")+" "+r.Header.Get("Cookie"))
		next := map[string]string{"/a": "/b", "/b": "/c?" + r.URL.RawQuery, "/c": storage + "/f"}
		redirect(w, http.StatusFound, next[r.URL.Path])
	})
	secret := secretOf("headers", "X-Key: hush\nCookie: a=hush\nUser-Agent: hush\nAccept: hush\nHost: hush", "query", "key=hush")
	_, err := fetch(t, portal+"/a", secret, source.Policy{})
	require.NoError(t, err)
}

func TestNoFailureShowsHeadersOrQuery(t *testing.T) {
	for how, object := range objections() {
		_, err := fetch(t, serve(t, object)+"/f", secretOf("headers", "X-Key: hush", "query", "key=hush"), source.Policy{})
		require.Error(t, err, how)
		assert.NotContains(t, err.Error(), "hush")
	}
}

func TestABadLineIsNamedByItsNumber(t *testing.T) {
	for _, c := range []struct{ key, line, cause string }{
		{"headers", "hush", "not a header"},
		{"headers", "X-Key=hush", "not a header"},
		{"headers", `-H "X-Key: hush"`, "not a header"},
		{"headers", "X-Key: hush\x00hush", "control character"},
		{"headers", "hush:", "no value"},
		{"headers", "range: hush", "sets Range"},
		{"query", "key: hush", "not a query"},
		{"query", "https://example.org/f?sig=hush", "not a query"},
		{"query", "key=hush\x1b", "control character"},
	} {
		_, err := open(t, "http://127.0.0.1/f", secretOf(c.key, "\r\n\r\n"+c.line), source.Policy{})
		requireFault(t, err, fault.InvalidSpec, "line 3 of the Secret's "+c.key)
		assert.ErrorContains(t, err, c.cause)
	}
}

func TestAQueryThatChoosesTheFileIsAnotherOrigin(t *testing.T) {
	for etag, same := range map[string]bool{nginxTag(len(text)): false, `"9e107d9d372bb6826bd81d3542a419d6"`: true} {
		url := serve(t, serveBytes([]byte(text), etag)) + "/f"
		first, err := fetch(t, url, secretOf("query", "ref=1"), source.Policy{})
		require.NoError(t, err)
		second, err := fetch(t, url, secretOf("query", "ref=2"), source.Policy{})
		require.NoError(t, err)
		assert.Equal(t, same, first.Origin == second.Origin, etag)
	}
}
