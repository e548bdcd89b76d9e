//go:build e2e

package e2e

import (
	"crypto/sha512"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestOrdinaryLinks(t *testing.T) {
	t.Parallel()
	t.Run("a slow first byte", slowFirstByte)
	t.Run("links that curl follows", linksThatCurlFollows)
	t.Run("a wrong digest in the URI", wrongDigestInURI)
	t.Run("one-use links", oneUseLinks)
}

func slowFirstByte(t *testing.T) {
	t.Parallel()
	w, data := newWorld(t), noise(40, mib)
	var checked, downloading atomic.Bool
	url := serveHTTP(t, http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		fromController := r.Header.Get("Range") == "bytes=0-0" || r.Header.Get("Range") == "bytes=1-1"
		if r.URL.Path == "/check" && !checked.Swap(true) || r.URL.Path != "/check" && downloading.Load() && !fromController {
			select {
			case <-time.After(20 * time.Second):
			case <-r.Context().Done():
				assert.Fail(t, "the request was given up", r.URL.Path)
			}
		}
		w.origin.ServeHTTP(rw, r)
	}))
	for _, name := range []string{"check", "eager", "lazy"} {
		w.origin.Put(name, data)
	}
	// The three waits overlap.
	check := w.jobCache("check", files(url+"/check#f"))
	w.waitReason(w.jobCache("eager", files(url+"/eager#f")), v1alpha1.ConditionResolved, v1alpha1.ReasonResolved)
	w.waitReason(w.jobCache("lazy", onDemand(files(url+"/lazy#f"))), v1alpha1.ConditionResolved, v1alpha1.ReasonResolved)
	downloading.Store(true)
	const read = "sha256sum </jobcache/f"
	eager, lazy := w.pod("eager", "eager", read), w.pod("lazy", "lazy", read)
	w.Create(t, eager)
	w.Create(t, lazy)

	w.waitReason(check, v1alpha1.ConditionResolved, v1alpha1.ReasonResolved)
	assert.Equal(t, sum(data), w.run("check", "check", read))
	assert.Equal(t, sum(data), w.output(eager))
	assert.Equal(t, sum(data), w.output(lazy))
}

func linksThatCurlFollows(t *testing.T) {
	t.Parallel()
	w, data := newWorld(t), noise(41, 9*mib)
	for _, name := range []string{"demo.whl", "strong.whl", "asset", "cookie", "plain"} {
		w.origin.Put(name, data)
	}
	w.origin.Put("download", tarOfOneFile(t, "member", data))
	url := serveHTTP(t, http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		switch path := r.URL.Path; {
		case path == "/asset" && (r.Header.Get("Accept") != "application/octet-stream" || r.FormValue("key") != "hush"):
			_, _ = io.WriteString(rw, `{"id": 5}`)
		case path == "/cookie" && r.Header.Get("Cookie") != "pass=1":
			rw.Header().Set("Set-Cookie", "pass=1")
			http.Redirect(rw, r, "/cookie", http.StatusFound)
		case path == "/plain" && r.Header.Get("Range")+r.Header.Get("Accept-Encoding") != "":
			rw.WriteHeader(http.StatusForbidden)
		default:
			w.origin.ServeHTTP(rw, r)
		}
	}))
	spec := withArchives(files(
		url+"/asset", url+"/cookie", url+"/plain",
		url+"/demo.whl#sha256="+sha256Of(data), fmt.Sprintf("%s/strong.whl#sha512=%x&egg=strong", url, sha512.Sum512(data)),
	), url+"/download/")
	spec.Files[0].SecretRef = w.secret("api", map[string][]byte{
		"headers": []byte("Accept: application/octet-stream\r\n"), "query": []byte("key=hush\n"),
	})
	w.jobCache("links", spec)
	assert.Equal(t, strings.Repeat(sum(data), 6), w.run("task", "links",
		"cd /jobcache; for f in asset cookie plain demo.whl strong.whl download/member; do sha256sum <$f; done"))
}

func wrongDigestInURI(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.jobCache("wheel", files(w.origin.Put("demo.whl", []byte("other bytes"))+"#md5="+strings.Repeat("0", 32)))
	w.waiting("ChecksumMismatch", "task", "wheel", "true")
}

func oneUseLinks(t *testing.T) {
	t.Parallel()
	w, data := newWorld(t), noise(42, 9*mib)
	w.origin.Put("model", data)
	var issued atomic.Int64
	var used sync.Map
	url := serveHTTP(t, http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/model" {
			http.Redirect(rw, r, fmt.Sprint("/once/", issued.Add(1)), http.StatusFound)
			return
		}
		if _, again := used.LoadOrStore(r.URL.Path, true); again {
			assert.Fail(t, "a link was used again")
			rw.WriteHeader(http.StatusGone)
			return
		}
		r.URL.Path = "/model"
		w.origin.ServeHTTP(rw, r)
	}))
	w.jobCache("model", files(url+"/model"))
	for _, job := range []string{"first", "second"} {
		assert.Equal(t, sum(data), w.run(job, "model", "sha256sum </jobcache/model", sandbox.At("n1")))
	}
	assert.Less(t, w.origin.Sent("model").Bytes, int64(10*mib))
}
