package web

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
)

func TestACheckHasASlowServerBuildTheFileAtMostTwice(t *testing.T) {
	t.Parallel()
	var builds atomic.Int64
	url := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/archive" {
			redirect(w, http.StatusFound, "/build")
			return
		}
		began := time.Now()
		w.Header().Set("ETag", fmt.Sprintf(`W/"%d"`, builds.Add(1)))
		time.Sleep(slowResponse + 100*time.Millisecond)
		http.ServeContent(w, r, "", began, strings.NewReader(text))
	}) + "/archive"
	first := mustCheck(t, url).Blobs[0]
	assert.EqualValues(t, 1, builds.Load())

	second, err := checkAsController(t, url, &first)
	require.NoError(t, err)
	assert.EqualValues(t, 3, builds.Load())
	assert.Equal(t, content.Blob{Size: first.Size}, second.Blobs[0], "labels that are new in each build are no version")
}
