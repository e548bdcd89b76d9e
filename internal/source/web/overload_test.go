package web

import (
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/source"
)

func TestAServerThatRefusesRangesAsIfOverloadedOrLocked(t *testing.T) {
	t.Parallel()
	data, run := noise(1, splitSize), together(t)
	defer run.Wait()
	for _, status := range []int{http.StatusUnauthorized, http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		run.Go(strconv.Itoa(status), func(t *testing.T) {
			refusing := stateless("", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if r.Header.Get("Range") != "" {
					w.WriteHeader(status)
					return
				}
				next.ServeHTTP(w, r)
			})
			require.True(t, requireAgreement(t, serveWith(t, data, refusing), data))
		})
	}
}

func TestACheckSparesAServerThatRefusesAllRequests(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		status     int
		retryAfter string
		requests   int64
	}{
		"a failed login":       {http.StatusUnauthorized, "", 1},
		"429 with Retry-After": {http.StatusTooManyRequests, "5", 1},
		"503 with Retry-After": {http.StatusServiceUnavailable, "5", 1},
		"a bare 429":           {http.StatusTooManyRequests, "", 3},
		"a bare 503":           {http.StatusServiceUnavailable, "", 3},
	} {
		var requests atomic.Int64
		_, err := fetch(t, serve(t, func(w http.ResponseWriter, _ *http.Request) {
			requests.Add(1)
			w.Header().Set("Retry-After", c.retryAfter)
			w.WriteHeader(c.status)
		})+"/f", secretOf("token", "hush"), source.Policy{})
		require.Error(t, err, name)
		assert.Equal(t, c.requests, requests.Load(), name)
	}
}
