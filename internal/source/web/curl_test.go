package web

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/need"
)

// splitSize is large enough to be fetched in ranges.
const splitSize = 9<<20 + 1

// checkAsController resolves an item as the controller does.
func checkAsController(t *testing.T, raw string, previous *content.Blob) (source.Resolution, error) {
	t.Helper()
	uri, _, err := source.ParseURI(raw, "")
	require.NoError(t, err)
	network, err := source.NewNetwork(source.Policy{})
	require.NoError(t, err)
	src, err := New(source.Config{URI: uri, Network: network, Expected: weights, Previous: previous, ConfirmSize: true})
	if err != nil {
		return source.Resolution{}, err
	}
	defer src.Close()
	return src.Resolve(t.Context(), nil)
}

// getAsProduct checks a URL, and then downloads it as a node does.
func getAsProduct(t *testing.T, url string) ([]byte, error) {
	t.Helper()
	resolved, err := checkAsController(t, url, nil)
	if err != nil {
		return nil, err
	}
	return downloadAnew(t, url, weights, resolved.Blobs[0])
}

// requireAgreement reports whether both got the file. The other way to agree is that both fail.
func requireAgreement(t *testing.T, url string, data []byte) bool {
	t.Helper()
	// --cookie turns cookies on. Unlike us, curl takes a space in a URL only if it is escaped.
	// It has an address of its own, so that a server's limit on connections counts it apart from us.
	theirs, theirErr := exec.CommandContext(t.Context(), need.Program(t, "curl"), "--disable", "--noproxy", "*",
		"--interface", "127.0.0.2", "--silent", "--fail", "--location", "--cookie", "", strings.ReplaceAll(url, " ", "%20")).Output()
	ours, ourErr := getAsProduct(t, url)
	if theirErr != nil {
		require.Error(t, ourErr, "curl failed with %v", theirErr)
		return false
	}
	require.NoError(t, ourErr)
	require.True(t, bytes.Equal(data, theirs), "curl got %d bytes that are not the file's %d", len(theirs), len(data))
	require.True(t, bytes.Equal(theirs, ours), "we got %d bytes that are not curl's %d", len(ours), len(theirs))
	return true
}

// serveWith returns the URL of data behind quirks, of which the first is nearest to the file.
func serveWith(t *testing.T, data []byte, quirks ...quirk) string {
	handler := serveBytes(data, nginxTag(len(data)))
	for _, q := range quirks {
		handler = q.wrap(t, handler)
	}
	return serve(t, handler) + "/weights.bin"
}

// quirkKinds are in the order in which they wrap a server.
func quirkKinds() [][]quirk {
	dislikes := dislikeQuirks()
	slices.SortFunc(dislikes, func(a, b quirk) int { return strings.Compare(a.name, b.name) })
	return [][]quirk{labelQuirks, rangeQuirks, framingQuirks, dislikes, connectionQuirks, redirectQuirks}
}

// subtests run more at a time than t.Parallel would on a small machine, as they mostly wait.
type subtests struct {
	t     *testing.T
	group errgroup.Group
}

func together(t *testing.T) *subtests {
	s := &subtests{t: t}
	s.group.SetLimit(4)
	return s
}

func (s *subtests) Go(name string, test func(*testing.T)) {
	s.group.Go(func() error {
		s.t.Run(name, test)
		return nil
	})
}

func (s *subtests) Wait() { _ = s.group.Wait() }

func TestWeGetWhatCurlGetsWithEachQuirk(t *testing.T) {
	t.Parallel()
	data, run := noise(1, splitSize), together(t)
	defer run.Wait()
	for _, q := range slices.Concat(quirkKinds()...) {
		run.Go(q.name, func(t *testing.T) {
			for _, size := range []int{0, 5000, splitSize} {
				require.True(t, requireAgreement(t, serveWith(t, data[:size], q), data[:size]), "%d bytes", size)
			}
		})
	}
	for _, q := range fatalQuirks {
		run.Go(q.name, func(t *testing.T) { require.False(t, requireAgreement(t, serveWith(t, data[:9], q), data[:9])) })
	}
}

func TestWeGetWhatCurlGetsWithQuirksCombined(t *testing.T) {
	t.Parallel()
	data, kinds, run := noise(2, splitSize), quirkKinds(), together(t)
	defer run.Wait()
	for seed := range uint64(120) {
		run.Go(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			size := []int{0, 1, 2, 5000, 5000, splitSize}[random.IntN(6)]
			var quirks []quirk
			for _, kind := range kinds {
				if q := kind[random.IntN(len(kind))]; random.IntN(3) > 0 {
					quirks = append(quirks, q)
					t.Log(q.name)
				}
			}
			require.True(t, requireAgreement(t, serveWith(t, data[:size], quirks...), data[:size]), "%d bytes", size)
		})
	}
}

func TestWeReadAURLAsCurlDoes(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); r.URL.Path != "/a b/é.bin" || user != "me" || password != "p:@ss" {
			w.WriteHeader(http.StatusNotFound)
			return
		}
		serveText(w, r)
	})
	port := server[strings.LastIndex(server, ":"):]
	for _, url := range []string{
		"http://me:p:%40ss@127.0.0.1" + port + "/a b/é.bin",
		"HTTP://me:p%3A%40ss@LOCALHOST" + port + "/a%20b/%C3%A9.bin#name",
		"http://me:p:%40ss@127.0.0.1" + port + "/x/../a b/./é.bin",
	} {
		require.True(t, requireAgreement(t, url, []byte(text)), url)
	}
}
