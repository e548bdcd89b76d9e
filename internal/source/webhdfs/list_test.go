package webhdfs

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

// listFrom lists a server that has no LISTSTATUS_BATCH. The hadoop package has the tests against a real cluster.
func listFrom(t *testing.T, answer func(http.ResponseWriter), visit func(hadoop.Status) error) error {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Query().Get("op") != "LISTSTATUS" {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		answer(w)
	}))
	defer server.Close()
	nameNode := server.Listener.Addr().String()
	uri, _, err := source.ParseURI("webhdfs://"+nameNode+"/dir/", "")
	require.NoError(t, err)
	network, err := source.NewNetwork(source.Policy{})
	require.NoError(t, err)
	cluster, err := hadoop.NewCluster(source.Config{URI: uri, Network: network})
	require.NoError(t, err)
	p := &protocol{cluster: cluster, client: server.Client(), scheme: "http"}
	return p.List(t.Context(), nameNode, "/dir", visit)
}

const (
	opening = `{"FileStatuses":{"FileStatus":[`
	aFile   = `{"pathSuffix":"f","type":"FILE","permission":"644"}`
)

func TestAListingInOnePieceIsReadAsItArrives(t *testing.T) {
	const more = 50_000 // far past maxValueBytes
	visited, began := 0, make(chan struct{})
	require.NoError(t, listFrom(t, func(w http.ResponseWriter) {
		fmt.Fprint(w, opening+aFile)
		assert.NoError(t, http.NewResponseController(w).Flush())
		<-began
		fmt.Fprint(w, strings.Repeat(","+aFile, more)+"]}}")
	}, func(hadoop.Status) error {
		if visited++; visited == 1 {
			close(began)
		}
		return nil
	}))
	assert.Equal(t, 1+more, visited)
}

func TestABrokenListingIsNeverAShorterOne(t *testing.T) {
	for _, body := range []string{
		"", "<html>", "{}", opening, opening + aFile, opening + aFile + "]}", `{"FileStatuses":null}`,
		opening + `{"pathSuffix":"` + strings.Repeat("n", 2*maxValueBytes) + `"}]}}`,
	} {
		err := listFrom(t, func(w http.ResponseWriter) { fmt.Fprint(w, body) }, func(hadoop.Status) error { return nil })
		assert.Equal(t, fault.SourceUnavailable, fault.ReasonOf(err), "%.80s", body)
	}
}
