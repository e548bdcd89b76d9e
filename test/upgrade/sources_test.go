//go:build upgrade

package upgrade

import (
	"archive/tar"
	"bytes"
	"crypto/md5"
	"crypto/sha256"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	fileSize = 256 << 10
	// onDemandPrefix begins the name of each item that is read on demand.
	onDemandPrefix = "paged"
)

// sources are the servers that items come from.
type sources struct {
	*cluster
	public, private, unversioned *origin.Server
	s3                           *s3server.Server
	hub                          *hub.Hub
	random                       *rand.ChaCha8
}

func startSources(c *cluster) *sources {
	s := &sources{
		cluster: c, public: c.Origin(c.t), private: c.Origin(c.t), unversioned: c.Origin(c.t), random: rand.NewChaCha8([32]byte{}),
		s3: s3server.Start(c.t, s3server.Options{Host: sandbox.Address}), hub: hub.Start(c.t, hub.Options{Host: sandbox.Address}),
	}
	s.private.RequireToken("secret")
	s.unversioned.SetValidators(false)
	s.s3.MakeBucket(c.t, "private")
	s.s3.MakeBucket(c.t, "public", "s3:GetObject", "s3:ListBucket", "s3:GetBucketLocation")
	for name, data := range map[string]map[string][]byte{
		"token": {"token": []byte("secret")}, "s3-private": s.s3.Secret(), "s3-public": s.s3.Anonymous(), "hub": s.hub.Secret(""),
	} {
		c.Create(c.t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: c.ns, Name: name}, Data: data})
	}
	return s
}

func (s *sources) resetCounts() {
	s.public.ResetCounts()
	s.private.ResetCounts()
	s.unversioned.ResetCounts()
}

func (s *sources) sentBytes() int64 {
	return s.public.Sent("").Bytes + s.private.Sent("").Bytes + s.unversioned.Sent("").Bytes
}

// jobCache is a JobCache, and what its sources have now.
type jobCache struct {
	*sources
	object *v1alpha1.JobCache
	// files has each file's bytes, by its path in the volume.
	files map[string][]byte
	// publishers each put a new version of an item at its source.
	publishers []func()
}

// jobCache publishes an item of each kind whose key or files an upgrade could get wrong. The caller creates the object.
func (s *sources) jobCache(name string) *jobCache {
	j := &jobCache{sources: s, files: map[string][]byte{}}
	j.object = &v1alpha1.JobCache{ObjectMeta: metav1.ObjectMeta{Namespace: s.ns, Name: name}}
	for _, access := range []string{"public", "private"} {
		server, secret := s.public, ""
		if access == "private" {
			server, secret = s.private, "token"
		}
		for _, fixed := range []bool{false, true} {
			suffix := "-" + access
			if fixed {
				suffix += "-sha256"
			}
			j.addFile(j.overHTTP("file"+suffix, server, secret, fixed, j.newFile))
			j.object.Spec.Archives = append(j.object.Spec.Archives,
				v1alpha1.Archive{Item: j.overHTTP("archive"+suffix, server, secret, fixed, j.newTar)})
		}
		j.addFile(j.overHTTP(onDemandPrefix+"-"+access, server, secret, false, j.newFile))
		j.addFile(j.s3Directory("directory-"+access, access))
		j.addFile(j.s3Directory(onDemandPrefix+"-directory-"+access, access))
	}
	signed := j.overHTTP("signed", s.public, "", false, j.newFile)
	signed.URI += "?signature=private"
	j.addFile(signed)
	j.publish(func() { s.hub.Commit("team/"+name, "main", j.newDirectory("model")) })
	j.addFile(item("model", "hf://team/"+name, "hub"))
	return j
}

// addUnversioned adds an item that each job fetches for itself.
func (j *jobCache) addUnversioned() {
	j.addFile(j.overHTTP("unversioned", j.unversioned, "", false, j.newFile))
}

func item(name, uri, secret string) v1alpha1.Item {
	it := v1alpha1.Item{Name: name, URI: uri}
	if secret != "" {
		it.SecretRef = &v1alpha1.SecretReference{Name: secret}
	}
	return it
}

func (j *jobCache) addFile(it v1alpha1.Item) {
	file := v1alpha1.File{Item: it}
	if strings.HasPrefix(it.Name, onDemandPrefix) {
		file.FetchPolicy = v1alpha1.OnDemand
	}
	j.object.Spec.Files = append(j.object.Spec.Files, file)
}

// overHTTP serves what build returns. If the item is fixed by its sha256, it never changes.
func (j *jobCache) overHTTP(name string, server *origin.Server, secret string, fixed bool, build func(string) []byte) v1alpha1.Item {
	at := path.Join(j.object.Name, name)
	it := item(name, server.URL(at), secret)
	if fixed {
		data := build(name)
		server.Put(at, data)
		it.SHA256 = fmt.Sprintf("%x", sha256.Sum256(data))
	} else {
		j.publish(func() { server.Put(at, build(name)) })
	}
	return it
}

func (j *jobCache) s3Directory(name, bucket string) v1alpha1.Item {
	prefix := path.Join(j.object.Name, name) + "/"
	j.publish(func() {
		for file, data := range j.newDirectory(name) {
			j.s3.Put(j.t, bucket, prefix+file, data)
		}
	})
	return item(name, "s3://"+bucket+"/"+prefix, "s3-"+bucket)
}

func (j *jobCache) publish(publisher func()) {
	publisher()
	j.publishers = append(j.publishers, publisher)
}

// change gives a new version to each item that can have one.
func (j *jobCache) change() {
	for _, publisher := range j.publishers {
		publisher()
	}
}

func (j *jobCache) newFile(name string) []byte {
	data := make([]byte, fileSize)
	_, _ = j.random.Read(data)
	j.files[name] = data
	return data
}

func (j *jobCache) newDirectory(name string) map[string][]byte {
	return map[string][]byte{"a": j.newFile(name + "/a"), "lib/b": j.newFile(name + "/lib/b")}
}

func (j *jobCache) newTar(name string) []byte {
	tree := fstest.MapFS{}
	for file, data := range j.newDirectory(name) {
		tree[file] = &fstest.MapFile{Data: data, Mode: 0o644}
	}
	var packed bytes.Buffer
	writer := tar.NewWriter(&packed)
	require.NoError(j.t, writer.AddFS(tree))
	require.NoError(j.t, writer.Close())
	return packed.Bytes()
}

// contents is what printContents prints in a pod that has the current versions.
func (j *jobCache) contents() string {
	var lines strings.Builder
	for _, name := range slices.Sorted(maps.Keys(j.files)) {
		fmt.Fprintf(&lines, "%x  %s\n", md5.Sum(j.files[name]), name)
	}
	return lines.String()
}

func withoutOnDemand(contents string) string {
	lines := slices.Collect(strings.Lines(contents))
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, onDemandPrefix) }), "")
}
