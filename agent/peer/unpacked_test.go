package peer_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/registry"
	"github.com/jobcache/jobcache/test/swarm"
)

// losePacked deletes the node's packed copies of an entry that are larger than a MiB.
func (n *node) losePacked(entry content.Entry) {
	stored, _ := n.Store.Files(entry.Key)
	copies, err := filepath.Glob(stored.PackedDir + "/*")
	require.NoError(n.w, err)
	for _, path := range copies {
		if info, err := os.Stat(path); err == nil && info.Size() > mib {
			require.NoError(n.w, os.Remove(path))
		}
	}
}

func TestLayersThatAreGoneComeUnpacked(t *testing.T) {
	w := newWorld(t, calm)
	server := registry.Start(t, registry.Options{Anonymous: true, PlainHTTP: true})
	members := files{"small/file": []byte("1"), "large/file": noise(27, 2*mib)}
	var layers []ocispec.Descriptor
	for name := range members {
		layers = append(layers, server.PushLayer(t, "model", ocispec.MediaTypeImageLayer, w.tar(members, name),
			map[string]string{ocispec.AnnotationTitle: filepath.Dir(name), "io.deis.oras.content.unpack": "true"}))
	}
	server.PushManifest(t, "model", "v1", layers...)
	entry := w.pin(content.Entry{Kind: content.Directory}, "oci://"+server.Address+"/model:v1", server.Anonymous())
	holder, next := w.node(), w.node()
	holder.get(entry)
	holder.losePacked(entry)
	w.broker.Refuse(entry.Key, fault.New(fault.SecretNotFound, "there is no Secret"))

	w.requireTree(next.get(entry), members)
}

func TestAnArchiveThatNoLongerHasItsChecksumComesUnpackedAndSparse(t *testing.T) {
	w := newWorld(t, calm)
	w.origin.SetValidators(false)
	members := files{"a": append(make([]byte, 2*piece), noise(28, mib)...)}
	archive := w.tar(members, "a")
	entry := w.pin(content.Entry{Kind: content.Archive, SHA256: sha256Of(archive)}, w.origin.Put("item", archive), nil)
	entry.DigestKey = content.KeyOf(entry.SHA256)
	holder, next := w.node(), w.node()
	holder.get(entry)
	holder.losePacked(entry)
	w.origin.Put("item", w.tar(files{"a": noise(29, 2*piece+mib)}, "a"))

	w.requireTree(next.get(entry), members)
	assert.Less(t, next.fromPeers(), piece, "pieces of zeros are left as holes")
	stored, _ := next.Store.Files(entry.Key)
	assert.Empty(t, stored.Entry.DigestKey, "this node has not verified the sha256")
}

func TestAnArchiveWithNoVersionThatHasChangedComesUnpacked(t *testing.T) {
	w := newWorld(t, calm)
	w.origin.SetValidators(false)
	pinned, changed := files{"a": noise(32, 2*mib)}, files{"a": noise(33, 2*mib)}
	entry, holder := w.archive(w.tar(pinned, "a")), w.node()
	holder.get(entry)
	holder.losePacked(entry)
	w.origin.Put("item", w.tar(changed, "a"))
	w.requireTree(w.node().get(entry), pinned)

	// If no peer helps, the controller decides whether the job may have the new bytes.
	alone := w.node(told(func(_ brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		answer.Parents = nil
		return nil
	}))
	w.requireTree(alone.get(entry), changed)
}

func TestSignedPiecesOfAnEarlierTryMustMatchTheRecordedManifest(t *testing.T) {
	w := newWorld(t, calm)
	right, wrong := noise(34, 2*piece+9), noise(35, 2*piece+9)
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		data := right
		if r.URL.Query().Has("wrong") {
			data = wrong
			if strings.HasPrefix(r.Header.Get("Range"), fmt.Sprint("bytes=", 2*piece)) {
				<-r.Context().Done()
			}
		}
		out.Header().Set("ETag", `"the same for both"`)
		http.ServeContent(out, r, "", time.Time{}, bytes.NewReader(data))
	}))
	t.Cleanup(server.Close)
	entry := w.pin(content.Entry{Kind: content.File}, server.URL+"/table", nil)
	w.node().get(entry)
	toOrigin := told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		answer.Parents, answer.Permit = nil, w.broker.Authority.Permit(request.Key, request.PublicKey)
		return nil
	})
	liar := w.node(func(o *swarm.Options) { o.Controller = rerouted{o.Controller, server.URL + "/table?wrong"} }, toOrigin)
	liar.join(entry)

	victim := w.node(at(liar))
	interrupted := victim.begin(entry)
	w.until("a piece to be in the journal", func() bool {
		journals, _ := filepath.Glob(victim.options.Dir + "/*/*/*/scratch/journal-*")
		info, err := os.Stat(strings.Join(journals, ""))
		return err == nil && info.Size() > 64
	})
	victim.stop()
	require.Error(t, interrupted.failure())
	victim.start(toOrigin)
	w.requireFile(victim.get(entry), right)
}

// The node asked for peers while the first was still fetching, and reads from it only after that one has restarted.
func TestAHolderIsAskedAgainOnceItsManifestIsRecorded(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(30, mib)
	entry, holder := w.overwritten(data)
	holder.restart(entry)
	var answers atomic.Int64
	late := w.node(told(func(_ brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		if answers.Add(1) == 1 {
			answer.ManifestDigest = ""
		}
		return nil
	}))
	w.requireFile(late.get(entry), data)
	assert.Contains(t, late.logged(), fmt.Sprintf("%q", holder.Node), "it was left once")
}
