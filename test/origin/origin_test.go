package origin_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/origin"
)

func start(t *testing.T) *origin.Server {
	t.Helper()
	s, err := origin.Start("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(s.Down)
	return s
}

type reply struct {
	status int
	header http.Header
	body   string
}

func get(t *testing.T, url string, headerPairs ...string) reply {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	require.NoError(t, err)
	for i := 0; i < len(headerPairs); i += 2 {
		request.Header.Set(headerPairs[i], headerPairs[i+1])
	}
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return reply{response.StatusCode, response.Header, string(body)}
}

func TestVersionsAndCounts(t *testing.T) {
	s := start(t)
	url := s.Put("a b", []byte("first"))
	first := get(t, url, "Range", "bytes=1-3")
	assert.Equal(t, "irs", first.body)

	onDisk := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(onDisk, []byte("second"), 0o600))
	s.PutFile("/a b", onDisk)
	assert.Equal(t, http.StatusPreconditionFailed, get(t, url, "If-Match", first.header.Get("ETag")).status)
	assert.Equal(t, http.StatusRequestedRangeNotSatisfiable, get(t, url, "Range", "bytes=99-").status)
	second := get(t, url)
	assert.Equal(t, "second", second.body)
	assert.NotEqual(t, first.header.Get("Last-Modified"), second.header.Get("Last-Modified"))

	s.Delete("a b")
	assert.Equal(t, http.StatusNotFound, get(t, url).status)
	get(t, s.Put("other", []byte("x")))
	assert.Equal(t, map[string]origin.Count{"127.0.0.1": {Requests: 5, Bytes: 9}}, s.SentByClient("a b"))
	assert.Equal(t, origin.Count{Requests: 6, Bytes: 10}, s.Sent(""))
	s.ResetCounts()
	assert.Zero(t, s.Sent(""))
}

func TestModes(t *testing.T) {
	s := start(t)
	url := s.Put("f", make([]byte, 1000))

	s.SetValidators(false)
	header := get(t, url).header
	assert.Empty(t, header.Get("ETag")+header.Get("Last-Modified"))

	s.SetRate(10_000)
	started := time.Now()
	assert.Len(t, get(t, url).body, 1000)
	assert.GreaterOrEqual(t, time.Since(started), 100*time.Millisecond)
	s.SetRate(0)

	s.RequireToken("secret")
	assert.Equal(t, http.StatusUnauthorized, get(t, url).status)
	assert.Equal(t, http.StatusOK, get(t, url, "Authorization", "Bearer secret").status)

	s.ForceStatus("f", http.StatusBadGateway)
	assert.Equal(t, http.StatusBadGateway, get(t, url).status)
}

func TestGateAndOutage(t *testing.T) {
	s := start(t)
	url := s.Put("f", []byte("0123456789"))
	gate := s.Hold("f", 4)

	released, err := http.Get(url)
	require.NoError(t, err)
	defer released.Body.Close()
	<-gate.Reached()
	assert.EqualValues(t, 4, s.Sent("f").Bytes)
	assert.Equal(t, "0", get(t, url, "Range", "bytes=0-0").body)
	gate.Release()
	body, err := io.ReadAll(released.Body)
	require.NoError(t, err)
	assert.Equal(t, "0123456789", string(body))

	s.Hold("f", 2)
	cut, err := http.Get(url)
	require.NoError(t, err)
	defer cut.Body.Close()
	s.Down()
	body, err = io.ReadAll(cut.Body)
	require.Error(t, err)
	assert.Equal(t, "01", string(body))

	require.NoError(t, s.Up())
	assert.Equal(t, "9", get(t, url, "Range", "bytes=9-").body)
}
