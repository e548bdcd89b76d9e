//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/sandbox"
)

const signInPage = "<!DOCTYPE html>\n<html><title>Sign in</title><form></form></html>\n"

func sha256Of(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// serveHTTP returns the URL of a server that the nodes can reach.
func serveHTTP(t *testing.T, handler http.Handler) string {
	server := unstartedServer(t, handler)
	server.Start()
	return server.URL
}

// behindSignIn serves the world's origin, but redirects to a sign-in page on another port when expired says so.
func (w *world) behindSignIn(expired func(*http.Request) bool) (url, signInHost string) {
	signIn := serveHTTP(w.t, http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(rw, signInPage) }))
	return serveHTTP(w.t, http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if expired(r) {
			http.Redirect(rw, r, signIn+"/sign_in?state=hush", http.StatusFound)
			return
		}
		w.origin.ServeHTTP(rw, r)
	})), strings.TrimPrefix(signIn, "http://")
}

func TestAWebPageIsNotMountedAsAFile(t *testing.T) {
	t.Parallel()
	const read = "sha256sum </jobcache/weights.bin"
	data := noise(30, mib)
	requireRefusal := func(t *testing.T, message, host string) {
		assert.Contains(t, message, host)
		assert.Contains(t, message, "web page")
		assert.NotContains(t, message, "hush")
	}

	t.Run("the check meets it", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		url, host := w.behindSignIn(func(*http.Request) bool { return true })
		jc := w.jobCache("model", files(url+"/weights.bin"))
		requireRefusal(t, w.waitReason(jc, v1alpha1.ConditionResolved, "AccessDenied"), host)
		w.waiting("web page", "task", "model", read)

		spec := files(url+"/weights.bin#page.html", url+"/weights.bin")
		spec.Files[1].SHA256 = sha256Of([]byte(signInPage))
		w.jobCache("pages", spec)
		assert.Equal(t, signInPage+signInPage, w.run("wants-pages", "pages", "cd /jobcache; cat page.html weights.bin"))
	})

	for name, validators := range map[string]bool{"only the download meets it": true, "only the download of an unversioned file meets it": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			w.origin.SetValidators(validators)
			w.origin.Put("weights.bin", data)
			var renewed atomic.Bool
			url, host := w.behindSignIn(func(r *http.Request) bool { return r.Header.Get("Range") != "bytes=0-0" && !renewed.Load() })
			w.jobCache("model", files(url+"/weights.bin"))
			pod := w.waiting("web page", "task", "model", read)
			requireRefusal(t, w.WaitEvent(t, pod, "web page").Message, host)
			renewed.Store(true)
			assert.Equal(t, sum(data), w.output(pod))
		})
	}

	t.Run("a read on demand meets it", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		w.origin.Put("weights.bin", data)
		var expired atomic.Bool
		url, host := w.behindSignIn(func(*http.Request) bool { return expired.Load() })
		w.jobCache("model", onDemand(files(url+"/weights.bin")))
		pod := w.start("task", "model")
		expired.Store(true)
		assert.Contains(t, w.Exec(t, pod, "head -c 1 /jobcache/weights.bin 2>&1 || true"), "Input/output error")
		requireRefusal(t, w.WaitEvent(t, pod, "web page").Message, host)
		expired.Store(false)
	})
}

func TestReplicasWithTheirOwnValidators(t *testing.T) {
	t.Parallel()
	const read = `sha256sum </jobcache/weights.bin; grep '"revision"' /jobcache/.jobcache.json`
	data := noise(31, 24*mib)
	for name, c := range map[string]struct {
		balancing origin.Balancing
		sha256    string
		policy    v1alpha1.FetchPolicy
	}{
		"with sha256":    {origin.PerRequest, sha256Of(data), v1alpha1.Eager},
		"per request":    {origin.PerRequest, "", v1alpha1.Eager},
		"per connection": {origin.PerConnection, "", v1alpha1.Eager},
		"on demand":      {origin.PerRequest, "", v1alpha1.OnDemand},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, balancer := newWorld(t), origin.NewBalancer(3, c.balancing)
			balancer.Put("weights.bin", data)
			spec := oneFile(v1alpha1.Item{URI: serveHTTP(t, balancer) + "/weights.bin", SHA256: c.sha256})
			spec.Files[0].FetchPolicy = c.policy
			w.jobCache("model", spec)

			first := w.run("first", "model", read, inJob("one"), sandbox.At("n1"))
			assert.Contains(t, first, sum(data))
			assert.Equal(t, first, w.run("later", "model", read, inJob("one"), sandbox.At("n2")))
			before := balancer.Sent("weights.bin").Bytes
			assert.Equal(t, first, w.run("next-job", "model", read, sandbox.At("n1")), "the revision is the same")
			assert.Less(t, balancer.Sent("weights.bin").Bytes-before, int64(mib))
		})
	}
}
