package oci

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/registry"
)

// These cases put before a real registry what the large ones have: a token server, a CDN, a rate limit.
func TestPlainRegistry(t *testing.T) {
	r := realRegistry{registry.Start(t, registry.Options{Anonymous: true, PlainHTTP: true})}
	pinned := r.PushManifest(t, "model", "v1", r.file(t, "model", "a", []byte("0123456789"))).Digest.String()
	behind := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.Address})
	serve := func(t *testing.T, handler http.HandlerFunc) string {
		server := httptest.NewServer(handler)
		t.Cleanup(server.Close)
		return server.Listener.Addr().String()
	}

	t.Run("only when asked", func(t *testing.T) {
		requireRefusal(t, r.uri("model:v1"), nil, fault.InvalidSpec, "OCI_PLAIN_HTTP")
		assert.Equal(t, pinned, resolve(t, r.uri("model:v1"), r.Secret()).Version)
	})

	t.Run("tokens and a CDN", func(t *testing.T) {
		var issued atomic.Int32
		realm := serve(t, func(w http.ResponseWriter, req *http.Request) {
			if _, password, _ := req.BasicAuth(); password != "right" || req.URL.Query().Get("scope") != "repository:model:pull" {
				http.Error(w, `{"errors":[{"code":"DENIED","message":"hunter2"}]}`, http.StatusUnauthorized)
				return
			}
			issued.Add(1)
			fmt.Fprint(w, `{"token":"issued"}`)
		})
		cdn := serve(t, func(w http.ResponseWriter, req *http.Request) {
			assert.Empty(t, req.Header.Get("Authorization"))
			behind.ServeHTTP(w, req)
		})
		uri := "oci://" + serve(t, func(w http.ResponseWriter, req *http.Request) {
			switch {
			case req.Header.Get("Authorization") != "Bearer issued":
				w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+realm+`/token",service="test",scope="repository:model:pull"`)
				w.WriteHeader(http.StatusUnauthorized)
			case strings.Contains(req.URL.Path, "/blobs/"):
				http.Redirect(w, req, "http://"+cdn+req.URL.Path, http.StatusTemporaryRedirect)
			default:
				behind.ServeHTTP(w, req)
			}
		}) + "/model:v1"

		blob := resolve(t, uri, with(r.Secret(), "token", "issued")).Blobs[0]
		src := open(t, uri, with(r.Secret(), "username", "me", "password", "right"))
		for offset := range blob.Size {
			got, err := sourcetest.Read(t.Context(), src, blob, offset, 1)
			require.NoError(t, err)
			assert.Equal(t, fmt.Sprint(offset), string(got))
		}
		assert.EqualValues(t, 1, issued.Load())
		requireRefusal(t, uri, with(r.Secret(), "username", "me", "password", "hunter2"), fault.AccessDenied, "login")
	})

	t.Run("the guard covers the token server", func(t *testing.T) {
		requireRefusal(t, "oci://"+serve(t, func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+strings.Replace(req.Host, "127.0.0.1", "127.0.0.2", 1)+`"`)
			w.WriteHeader(http.StatusUnauthorized)
		})+"/model:v1", r.Secret(), fault.AddressDenied, "sources.allow")
	})

	t.Run("layers are forbidden", func(t *testing.T) {
		requireRefusal(t, "oci://"+serve(t, func(w http.ResponseWriter, req *http.Request) {
			if strings.Contains(req.URL.Path, "/blobs/") {
				w.WriteHeader(http.StatusForbidden)
				return
			}
			behind.ServeHTTP(w, req)
		})+"/model:v1", r.Secret(), fault.AccessDenied, "denied access")
	})

	t.Run("rate limit", func(t *testing.T) {
		wait := requireRefusal(t, "oci://"+serve(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "9")
			w.WriteHeader(http.StatusTooManyRequests)
		})+"/model:v1", r.Secret(), fault.SourceUnavailable, "429")
		assert.Equal(t, 9*time.Second, wait)
	})

	t.Run("not the manifest", func(t *testing.T) {
		site := serve(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<html>") })
		requireRefusal(t, "oci://"+site+"/model@"+pinned, r.Secret(), fault.SourceUnavailable, "does not hash")
		requireRefusal(t, "oci://"+site+"/model:v1", r.Secret(), fault.InvalidSpec, "web site")
	})
}
