//go:build soak

package soak

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/md5"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/test/hadoop"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/registry"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

const mib = 1 << 20

// item is something that a source publishes, in one version after another.
type item struct {
	v1alpha1.Item
	archive, onDemand bool
	// unversioned items are fetched for each job, so a revision does not fix their bytes.
	unversioned bool
	// files has the one name "" if it is a file.
	files map[string][]byte
	// publish shows a change to one of the files in one step, and may edit the Item.
	publish func(changed string)
	// server is nil unless it is served over plain HTTP, under its name.
	server *origin.Server
	history
}

// sources are the servers, and what they publish.
type sources struct {
	t       *testing.T
	random  *rand.Rand
	items   []*item
	secrets map[string]map[string][]byte
}

func startSources(t *testing.T, c *sandbox.Cluster, random *rand.Rand) *sources {
	s := &sources{t: t, random: random, secrets: map[string]map[string][]byte{}}
	s.addHTTP(c.Origin(t), c.Origin(t))
	s.addS3(s3server.Start(t, s3server.Options{Host: sandbox.Address}))
	s.addHDFS(hadoop.Start(t, hadoop.Options{Bind: sandbox.Address}))
	s.addHub(hub.Start(t, hub.Options{Host: sandbox.Address}))
	s.addRegistry(registry.Start(t, registry.Options{Host: sandbox.Address}))
	for _, it := range s.items {
		s.change(it)
	}
	return s
}

func (s *sources) noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, s.random.Uint64()))).Read(data)
	return data
}

// add makes an item of count files of a size, or with a count of 0, of one file.
func (s *sources) add(name, uri string, count, size int, secret map[string][]byte) *item {
	it := &item{Item: v1alpha1.Item{Name: name, URI: uri}, files: map[string][]byte{}}
	if count == 0 {
		it.files[""] = s.noise(size)
	}
	for i := range count {
		it.files[path.Join([]string{"", "lib"}[i%2], fmt.Sprint("part-", i))] = s.noise(size + i)
	}
	if secret != nil {
		it.SecretRef, s.secrets[name] = &v1alpha1.SecretReference{Name: name}, secret
	}
	s.items = append(s.items, it)
	return it
}

func (s *sources) addHTTP(server, unversioned *origin.Server) {
	unversioned.SetValidators(false)
	server.SetRate(8 * mib) // so that faults find downloads under way
	serve := func(server *origin.Server, name string, count, size int, pack func(*item) []byte) *item {
		it := s.add(name, server.URL(name), count, size, nil)
		it.server, it.archive, it.publish = server, count > 0, func(string) { server.Put(name, pack(it)) }
		return it
	}
	plain := func(it *item) []byte { return it.files[""] }
	serve(server, "large", 0, 13*mib, plain)
	serve(server, "signed", 0, mib, plain).URI += "?signature=private"
	serve(server, "paged", 0, 12*mib, plain).onDemand = true
	serve(unversioned, "unversioned", 0, 5*mib, plain).unversioned = true
	serve(server, "summed", 0, 9*mib, func(it *item) []byte {
		it.SHA256 = fmt.Sprintf("%x", sha256.Sum256(plain(it)))
		return plain(it)
	})
	serve(server, "tgz", 100, 64<<10, func(it *item) []byte {
		var packed bytes.Buffer
		compressed := gzip.NewWriter(&packed)
		s.pack(tar.NewWriter(compressed), it)
		require.NoError(s.t, compressed.Close())
		return packed.Bytes()
	})
	serve(server, "zip", 100, 16<<10, func(it *item) []byte {
		var packed bytes.Buffer
		s.pack(zip.NewWriter(&packed), it)
		return packed.Bytes()
	})
}

type archiveWriter interface {
	AddFS(fs.FS) error
	Close() error
}

func (s *sources) pack(into archiveWriter, it *item) {
	require.NoError(s.t, into.AddFS(it.tree()))
	require.NoError(s.t, into.Close())
}

func (s *sources) addS3(server *s3server.Server) {
	server.MakeBucket(s.t, "soak")
	for _, name := range []string{"s3", "s3-paged"} {
		it := s.add(name, "s3://soak/"+name+"/", 8, mib, server.Secret())
		it.onDemand = name == "s3-paged"
		it.publish = func(changed string) { server.Put(s.t, "soak", name+"/"+changed, it.files[changed]) }
		for file := range it.files {
			it.publish(file)
		}
	}
}

// HDFS shows a file while it is written, so each version has a path of its own, and comes by an edit of the spec.
func (s *sources) addHDFS(cluster *hadoop.Cluster) {
	it := s.add("hdfs", "", 0, 9*mib, nil)
	it.publish = func(string) {
		name := fmt.Sprint("/soak/", s.random.Uint64())
		cluster.Put(s.t, name, it.files[""])
		it.URI = cluster.URI("hdfs", name)
	}
}

func (s *sources) addHub(server *hub.Hub) {
	it := s.add("hf", "hf://team/model", 4, mib, server.Secret(""))
	it.publish = func(string) { server.Commit("team/model", "main", maps.Clone(it.files)) }
}

func (s *sources) addRegistry(server *registry.Registry) {
	it := s.add("oci", "oci://"+server.Address+"/team/model:latest", 6, mib/2, server.Secret())
	it.publish = func(string) {
		dir := s.t.TempDir()
		require.NoError(s.t, os.CopyFS(dir, it.tree()))
		server.PushDir(s.t, "team/model", "latest", dir)
	}
}

// change publishes a new version, often of the same size. The caller settles it once the JobCaches have any edit.
func (s *sources) change(it *item) {
	names := slices.Sorted(maps.Keys(it.files))
	changed := names[s.random.IntN(len(names))]
	it.files[changed] = s.noise(len(it.files[changed]) + s.random.IntN(2))
	it.announce(it.digest())
	it.publish(changed)
}

func (it *item) tree() fs.FS {
	tree := fstest.MapFS{}
	for name, data := range it.files {
		tree[name] = &fstest.MapFile{Data: data, Mode: 0o644}
	}
	return tree
}

// digest is what the pods' script prints for the item.
func (it *item) digest() string {
	lines := md5.New()
	for _, name := range slices.Sorted(maps.Keys(it.files)) {
		_, _ = fmt.Fprintf(lines, "%x  %s\n", md5.Sum(it.files[name]), path.Join(it.Name, name))
	}
	return fmt.Sprintf("%x", lines.Sum(nil))
}
