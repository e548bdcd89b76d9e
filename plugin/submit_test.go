package plugin_test

import (
	"crypto/sha256"
	"fmt"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/s3server"
)

// folder writes files, and returns a function that gives their paths.
func folder(t *testing.T, files map[string]string) func(name string) string {
	dir := t.TempDir()
	for name, data := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(data), 0o600))
	}
	return func(name string) string { return filepath.Join(dir, name) }
}

func (u *user) jobCache(name string) *v1alpha1.JobCache {
	jc := &v1alpha1.JobCache{ObjectMeta: u.named(name)}
	u.reload(jc)
	return jc
}

// served reads a JobCache's files as a node would. It returns their bytes by path, and what each item is pinned to.
func (u *user) served(name string, secret source.Secret) (data map[string]string, pins map[string]source.Resolution) {
	network, err := source.NewNetwork(source.Policy{Allow: []string{"127.0.0.1"}})
	require.NoError(u, err)
	data, pins = map[string]string{}, map[string]source.Resolution{}
	for _, file := range u.jobCache(name).Spec.Files {
		uri, _, err := source.ParseURI(file.URI, "")
		require.NoError(u, err)
		from, err := schemes.New(source.Config{URI: uri, Secret: secret, Network: network})
		require.NoError(u, err)
		item := source.DefaultName(uri)
		pins[item], err = sourcetest.Resolve(u.Context(), from, sourcetest.KeepAll)
		require.NoError(u, err)
		for _, blob := range pins[item].Blobs {
			bytes, err := sourcetest.Read(u.Context(), from, blob, 0, -1)
			require.NoError(u, err)
			data[path.Join(item, blob.Path)] = string(bytes)
			if !pins[item].Directory {
				assert.Equal(u, fmt.Sprintf("%x", sha256.Sum256(bytes)), file.SHA256)
			}
		}
		require.NoError(u, from.Close())
	}
	return data, pins
}

// stagesOnce submits files and a folder several times, and checks that each is uploaded once. lose deletes a path from
// the staging area.
func stagesOnce(u *user, secret source.Secret, large int, lose func(path string), flags ...string) {
	want := map[string]string{"mapper.py": "one", "50% off?.txt": "odd", "empty": "", "large": strings.Repeat("0123456789", large/10), "lib/a": "a", "lib/deep/b #c": "b"}
	local := folder(u.T, want)
	require.NoError(u, os.Symlink("../mapper.py", local("lib/link")))
	want["lib/link"] = "one"
	args := slices.Concat([]string{"submit", "wc"}, flags, []string{"-files", strings.Join([]string{local("mapper.py"), local("50% off?.txt"), local("empty"), local("large"), local("lib")}, ",")})

	first := u.run(args...)
	assert.Equal(u, "jobcache.jobcache.dev/wc created\n", first.out.String())
	assert.Contains(u, first.errOut.String(), "lib: uploaded 5 B in 3 files")
	got, pins := u.served("wc", secret)
	require.Equal(u, want, got)

	again := u.run(args...)
	assert.Equal(u, "jobcache.jobcache.dev/wc unchanged\n", again.out.String())
	assert.NotContains(u, again.errOut.String(), "uploaded")
	_, later := u.served("wc", secret)
	assert.Equal(u, pins, later, "the same versions, so no node fetches again")

	lib, err := url.Parse(u.jobCache("wc").Spec.Files[4].URI)
	require.NoError(u, err)
	lose(lib.Path + "a")
	require.NoError(u, os.WriteFile(local("empty"), []byte("full"), 0o600))
	want["empty"] = "full"
	edited := u.run(args...)
	assert.Equal(u, "jobcache.jobcache.dev/wc configured\n", edited.out.String())
	assert.Equal(u, "mapper.py: already staged\n50% off?.txt: already staged\nempty: uploaded 4 B in 1 file\nlarge: already staged\nlib: uploaded 1 B in 1 file\n", edited.errOut.String())
	got, _ = u.served("wc", secret)
	assert.Equal(u, want, got)
}

func TestSubmitStagesInS3(t *testing.T) {
	t.Parallel()
	u, server := newUser(t), s3server.Start(t, s3server.Options{})
	server.MakeBucket(t, "team")
	secret := server.User(t, "team", "s3:GetObject", "s3:PutObject", "s3:ListBucket")
	elsewhere := server.Secret()
	elsewhere["AWS_ENDPOINT_URL"] = []byte("http://127.0.0.1:1")
	u.create(&corev1.Secret{ObjectMeta: u.named("s3"), Data: secret}, &corev1.Secret{ObjectMeta: u.named("elsewhere"), Data: elsewhere},
		&corev1.Secret{ObjectMeta: u.named("reader"), Data: server.User(t, "team", "s3:GetObject")})
	stagesOnce(u, secret, 17*mib, func(name string) { server.Delete(t, "team", name[1:]) }, u.editor(), "--staging", "s3://team/staging/", "--secret", "s3")
	assert.Equal(t, &v1alpha1.SecretReference{Name: "s3"}, u.jobCache("wc").Spec.Files[0].SecretRef)

	submit := func(flags ...string) error {
		return u.fails(append([]string{"submit", "other", "--files", folder(t, map[string]string{"a": "new"})("a"), "--staging", "s3a://team"}, flags...)...)
	}
	assert.ErrorContains(t, submit(), "takes --secret")
	assert.ErrorContains(t, submit("--secret", "missing"), `"missing" not found`)
	assert.ErrorContains(t, submit("--secret", "reader"), "s3:PutObject")
	assert.ErrorContains(t, submit("--secret", "elsewhere"), "--staging-endpoint")
	assert.ErrorContains(t, submit("--secret", "elsewhere", "--staging-endpoint", server.URL, "--staging", "s3://missing"), "no such bucket")
	assert.ErrorContains(t, u.fails("status", "other"), "there is no JobCache", "nothing names what was not uploaded")
	assert.NoError(t, submit("--secret", "s3=elsewhere", "--staging-endpoint", server.URL))
}

func TestSubmitStagesInHDFS(t *testing.T) {
	t.Parallel()
	u, cluster := newUser(t), hadoop.Start(t, hadoop.Options{Properties: map[string]string{"dfs.blocksize": "1048576"}})
	cluster.Mkdir(t, "/user/alice")
	cluster.Chown(t, "/user/alice", "alice")
	fs := "hdfs://" + cluster.Address("hdfs", 0)
	u.env["USER"] = "alice"
	stagesOnce(u, nil, 2*mib+10, func(name string) { cluster.Delete(t, name) }, "-fs", fs, "--staging", "/user/alice/staging")
	_, pins := u.served("wc", nil)
	assert.False(t, pins["lib"].Private)

	file := folder(t, map[string]string{"a": "secret"})("a")
	u.env["HADOOP_USER_NAME"] = "bob"
	assert.ErrorContains(t, u.fails("submit", "denied", "--files", file, "--staging", fs+"/user/alice/staging"), "that the user bob may write to")

	secret := cluster.Secret(t, "alice")
	u.create(&corev1.Secret{ObjectMeta: u.named("alice"), Data: secret})
	u.run("submit", "private", "--files", file, "--staging", fs+"/user/alice/own/staging", "--secret", "alice")
	data, pins := u.served("private", secret)
	assert.Equal(t, map[string]string{"a": "secret"}, data)
	assert.True(t, pins["a"].Private)
	u.run("submit", "private", "--files", file, "--staging", fs+"/user/alice/staging", "--secret", "alice")
	_, pins = u.served("private", secret)
	assert.True(t, pins["a"].Private, "in a staging directory that lets others in")

	u.env["HADOOP_USER_NAME"] = "alice"
	assert.ErrorContains(t, u.fails("submit", "unread", "--files", file, "--staging", fs+"/user/alice/own/staging/more"), "nobody has no permission")
	u.env["HADOOP_CONF_DIR"] = folder(t, map[string]string{"core-site.xml": string(secret["core-site.xml"]), "hdfs-site.xml": string(secret["hdfs-site.xml"])})("")
	assert.ErrorContains(t, u.fails("submit", "unread", "--files", file, "--staging", "hdfs:///user/alice/open"), "a is staged, but the nodes could not read it")
	assert.ErrorContains(t, u.fails("status", "unread"), "there is no JobCache")
}

func TestSubmitPrintsAManifestWithNoCluster(t *testing.T) {
	u := newUser(t)
	local := folder(t, map[string]string{"lib/b.jar": "", "lib/notes.txt": ""})
	out := u.run("submit", "wc", "--kubeconfig", local("missing"), "--dry-run", "-o", "yaml", "--staging", "/staging", "--secret", "s3=keys",
		"-fs", "hdfs://nn.invalid:8020", "-D", "mapred.cache.files=/dict#words", "-archives", "s3a://b/env.tgz#env",
		"-libjars", local("lib/*")+",hdfs:///jars/*", "-output", "ignored", "--image", "python", "--", "sh", "-c", "echo $(date) -files")
	assert.Contains(t, out.errOut.String(), "ignored: -output")
	documents := strings.Split(out.out.raw(), "---\n")
	require.Len(t, documents, 2)
	var jc v1alpha1.JobCache
	var job batchv1.Job
	require.NoError(t, yaml.UnmarshalStrict([]byte(documents[0]), &jc))
	require.NoError(t, yaml.UnmarshalStrict([]byte(documents[1]), &job))
	empty := fmt.Sprintf("%x", sha256.Sum256(nil))
	assert.Equal(t, v1alpha1.JobCacheSpec{
		BaseURI: "hdfs://nn.invalid:8020", WorkingDirLinks: true,
		Files: []v1alpha1.File{
			{Item: v1alpha1.Item{URI: "/dict", Name: "words"}},
			{Item: v1alpha1.Item{URI: "hdfs://nn.invalid:8020/staging/" + empty + "/b.jar", SHA256: empty, Classpath: true}},
			{Item: v1alpha1.Item{URI: "hdfs://nn.invalid:8020/jars/", Classpath: true}, Include: []string{"/*.jar", "/*.JAR"}},
		},
		Archives: []v1alpha1.Archive{{Item: v1alpha1.Item{URI: "s3a://b/env.tgz", Name: "env", SecretRef: &v1alpha1.SecretReference{Name: "keys"}}}},
	}, jc.Spec)
	assert.Equal(t, []string{"sh", "-c", "echo $$(date) -files"}, job.Spec.Template.Spec.Containers[0].Command)
	assert.Equal(t, "wc", job.Spec.Template.Labels[v1alpha1.LabelUse])
	u.create(&jc, &job)
}

func TestSubmitStagesTooManyJarsAsTheirFolder(t *testing.T) {
	u, jars := newUser(t), map[string]string{}
	for i := range 128 {
		jars[fmt.Sprintf("lib/%d.jar", i)] = ""
	}
	local := folder(t, jars)
	files := func(more ...string) []v1alpha1.File {
		args := []string{"submit", "wc", "--dry-run=server", "--staging=hdfs://127.0.0.1:1/staging", "-libjars", local("lib/*")}
		return decoded[v1alpha1.JobCache](u, append(args, more...)...).Spec.Files
	}
	assert.Len(t, files(), 128)
	folded := files("-files", uriOf("a"))
	require.Len(t, folded, 2)
	assert.True(t, folded[1].Classpath)
	assert.Regexp(t, `/staging/[0-9a-f]{64}/lib/$`, folded[1].URI)
	require.NoError(t, os.WriteFile(local("lib/notes.txt"), nil, 0o600))
	assert.Equal(t, folded, files("-files", uriOf("a")), "only the jars are staged")
}

func TestSubmitUpdatesAndStartsJobs(t *testing.T) {
	u := newUser(t)
	withJob := []string{"submit", "wc", "--files", uriOf("a"), "--image", "task"}
	assert.Equal(t, "jobcache.jobcache.dev/wc created (server dry run)\njob.batch/wc created (server dry run)\n", u.text(append(withJob, "--dry-run=server")...))
	assert.Equal(t, "jobcache.jobcache.dev/wc created\njob.batch/wc created\n", u.text(withJob...))
	assert.True(t, u.jobCache("wc").Spec.WorkingDirLinks)
	assert.Len(t, decoded[struct{ Items []any }](u, withJob...).Items, 2)
	var jobs batchv1.JobList
	require.NoError(t, u.api.List(t.Context(), &jobs, client.InNamespace(u.namespace)))
	assert.Len(t, jobs.Items, 2, "each submit starts a Job")

	u.run("prefetch", "wc")
	jc := decoded[v1alpha1.JobCache](u, "submit", "wc", "--archives", uriOf("b"))
	assert.Equal(t, u.jobCache("wc").Spec, jc.Spec)
	assert.Empty(t, jc.Spec.Files)
	assert.False(t, jc.Spec.WorkingDirLinks)
	assert.NotNil(t, jc.Spec.Prefetch, "what the command line does not speak of stays")
	assert.False(t, decoded[v1alpha1.JobCache](u, "submit", "wc", "-files", uriOf("a"), "--working-dir-links=false").Spec.WorkingDirLinks)
}

func TestSubmitRefusals(t *testing.T) {
	u := newUser(t)
	local := folder(t, map[string]string{"a": "", "dir/A": "", "loop/file": ""})
	require.NoError(t, os.Symlink(".", local("loop/self")))
	require.NoError(t, os.Mkdir(local("empty"), 0o755))
	var many []string
	for i := range 129 {
		many = append(many, fmt.Sprint(local("a"), "#", i))
	}
	const staging = "--staging=hdfs://127.0.0.1:1/staging"
	for want, args := range map[string][]string{
		"nothing to cache":               {"wc"},
		"cannot be a JobCache's name":    {"WordCount", "-files", uriOf("a")},
		"commas and no spaces":           {"wc", "-files", "a,", "b"},
		"add --image":                    {"wc", "-files", uriOf("a"), "--", "ls"},
		"add --staging":                  {"wc", "-files", local("a")},
		"does not exist on this machine": {"wc", "-files", local("missing"), staging},
		"--staging takes a directory":    {"wc", "-files", local("a"), "--staging", uriOf("")},
		"is a folder, not an archive":    {"wc", "-archives", local("dir"), staging},
		"has no files":                   {"wc", "-files", local("empty"), staging},
		"link to a folder above it":      {"wc", "-files", local("loop"), staging},
		"matches no jar":                 {"wc", "-libjars", local("dir/*"), staging},
		"ignoring case":                  {"wc", "-files", local("a") + "," + local("dir/A"), staging},
		"at most 128":                    {"wc", "-files", strings.Join(many, ","), staging},
		"the NameNode 127.0.0.1:1":       {"wc", "-files", local("a"), staging},
		"SCHEME=NAME":                    {"wc", "-files", uriOf("a"), "--secret", "ftp=x"},
		"use json or yaml":               {"wc", "-files", uriOf("a"), "-o", "wide"},
	} {
		assert.ErrorContains(t, u.fails(append([]string{"submit"}, args...)...), want)
	}
	assert.ErrorContains(t, u.fails("status", "wc"), "there is no JobCache")
}

func TestCompletion(t *testing.T) {
	u := newUser(t)
	for _, name := range []string{"wc", "words", "other"} {
		u.resolved(name, "a")
	}
	u.create(&corev1.Node{ObjectMeta: u.named("n1")})
	assert.Equal(t, "wc\nwords\n:4\n", u.text("kubectl_complete-jobcache", "status", "w"))
	assert.Equal(t, "n1\n:4\n", u.text("kubectl_complete-jobcache", "purge", "--node", ""))
}
