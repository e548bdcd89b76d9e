//go:build e2e

package e2e

import (
	"crypto/tls"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/cloud"
	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/registry"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

// sumFiles lists the items below the working directory, file by file, with their hashes.
const sumFiles = `find * -type f -exec sha256sum {} + | LC_ALL=C sort`

// published returns a directory with what each source publishes: file, env.tgz and dir.
func published(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	archive, _ := packedTree(t, 3)
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{
		"file":               {Data: noise(1, 3*mib)},
		"env.tgz":            {Data: archive},
		"dir/part 0.csv":     {Data: noise(2, 100_000)},
		"dir/day=1/données":  {Data: noise(3, 10)},
		"dir/day=1/_SUCCESS": {},
	}))
	return dir
}

func runProgram(t *testing.T, program string, args ...string) string {
	t.Helper()
	output, err := sandbox.Run(need.Program(t, program), args...)
	require.NoError(t, err)
	return output
}

func (w *world) secret(name string, data map[string][]byte) *v1alpha1.SecretReference {
	w.t.Helper()
	w.Create(w.t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: name}, Data: data})
	return &v1alpha1.SecretReference{Name: name}
}

func oneFile(item v1alpha1.Item) v1alpha1.JobCacheSpec {
	return v1alpha1.JobCacheSpec{Files: []v1alpha1.File{{Item: item}}}
}

// comparison is a JobCache's spec, and a directory with the same items as the sources' own clients give them.
type comparison struct {
	*world
	spec v1alpha1.JobCacheSpec
	want string
}

func (w *world) compare() *comparison { return &comparison{world: w, want: w.t.TempDir()} }

// add takes the file, the archive, and the directory if there is one, that a client fetched from base into got.
func (c *comparison) add(base, got string, secret *v1alpha1.SecretReference) {
	c.t.Helper()
	scheme, _, _ := strings.Cut(base, ":")
	c.addFile(v1alpha1.Item{URI: base + "file", Name: scheme + "-file", SecretRef: secret}, filepath.Join(got, "file"))
	if scheme != "https" && scheme != "oci" {
		c.addFile(v1alpha1.Item{URI: base + "dir/", Name: scheme + "-dir", SecretRef: secret}, filepath.Join(got, "dir"))
	}
	archive := v1alpha1.Item{URI: base + "env.tgz", Name: scheme + "-env", SecretRef: secret}
	c.spec.Archives = append(c.spec.Archives, v1alpha1.Archive{Item: archive})
	unpacked := filepath.Join(c.want, archive.Name)
	require.NoError(c.t, os.Mkdir(unpacked, 0o700))
	runProgram(c.t, "tar", "--extract", "--file", filepath.Join(got, "env.tgz"), "--directory", unpacked)
}

func (c *comparison) addFile(item v1alpha1.Item, got string) {
	c.t.Helper()
	c.spec.Files = append(c.spec.Files, v1alpha1.File{Item: item})
	runProgram(c.t, "cp", "--recursive", got, filepath.Join(c.want, item.Name))
}

func (c *comparison) check() {
	c.t.Helper()
	jc := c.jobCache("all", c.spec)
	c.waitReason(jc, v1alpha1.ConditionResolved, v1alpha1.ReasonResolved)
	want := runProgram(c.t, "sh", "-ec", `cd "$0"; `+sumFiles, c.want)
	require.Greater(c.t, strings.Count(want, "\n"), len(c.spec.Files)+len(c.spec.Archives))
	assert.Equal(c.t, want, c.run("reader", "all", "cd /jobcache; "+sumFiles, sandbox.At("n1")))
	c.checkThroughFUSE()
}

// checkThroughFUSE reads each file and directory again, as Streaming on a node that lacks them and as OnDemand.
func (c *comparison) checkThroughFUSE() {
	c.t.Helper()
	for _, policy := range []v1alpha1.FetchPolicy{v1alpha1.Streaming, v1alpha1.OnDemand} {
		var spec v1alpha1.JobCacheSpec
		var names string
		for _, file := range c.spec.Files {
			// This artifact has a packed layer.
			if file.FetchPolicy = policy; file.Name != "artifact" || policy != v1alpha1.OnDemand {
				spec.Files, names = append(spec.Files, file), names+" "+file.Name
			}
		}
		name, script := strings.ToLower(string(policy)), strings.Replace(sumFiles, " *", names, 1)
		c.jobCache(name, spec)
		mounts, got, _ := strings.Cut(c.run(name, name, countFUSE+"; cd /jobcache; "+script, sandbox.At("n2")), "\n")
		assert.Equal(c.t, runProgram(c.t, "sh", "-ec", `cd "$0"; `+script, c.want), got, policy)
		if policy == v1alpha1.OnDemand { // A Streaming item may be whole before it is mounted.
			assert.Equal(c.t, strconv.Itoa(len(spec.Files)), mounts)
		}
	}
}

// unstartedServer listens where the nodes can reach it.
func unstartedServer(t *testing.T, handler http.Handler) *httptest.Server {
	t.Helper()
	listener, err := net.Listen("tcp", sandbox.Address+":0")
	require.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}}
	t.Cleanup(server.Close)
	return server
}

// startTLS also returns the private CA that vouches for the server.
func startTLS(t *testing.T, handler http.Handler) (*httptest.Server, []byte) {
	t.Helper()
	ca, key, err := cert.GenerateSelfSignedCertKey(sandbox.Address, nil, nil)
	require.NoError(t, err)
	pair, err := tls.X509KeyPair(ca, key)
	require.NoError(t, err)
	server := unstartedServer(t, handler)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{pair}}
	server.StartTLS()
	return server, ca
}

func writeTemp(t *testing.T, data []byte) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(name, data, 0o600))
	return name
}

func TestSourcesGiveWhatTheirOwnClientsGive(t *testing.T) {
	t.Parallel()
	c, dir := newWorld(t).compare(), published(t)
	c.addHTTPS(dir)
	c.addS3(dir)
	c.addClouds(dir)
	c.addHub(dir)
	c.addRegistry(dir)
	c.check()
}

func (c *comparison) addHTTPS(dir string) {
	const token = "open-sesame"
	c.origin.PutFile("file", filepath.Join(dir, "file"))
	c.origin.PutFile("env.tgz", filepath.Join(dir, "env.tgz"))
	c.origin.RequireToken(token)
	server, ca := startTLS(c.t, c.origin)

	got := c.t.TempDir()
	runProgram(c.t, "curl", "--fail", "--noproxy", "*", "--cacert", writeTemp(c.t, ca), "--oauth2-bearer", token,
		"--output-dir", got, "--remote-name", server.URL+"/{file,env.tgz}")
	c.add(server.URL+"/", got, c.secret("https", map[string][]byte{"token": []byte(token + "\n"), "ca.crt": ca}))
}

func (c *comparison) addS3(dir string) {
	server, got := s3server.Start(c.t, s3server.Options{Host: sandbox.Address}), c.t.TempDir()
	server.MakeBucket(c.t, "data")
	server.Client(c.t, "mirror", dir, "server/data")
	server.Client(c.t, "mirror", "server/data", got)
	secret := c.secret("s3", server.Secret())
	c.add("s3://data/", got, secret)
	c.add("s3a://data/", got, secret)
}

// addClouds compares with what was uploaded.
func (c *comparison) addClouds(dir string) {
	site := cloud.NewSite(c.t, sandbox.Address)
	gcs, azurite := site.StartGCS(), site.StartAzurite()
	gcs.MakeBucket(c.t, "data", false)
	azurite.MakeContainer(c.t, "data")
	require.NoError(c.t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := os.ReadFile(filepath.Join(dir, path))
		gcs.Put(c.t, "data", path, data)
		azurite.Put(c.t, "data", path, data)
		return err
	}))
	c.add("gs://data/", dir, c.secret("gcs", gcs.Secret()))
	c.add("abfss://data@team.dfs.core.windows.net/", dir, c.secret("azure", azurite.Secret()))
}

func (c *comparison) addHub(dir string) {
	need.Program(c.t, "hf")
	model, err := hub.DownloadModel()
	if err != nil {
		need.Missing(c.t, "what test/prepare downloads: "+err.Error())
	}
	server, got := hub.Start(c.t, hub.Options{Host: sandbox.Address}), c.t.TempDir()
	server.CommitDir(c.t, hub.Model, model)
	server.CommitDir(c.t, "datasets/team/data", dir)
	server.Restrict("datasets/team/data", hub.Access{Private: true, Token: "hf_team"})
	require.NoError(c.t, hub.Download(got, server.Secret("hf_team"), "team/data", "--repo-type", "dataset"))
	secret := c.secret("hf", server.Secret("hf_team"))
	c.add("hf://datasets/team/data/", got, secret)
	c.addFile(v1alpha1.Item{URI: "hf://" + hub.Model, Name: "model", SecretRef: secret}, model)
}

func (c *comparison) addRegistry(dir string) {
	server, got := registry.Start(c.t, registry.Options{Host: sandbox.Address}), c.t.TempDir()
	server.PushDir(c.t, "team/data", "v1", dir)
	reference := server.Address + "/team/data:v1"
	runProgram(c.t, "oras", "pull", "--ca-file", writeTemp(c.t, server.CA), "--registry-config", writeTemp(c.t, server.Secret()[".dockerconfigjson"]),
		"--output", got, reference)
	secret := c.secret("oci", server.Secret())
	c.add("oci://"+reference+"/", got, secret)
	c.addFile(v1alpha1.Item{URI: "oci://" + reference, Name: "artifact", SecretRef: secret}, got)
}

// One cluster, with Kerberos, serves all cases.
func TestSourceHadoop(t *testing.T) {
	t.Parallel()
	sandbox.Connect(t)
	cluster := hadoop.Start(t, hadoop.Options{Mode: hadoop.Kerberos, Bind: sandbox.Address})

	t.Run("each scheme gives what Hadoop's client gives", func(t *testing.T) {
		t.Parallel()
		c, got := newWorld(t).compare(), filepath.Join(t.TempDir(), "got")
		cluster.Upload(t, published(t), "/data")
		cluster.Download(t, "/data", got)
		secret := c.secret("hadoop", cluster.Secret(t, "alice"))
		for _, scheme := range []string{"hdfs", "webhdfs", "swebhdfs"} {
			c.add(cluster.URI(scheme, "/data/"), got, secret)
		}
		c.check()
	})

	t.Run("a digest finds nothing for a tenant with no access", func(t *testing.T) {
		t.Parallel()
		digestNeedsAccess(t, cluster)
	})

	t.Run("a pod waits for a file to be closed", func(t *testing.T) {
		t.Parallel()
		openFileIsAwaited(t, cluster)
	})

	t.Run("a public file is shared until its chmod", func(t *testing.T) {
		t.Parallel()
		const path, read = "/app/lookup", "sha256sum </jobcache/lookup"
		data, uri, onNode := noise(4, mib), cluster.URI("hdfs", path), sandbox.At("n1")
		cluster.Put(t, path, data)
		cluster.Chown(t, path, "alice")
		tenant := func(user string) (*world, *v1alpha1.JobCache) {
			w := newWorld(t)
			spec := oneFile(v1alpha1.Item{URI: path, SecretRef: w.secret("hadoop", cluster.Secret(t, user))})
			spec.BaseURI = cluster.URI("hdfs", "/")
			return w, w.jobCache("lookup", spec)
		}
		alice, _ := tenant("alice")
		bob, bobsCache := tenant("bob")
		alice.start("early", "lookup", onNode)
		early := bob.start("early", "lookup", onNode)
		assert.Equal(t, v1alpha1.Public, alice.waitRefs("n1", uri, 2).Spec.Visibility)

		cluster.Chmod(t, path, 0o600)
		late := bob.waiting("AccessDenied", "late", "lookup", read, onNode)
		assert.Contains(t, bob.waitReason(bobsCache, v1alpha1.ConditionResolved, "AccessDenied"), "bob@EXAMPLE.COM")
		assert.Equal(t, sum(data), alice.run("late", "lookup", read, onNode))
		assert.Equal(t, sum(data), bob.Exec(t, early, read), "a running pod is never unmounted")
		bob.WaitPhase(t, late, corev1.PodPending)
	})
}
