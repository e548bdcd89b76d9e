package revision

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/api/v1alpha1"
)

func TestTheCheckOfAnOnDemandItemWaitsForASlowRange(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Range") == "bytes=1-1" {
			time.Sleep(rangeTimeout + time.Second)
		}
		w.Header().Set("ETag", `"a"`)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader("bytes"))
	}))
	defer server.Close()
	item := checkAfter(t, v1alpha1.File{Item: v1alpha1.Item{URI: server.URL + "/f"}, FetchPolicy: v1alpha1.OnDemand}, nil)
	assert.True(t, item.OnDemand)
}
