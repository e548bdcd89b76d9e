package hf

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
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/hub"
)

// cost returns how many API calls and resolve calls the Hub counted during do.
func cost(h *hub.Hub, do func()) [2]int {
	before := h.Counts()
	do()
	return [2]int{h.Counts().API - before.API, h.Counts().Resolve - before.Resolve}
}

func TestWhatACheckCosts(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	commit := h.Commit("org/repo", "main", model())
	check := func(uri string) [2]int { return cost(h, func() { resolve(t, open(t, uri, h.Secret(""))) }) }
	assert.Equal(t, [2]int{0, 1}, check("hf://org/repo/config.json"))
	assert.Equal(t, [2]int{2, 1}, check("hf://org/repo"))
	assert.Equal(t, [2]int{1, 1}, check("hf://org/repo@"+commit+"/onnx/fp16/"))
	check("hf://org/repo/onnx")
	for _, uri := range []string{"hf://org/repo", "hf://org/repo@" + commit + "/onnx/fp16/", "hf://org/repo/onnx"} {
		assert.Equal(t, [2]int{0, 1}, check(uri), "a later check of %s", uri)
	}

	h.Commit("org/repo", "main", map[string][]byte{"added": nil})
	assert.Equal(t, [2]int{1, 1}, check("hf://org/repo"))
	h.Commit("org/repo", "main", map[string][]byte{"onnx": []byte("now a file")}, "onnx/fp16/model.onnx")
	assert.Len(t, resolve(t, open(t, "hf://org/repo", h.Secret(""))).Blobs, 4)
	assert.False(t, resolve(t, open(t, "hf://org/repo/onnx", h.Secret(""))).Directory)
}

func TestWhatACheckCostsThatKeepsAnEarlierCommit(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	earlier := h.Commit("org/repo", "main", model())
	h.Commit("org/repo", "main", map[string][]byte{"README.md": nil})
	for _, uri := range []string{"hf://org/repo/config.json", "hf://org/repo/onnx/"} {
		check := func() {
			src := open(t, uri, h.Secret(""))
			src.(*repository).previousCommit = earlier
			assert.Equal(t, earlier, resolve(t, src).Version)
		}
		check()
		assert.Equal(t, [2]int{0, 2}, cost(h, check), uri)
	}
}

func TestACachedListingProvesNoAccess(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	commit := h.Commit("org/repo", "main", model())
	uris := []string{"hf://org/repo", "hf://org/repo@" + commit}
	for _, uri := range uris {
		resolve(t, open(t, uri, h.Secret("")))
	}
	h.Restrict("org/repo", hub.Access{Gated: true, Token: "hf_member"})
	for _, uri := range uris {
		_, err := open(t, uri, h.Secret("")).Resolve(t.Context(), sourcetest.KeepAll)
		assert.Equal(t, fault.AccessDenied, fault.ReasonOf(err), "%v", err)
	}
}

func TestAListingWithMaskedDigestsIsNotCached(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	h.Commit("org/repo", "main", model())
	h.Restrict("org/repo", hub.Access{Gated: true, Token: "hf_member"})
	_, err := open(t, "hf://org/repo", h.Secret("hf_new")).Resolve(t.Context(), sourcetest.KeepAll)
	require.Error(t, err)
	h.Restrict("org/repo", hub.Access{Gated: true, Token: "hf_new"})
	for _, blob := range resolve(t, open(t, "hf://org/repo", h.Secret("hf_new"))).Blobs {
		assert.NotEmpty(t, blob.Digest, blob.Path)
	}
}

func TestAFetchCostsOneResolveCallForEachFile(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	h.Commit("org/repo", "main", model())
	src := open(t, "hf://org/repo", h.Secret(""))
	blobs := resolve(t, src).Blobs
	assert.Equal(t, [2]int{0, len(blobs)}, cost(h, func() {
		for _, blob := range blobs {
			requireDigest(t, src, blob)
		}
		for offset := range int64(5) {
			_, err := sourcetest.Read(t.Context(), src, blobs[2], offset, 10)
			require.NoError(t, err)
		}
	}))
}

func TestAMirrorWhoseLinkFromHEADDoesNotServeGET(t *testing.T) {
	h := hub.Start(t, hub.Options{})
	h.Commit("org/repo", "main", model())
	src := open(t, "hf://org/repo/onnx/", mirror(t, h, func(resp *http.Response) error {
		if resp.Request.Method == http.MethodHead {
			resp.Header.Set("Location", strings.Replace(resp.Header.Get("Location"), "Signature=", "Signature=head", 1))
		}
		return nil
	}))
	blob := resolve(t, src).Blobs[0]
	for offset := range int64(3) {
		got, err := sourcetest.Read(t.Context(), src, blob, offset, 10)
		require.NoError(t, err)
		assert.Equal(t, weights[offset:offset+10], got)
	}
}

func TestTheHubsOwnWordsAreQuoted(t *testing.T) {
	for _, c := range []struct {
		status      int
		code, words string
		reason      fault.Reason
	}{
		{http.StatusForbidden, "GatedRepo", "your request awaits review", fault.AccessDenied},
		{http.StatusForbidden, "", "the storage quota is used up", fault.AccessDenied},
		{http.StatusUnauthorized, "", "the token has expired", fault.AccessDenied},
		{http.StatusBadRequest, "", "the revision is malformed", fault.InvalidSpec},
		{http.StatusInternalServerError, "", "the database is down", fault.SourceUnavailable},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("X-Error-Code", c.code)
			w.Header().Set("X-Error-Message", fmt.Sprintf("%s (hf_secret)", c.words))
			w.WriteHeader(c.status)
		}))
		secret := source.Secret{"HF_ENDPOINT": []byte(server.URL), "HF_TOKEN": []byte("hf_secret")}
		_, err := open(t, "hf://org/repo", secret).Resolve(t.Context(), sourcetest.KeepAll)
		server.Close()
		require.Equal(t, c.reason, fault.ReasonOf(err), "%v", err)
		assert.ErrorContains(t, err, c.words)
		assert.NotContains(t, err.Error(), "hf_secret")
	}
}
