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

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/registry"
)

// inFront serves the registry at a new address, and counts what Docker Hub counts as pulls.
// The registry gets each request that intercept does not answer.
func (r realRegistry) inFront(t *testing.T, intercept func(http.ResponseWriter, *http.Request) bool) (base string, pulls *atomic.Int32) {
	behind, pulls := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: r.Address}), new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodGet && strings.Contains(req.URL.Path, "/manifests/") {
			pulls.Add(1)
		}
		if intercept == nil || !intercept(w, req) {
			behind.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(server.Close)
	return "oci://" + server.Listener.Addr().String() + "/", pulls
}

func TestPulls(t *testing.T) {
	r := realRegistry{registry.Start(t, registry.Options{Anonymous: true, PlainHTTP: true})}
	push := func(data string) string {
		return r.PushManifest(t, "model", "v1", r.file(t, "model", "a", []byte(data))).Digest.String()
	}

	t.Run("one for each manifest", func(t *testing.T) {
		base, pulls := r.inFront(t, nil)
		for count := range 2 {
			pushed := push(fmt.Sprint("version ", count))
			for _, reference := range []string{":v1", ":v1", ":v1/a", "@" + pushed} {
				resolved := resolve(t, base+"model"+reference, r.Secret())
				assert.Equal(t, pushed, resolved.Version)
				_, err := sourcetest.Read(t.Context(), open(t, base+"model"+reference, r.Secret()), resolved.Blobs[0], 0, -1)
				require.NoError(t, err)
			}
			assert.EqualValues(t, count+1, pulls.Load())
		}
	})

	t.Run("an index and its child", func(t *testing.T) {
		base, pulls := r.inFront(t, nil)
		r.PushIndex(t, "model", "index", r.PushManifest(t, "model", "child", r.file(t, "model", "a", []byte("child"))))
		for range 3 {
			resolve(t, base+"model:index", r.Secret())
		}
		assert.EqualValues(t, 2, pulls.Load())
	})

	t.Run("a HEAD that is of no use", func(t *testing.T) {
		for _, status := range []int{200, 400, 401, 403, 404, 405, 501} {
			base, _ := r.inFront(t, func(w http.ResponseWriter, req *http.Request) bool {
				if req.Method == http.MethodHead {
					w.WriteHeader(status)
				}
				return req.Method == http.MethodHead
			})
			for _, data := range []string{"old", "new"} {
				assert.Equal(t, push(data), resolve(t, base+"model:v1", r.Secret()).Version, status)
			}
		}
	})

	t.Run("a cached manifest proves no access", func(t *testing.T) {
		var revoked atomic.Bool
		base, pulls := r.inFront(t, func(w http.ResponseWriter, req *http.Request) bool {
			refuse := revoked.Load() && strings.Contains(req.URL.Path, "/manifests/")
			if refuse {
				w.WriteHeader(http.StatusForbidden)
			}
			return refuse
		})
		pushed := push("private")
		resolve(t, base+"model:v1", r.Secret())
		resolve(t, base+"model:v1", with(r.Secret(), "token", "another"))
		assert.EqualValues(t, 2, pulls.Load(), "each login has its own copy")
		revoked.Store(true)
		requireRefusal(t, base+"model:v1", r.Secret(), fault.AccessDenied, "denied access")
		requireRefusal(t, base+"model@"+pushed, r.Secret(), fault.AccessDenied, "denied access")
	})
}

func TestTheRegistrysOwnWordsAreQuoted(t *testing.T) {
	r := realRegistry{&registry.Registry{}} // No request gets as far as a registry.
	for _, c := range []struct {
		status int
		reason fault.Reason
		words  string
	}{
		{http.StatusForbidden, fault.AccessDenied, "a policy blocks images with known vulnerabilities"},
		{http.StatusPreconditionFailed, fault.AccessDenied, "the image is not signed"},
		{http.StatusTooManyRequests, fault.SourceUnavailable, "pull rate limit reached"},
		{http.StatusBadRequest, fault.InvalidSpec, "the project is archived"},
		{http.StatusNotFound, fault.NotFound, "the tag has expired"},
		{http.StatusInternalServerError, fault.SourceUnavailable, "storage is offline"},
	} {
		base, _ := r.inFront(t, func(w http.ResponseWriter, _ *http.Request) bool {
			w.WriteHeader(c.status)
			fmt.Fprintf(w, `{"errors":[{"code":"DENIED","message":"%s, for hunter2"}]}`, c.words)
			return true
		})
		requireRefusal(t, base+"model:v1", with(r.Secret(), "username", "me", "password", "hunter2"), c.reason, c.words)
	}
}
