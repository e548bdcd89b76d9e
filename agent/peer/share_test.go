package peer_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/test/hub"
	"github.com/jobcache/jobcache/test/registry"
	"github.com/jobcache/jobcache/test/swarm"
)

func TestNodesShareOneDownloadAsItArrives(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(1, pipeline.Stripes*piece)
	entry := w.file(data)
	gate := w.origin.Hold("item", 2*mib)
	var nodes []*node
	var fetches []*fetching
	for range 4 {
		nodes = append(nodes, w.node())
		fetches = append(fetches, nodes[len(nodes)-1].join(entry))
	}
	w.until("the last node to get bytes, though no piece is whole", func() bool { return nodes[3].fromPeers() > 0 })

	gate.Release()
	for i, n := range nodes {
		w.requireFile(fetches[i].wait(), data)
		snapshot, _ := n.Store.Snapshot(entry.Key)
		assert.Equal(t, i > 0, snapshot.FromPeers)
		assert.Equal(t, min(i, 1)*len(data), n.fromPeers())
	}
	for _, n := range nodes {
		assert.LessOrEqual(t, n.bytes("sent_peer")&^1023, len(data)+piece)
	}
	assert.Equal(t, len(data), w.fromOrigin())
	assert.Equal(t, len(data), nodes[0].bytes("read_external origin")&^1023)
}

func TestSizesAroundAPiece(t *testing.T) {
	w := newWorld(t, calm)
	first, second := w.node(), w.node()
	for _, size := range []int{0, 1, piece, piece + 1, 2*piece + 1} {
		data := noise(2, size)
		entry := w.file(data)
		first.get(entry)
		w.origin.Put("item", []byte("overwritten"))
		w.origin.ResetCounts()
		w.requireFile(second.get(entry), data)
		assert.Zero(t, w.origin.Sent("").Requests, "size %d", size)
	}
}

func TestArchiveUnpacksAsItArrivesAndStaysForPeers(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"early": []byte("first"), "large": noise(3, 3*piece), "late": []byte("last")}
	packed := w.tar(members, "early", "large", "late")
	// This origin has no ranges, and stops after its first piece and a half.
	release := make(chan struct{})
	plain := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("ETag", `"one"`)
		out.Header().Set("Content-Length", fmt.Sprint(len(packed)))
		_, _ = out.Write(packed[:piece+piece/2])
		select {
		case <-release:
			_, _ = out.Write(packed[piece+piece/2:])
		case <-r.Context().Done():
		}
	}))
	t.Cleanup(plain.Close)
	entry := w.pin(content.Entry{Kind: content.Archive}, plain.URL+"/env.tar", nil)
	first, second := w.node(), w.node()
	fetches := []*fetching{first.join(entry), second.join(entry)}
	w.until("the second node to unpack a member", func() bool {
		found, _ := filepath.Glob(second.options.Dir + "/*/staging/*/data/large")
		return len(found) > 0
	})
	close(release)
	for _, f := range fetches {
		w.requireTree(f.wait(), members)
	}

	plain.Close()
	first.stop()
	second.restart(entry)
	w.until("the packed bytes to be found", func() bool { snapshot, _ := second.Store.Snapshot(entry.Key); return snapshot.PackedBytes > 0 })
	w.requireTree(w.node().get(entry), members)
}

func TestHolderWithoutPackedBytesIsPassedOver(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"a": noise(4, mib)}
	entry := w.archive(w.tar(members, "a"))
	holder := w.node(func(o *swarm.Options) { o.Capacity = 5 * mib })
	path := holder.get(entry)
	holder.get(w.pin(content.Entry{Kind: content.File}, w.origin.Put("other", noise(5, 3*mib+mib/2)), nil))
	w.requireTree(path, members)

	w.origin.ResetCounts()
	w.requireTree(w.node().get(entry), members)
	assert.GreaterOrEqual(t, w.fromOrigin(), mib)
}

func TestDirectoryAndItsListingComeFromPeers(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"empty": {}, "a b/100%?&=#.txt": []byte("odd name"), "model.bin": noise(6, 2*piece+5)}
	for i := range 300 {
		members[fmt.Sprintf("part/%d/%d.json", i%7, i)] = noise(byte(i), i)
	}
	source := hub.Start(t, hub.Options{})
	source.Commit("owner/model", "main", members)
	entry := w.pin(content.Entry{Kind: content.Directory}, "hf://owner/model", source.Secret(""))
	nodes := []*node{w.node(), w.node(), w.node()}
	for _, f := range []*fetching{nodes[0].join(entry), nodes[1].join(entry), nodes[2].join(entry)} {
		w.requireTree(f.wait(), members)
	}
	assert.Zero(t, nodes[1].bytes("read_external origin")+nodes[2].bytes("read_external origin"))

	// The broker has lost the listing, and two holders have a wrong one.
	w.broker.Refuse(entry.Key, fault.New(fault.SourceChanged, "the directory no longer holds those files"))
	for _, n := range nodes[:2] {
		w.overwrite(filepath.Join(n.get(entry), "../meta/listing.zst"), flip(100))
	}
	nodes[2].restart(entry)
	w.requireTree(w.node().get(entry), members)
}

func TestLayersComeFromPeersButNeverCostTheirRoom(t *testing.T) {
	w := newWorld(t, calm)
	server := registry.Start(t, registry.Options{Anonymous: true, PlainHTTP: true})
	members := files{}
	var layers []ocispec.Descriptor
	for i := range 24 {
		name := fmt.Sprintf("dir%d/file", i)
		members[name] = noise(byte(i), mib/2)
		layers = append(layers, server.PushLayer(t, "model", ocispec.MediaTypeImageLayer, w.tar(members, name),
			map[string]string{ocispec.AnnotationTitle: filepath.Dir(name), "io.deis.oras.content.unpack": "true"}))
	}
	server.PushManifest(t, "model", "v1", layers...)
	entry := w.pin(content.Entry{Kind: content.Directory}, "oci://"+server.Address+"/model:v1", server.Anonymous())
	w.node().get(entry)

	// The unpacker reserves 1 MiB for each layer. That and all of the packed bytes do not fit.
	w.broker.Refuse(entry.Key, fault.New(fault.SecretNotFound, "there is no Secret"))
	tight := w.node(func(o *swarm.Options) { o.Capacity = 31 * mib })
	w.requireTree(tight.get(entry), members)
	snapshot, _ := tight.Store.Snapshot(entry.Key)
	assert.Less(t, snapshot.PackedBytes, entry.Size)
}

func TestSourceWithNoVersionOrSize(t *testing.T) {
	w := newWorld(t, hasty)
	var data atomic.Pointer[[]byte]
	publish := func(seed byte) []byte {
		data.Store(new(noise(seed, 2*piece+int(seed))))
		return *data.Load()
	}
	first := publish(7)
	plain := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) {
		_, _ = io.Copy(out, bytes.NewReader(*data.Load()))
	}))
	t.Cleanup(plain.Close)
	entry := w.pin(content.Entry{Kind: content.File}, plain.URL+"/table", nil)
	require.EqualValues(t, content.UnknownSize, entry.Size)
	patient := func(o *swarm.Options) { o.Timeouts = calm }
	holder, second := w.node(), w.node(patient)
	holder.get(entry)

	later := publish(8)
	path := second.get(entry)
	w.requireFile(path, first)

	// Half of one copy is never joined to half of another.
	require.NoError(t, os.Remove(path))
	w.overwrite(holder.get(entry), flip(piece+1))
	w.requireFile(w.node(patient).get(entry), later)
}

func TestPiecesComeOverManyConnectionsFromEachHolder(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(30, 12*piece)
	entry := w.file(data)
	holders := []*node{w.node(), w.node()}
	for _, holder := range holders {
		holder.get(entry)
	}
	for _, holder := range holders {
		holder.accepted.Store(0)
		holder.pause.Store(int64(time.Millisecond))
	}
	w.requireFile(w.node().get(entry), data)
	for _, holder := range holders {
		assert.GreaterOrEqual(t, holder.accepted.Load(), int64(4), "it sends 6 pieces")
	}
}
