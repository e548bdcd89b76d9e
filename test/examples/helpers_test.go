//go:build examples

// Package examples runs each directory of examples/ on the sandbox with its real program, and checks the
// chart's dashboard and alerts against a real Prometheus. Only addresses and images are changed in what it runs.
package examples

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/sandbox"
)

// image is hack/example-data's, which stands in for each that an example names.
const image = "examples:local"

var installed sync.Once

// user has a namespace, on a cluster that has jobcache.
type user struct {
	*sandbox.Cluster
	t  *testing.T
	ns string
}

func newUser(t *testing.T, namespaceLabels ...map[string]string) *user {
	t.Helper()
	c := sandbox.Connect(t, v1alpha1.AddToScheme)
	installed.Do(func() { c.Install(t, sandbox.Values{"agent": sandbox.Values{"metricsByNamespace": true}}) })
	return &user{Cluster: c, t: t, ns: c.Namespace(t, namespaceLabels...)}
}

func (u *user) kubectl(args ...string) string {
	u.t.Helper()
	return u.Kubectl(u.t, append([]string{"--namespace", u.ns}, args...)...)
}

// input returns the path of something that hack/example-data has made.
func input(t *testing.T, name string) string {
	t.Helper()
	dir := os.Getenv("EXAMPLE_DATA")
	if dir == "" {
		need.Missing(t, "EXAMPLE_DATA, which `make test-examples` sets")
	}
	return filepath.Join(dir, name)
}

// loadImage gives the image to today's nodes only. With `hack/sandbox load`, each node that a later test boots would unpack it.
func (u *user) loadImage() {
	u.t.Helper()
	for _, node := range u.Nodes(u.t) {
		u.OnNode(u.t, node, `version=$(stat -c %Y "$1"); [[ ! -e /var/lib/examples-$version ]] || exit 0
			ctr --namespace k8s.io images import "$1"; touch "/var/lib/examples-$version"`, input(u.t, "image.tar"))
	}
}

// checkOut returns a copy of an example, with each key of replacements changed to its value.
func (u *user) checkOut(example string, replacements map[string]string) string {
	u.t.Helper()
	u.loadImage()
	dir := u.t.TempDir()
	require.NoError(u.t, os.CopyFS(dir, os.DirFS(sandbox.RepositoryPath("examples/"+example))))
	files, err := filepath.Glob(dir + "/*")
	require.NoError(u.t, err)
	for from, to := range replacements {
		found := false
		for _, file := range files {
			text := read(u.t, file)
			found = found || strings.Contains(text, from)
			require.NoError(u.t, os.WriteFile(file, []byte(strings.ReplaceAll(text, from, to)), 0o600))
		}
		require.True(u.t, found, "the example no longer has %q", from)
	}
	return dir
}

var outputBlock = regexp.MustCompile("\n\n```\n([^`]+)```")

// promised returns the lines of output that an example's README shows.
func promised(t *testing.T, dir string) []string {
	t.Helper()
	block := outputBlock.FindStringSubmatch(read(t, dir+"/README.md"))
	require.NotNil(t, block, "the README shows no output")
	return lines(block[1])
}

func lines(text string) []string { return strings.Split(strings.TrimSpace(text), "\n") }

func read(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(name)
	require.NoError(t, err)
	return string(data)
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	output, err := sandbox.Run(program, args...)
	require.NoError(t, err)
	return output
}
