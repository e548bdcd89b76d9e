package peer_test

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/swarm"
)

// overwritten returns an entry that only one node has.
func (w *world) overwritten(data []byte) (content.Entry, *node) {
	entry, holder := w.file(data), w.node()
	holder.get(entry)
	w.origin.Put("item", []byte("overwritten"))
	w.origin.ResetCounts()
	return entry, holder
}

func TestOverwrittenSourceWaitsForARestartingHolder(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*node){"known to be down": (*node).stop, "still named": func(n *node) { n.die() }} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, timeouts(1))
			data := noise(11, mib)
			entry, holder := w.overwritten(data)
			end(holder)

			f := w.node().join(entry)
			w.until("the origin to refuse", func() bool { return w.origin.Sent("item").Requests > 0 })
			holder.start()
			w.requireFile(f.wait(), data)
		})
	}
}

func TestTheEndOfTheFirstPodIsNoChangeOfTheSource(t *testing.T) {
	w := newWorld(t, calm)
	entry, _ := w.overwritten([]byte("rows"))
	gone := fault.New(brokerapi.ClaimEnded, "the pod is gone")
	err := w.node(told(func(brokerapi.PeersRequest, *brokerapi.Peers) error { return gone })).begin(entry).failure()
	assert.Equal(t, fault.Internal, fault.ReasonOf(err).Public())
	assert.ErrorContains(t, err, gone.Error())
}

func TestAnArchiveThatHasChangedComesUnpackedFromAPeer(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"bin/python": noise(20, piece+9), "caf\x82": []byte("odd name"), "empty": {}}
	var archive bytes.Buffer
	packed := w.tar(members, "bin/python", "caf\x82", "empty")
	archive.Write(packed[:len(packed)-1024])
	packer := tar.NewWriter(&archive)
	for _, header := range []*tar.Header{
		{Name: "hard", Typeflag: tar.TypeLink, Linkname: "bin/python"},
		{Name: "soft", Typeflag: tar.TypeSymlink, Linkname: "bin/python"},
		{Name: "dated", ModTime: time.Unix(1e9, 0)},
		{Name: "nothing/inside/", Typeflag: tar.TypeDir},
	} {
		require.NoError(t, packer.WriteHeader(header))
	}
	require.NoError(t, packer.Close())
	members["hard"], members["soft"], members["dated"] = members["bin/python"], members["bin/python"], nil

	entry, holder := w.archive(archive.Bytes()), w.node()
	holder.get(entry)
	copies, err := filepath.Glob(holder.options.Dir + "/*/packed/*/*")
	require.NoError(t, err)
	require.NoError(t, os.Remove(copies[0]))
	w.origin.Put("item", []byte("overwritten"))

	// The third node can get it only from the second, which never had the archive.
	for range 2 {
		next := w.node()
		path := next.get(entry)
		w.requireTree(path, members)
		assert.DirExists(t, path+"/nothing/inside")
		stored, _ := next.Store.Files(entry.Key)
		rewritten, err := manifest.Write(t.Context(), t.TempDir()+"/manifest", manifest.Tree{Path: path}, entry.Kind, holder.metaDir(entry))
		require.NoError(t, err)
		assert.Equal(t, stored.ManifestDigest, rewritten, "links and times are as in the archive")
		_, err = w.broker.For(holder.Peer).Report(t.Context(), swarm.Status{Key: entry.Key})
		require.NoError(t, err)
	}
}

func (n *node) metaDir(entry content.Entry) string {
	stored, _ := n.Store.Files(entry.Key)
	return stored.MetaDir
}
