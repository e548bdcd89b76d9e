package web

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/download"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/fixed"
	"github.com/jobcache/jobcache/test/origin"
)

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func check(t *testing.T, url string, previous *content.Blob) content.Blob {
	t.Helper()
	resolved, err := openItem(t, url, weights, previous).Resolve(t.Context(), nil)
	require.NoError(t, err)
	return resolved.Blobs[0]
}

// downloadAnew downloads as a node does, with connections of its own.
func downloadAnew(t *testing.T, url string, expected source.Expected, blob content.Blob) ([]byte, error) {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "data"))
	require.NoError(t, err)
	defer file.Close()
	request := download.Request{Blob: blob, File: file, Checksummed: expected.Checksummed}
	return fixed.Download(t.Context(), fixed.Config(openItem(t, url, expected, nil)), request)
}

func forEachBalancer(t *testing.T, test func(t *testing.T, balancer *origin.Balancer)) {
	for _, balancing := range []origin.Balancing{origin.PerConnection, origin.PerRequest} {
		for _, replicas := range []int{2, 7} {
			t.Run(fmt.Sprint(replicas, " ", balancing), func(t *testing.T) { test(t, origin.NewBalancer(replicas, balancing)) })
		}
	}
}

func TestReplicasGiveOneVersion(t *testing.T) {
	forEachBalancer(t, func(t *testing.T, balancer *origin.Balancer) {
		url := serve(t, balancer.ServeHTTP) + "/f"
		for _, size := range []int{100, 24 << 20} {
			// Their bytes differ too, as during a deployment, so that a mix would show.
			for i, replica := range balancer.Replicas {
				replica.Put("f", noise(byte(i), size))
			}
			blob := check(t, url, nil)
			var first []byte
			for range 2 {
				got, err := downloadAnew(t, url, weights, blob)
				require.NoError(t, err)
				if first == nil {
					first = got
				}
				assert.True(t, bytes.Equal(first, got), "each node gets the same bytes")
				assert.Equal(t, blob, check(t, url, &blob), "the next check finds the same version")
			}
			matches := 0
			for i := range balancer.Replicas {
				if bytes.Equal(first, noise(byte(i), size)) {
					matches++
				}
			}
			assert.Equal(t, 1, matches)
		}
	})
}

func TestWithAChecksumAnyReplicaServes(t *testing.T) {
	data := noise(1, 24<<20)
	forEachBalancer(t, func(t *testing.T, balancer *origin.Balancer) {
		balancer.Put("f", data)
		url := serve(t, balancer.ServeHTTP) + "/f"
		blob := check(t, url, nil)
		balancer.Put("f", data) // No replica has the pinned validators any more.
		got, err := downloadAnew(t, url, source.Expected{Name: "f", Checksummed: true}, blob)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data, got))
		assert.EqualValues(t, len(data)+1, balancer.Sent("f").Bytes)
	})
}

func TestAChangeOfAllReplicasIsNoticed(t *testing.T) {
	const size = 24 << 20
	forEachBalancer(t, func(t *testing.T, balancer *origin.Balancer) {
		balancer.Put("f", noise(1, size))
		change := sync.OnceFunc(func() { balancer.Put("f", noise(2, size)) })
		url := serve(t, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") == "bytes=16777216-20971519" {
				change()
			}
			balancer.ServeHTTP(w, r)
		}) + "/f"
		blob := check(t, url, nil)
		_, err := downloadAnew(t, url, weights, blob)
		requireFault(t, err, fault.SourceChanged, "has changed")
		assert.NotEqual(t, blob.Version, check(t, url, &blob).Version)
	})
}

func TestARedirectThroughARoundRobinBalancer(t *testing.T) {
	balancer := origin.NewBalancer(2, origin.PerRequest)
	balancer.Put("f", []byte(text))
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/latest" {
			w.Header().Set("Location", "/f")
		}
		balancer.ServeHTTP(w, r)
	})
	for _, replica := range balancer.Replicas {
		replica.ForceStatus("latest", http.StatusFound)
	}
	blob := check(t, url+"/latest", nil)
	check(t, url+"/f", nil) // From now on the redirect goes to the pinned replica, and the file to the other.
	got, err := downloadAnew(t, url+"/latest", weights, blob)
	require.NoError(t, err)
	assert.Equal(t, text, string(got))
}

func TestAnETagThatIsNewInEachResponseIsNoVersion(t *testing.T) {
	var requests atomic.Int64
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", fmt.Sprintf(`"%d"`, requests.Add(1)))
		serveText(w, r)
	}) + "/f"
	blob := check(t, url, nil)
	for range 2 {
		blob = check(t, url, &blob)
		assert.Empty(t, blob.Version)
	}
	before := requests.Load()
	assert.Empty(t, check(t, url, &blob).Version)
	assert.LessOrEqual(t, requests.Load()-before, int64(4), "each check must not spend a rate limit on the search")
}

// A balancer that picks the replica with the fewest requests sends each new one away from the pinned replica,
// for as long as a range is read from that.
func TestAReplicaThatIsReachedOnlyWhileIdle(t *testing.T) {
	data, balancer := noise(1, 12<<20), origin.NewBalancer(2, origin.PerRequest)
	balancer.Put("f", data)
	pinned, other := balancer.Replicas[0], balancer.Replicas[1]
	pinned.SetRate(8 << 20)
	var busy sync.Mutex
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if !busy.TryLock() {
			other.ServeHTTP(w, r)
			return
		}
		defer busy.Unlock()
		pinned.ServeHTTP(w, r)
	}) + "/f"
	got, err := downloadAnew(t, url, weights, check(t, url, nil))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
}
