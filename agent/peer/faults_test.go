package peer_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/manifest"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/peercert"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/test/swarm"
)

// meddling is a controller whose answers about peers can be changed.
type meddling struct {
	swarm.Controller
	change func(brokerapi.PeersRequest, *brokerapi.Peers) error
}

func (m meddling) Peers(ctx context.Context, request brokerapi.PeersRequest) (brokerapi.Peers, error) {
	answer, err := m.Controller.Peers(ctx, request)
	return answer, errors.Join(err, m.change(request, &answer))
}

func told(change func(brokerapi.PeersRequest, *brokerapi.Peers) error) func(*swarm.Options) {
	return func(o *swarm.Options) { o.Controller = meddling{o.Controller, change} }
}

// startingAt makes a node's first choice these parents.
func startingAt(parent func() pipeline.Parent) func(*swarm.Options) {
	return told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		if request.Ticket == 0 {
			answer.Parents = slices.Repeat([]pipeline.Parent{parent()}, pipeline.Stripes)
		}
		return nil
	})
}

func at(n *node) func(*swarm.Options) {
	return startingAt(func() pipeline.Parent { return pipeline.Parent{Peer: n.Peer} })
}

func withCalm(o *swarm.Options) { o.Timeouts = calm }

func TestFailingPeerIsLeft(t *testing.T) {
	t.Parallel()
	data := noise(1, 3*piece)
	for name, fail := range map[string]func(bad *node, path string){
		"dead":     func(bad *node, _ string) { bad.die() },
		"silent":   func(bad *node, _ string) { bad.allowance.Store(0) },
		"stalled":  func(bad *node, _ string) { bad.allowance.Store(piece) },
		"slow":     func(bad *node, _ string) { bad.pause.Store(int64(100 * time.Millisecond)) },
		"evicting": func(bad *node, path string) { require.NoError(bad.w, os.RemoveAll(filepath.Dir(path))) },
		"cut short": func(bad *node, path string) {
			bad.w.overwrite(path, func(data []byte) []byte { return data[:piece+9] })
		},
		"damaged":     func(bad *node, path string) { bad.w.overwrite(path, flip(2*piece+9)) },
		"an impostor": func(bad *node, _ string) { bad.Node = "another" },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, hasty)
			entry := w.file(data)
			bad := w.node()
			fail(bad, bad.get(entry))
			w.origin.ResetCounts()
			only := told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
				if len(request.Avoid) > 0 {
					answer.Parents = nil
				}
				return nil
			})
			w.requireFile(w.node(at(bad), only).get(entry), data)
			assert.Positive(t, w.fromOrigin())
		})
	}
}

func TestDamageIsMendedByAnotherPeerAndNotPassedOn(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"a": noise(2, 2*piece+mib)}
	entry := w.archive(w.tar(members, "a"))
	bad, good := w.node(), w.node()
	bad.get(entry)
	good.get(entry)
	spools, err := filepath.Glob(bad.options.Dir + "/*/packed/*/*")
	require.NoError(t, err)
	w.overwrite(spools[0], flip(10)) // in the tar's first header
	w.origin.Down()

	bad.pause.Store(int64(5 * time.Millisecond))
	relay := w.node(at(bad))
	relaying := relay.join(entry)
	last := w.node(at(relay), told(func(request brokerapi.PeersRequest, _ *brokerapi.Peers) error {
		assert.Empty(t, request.Avoid, "the relay is not to blame")
		return nil
	}))
	w.requireTree(last.get(entry), members)
	w.requireTree(relaying.wait(), members)
}

func TestFirstNodeDiesHalfWay(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(3, 3*piece)
	entry := w.file(data)
	// Of three pieces, two are whole by then.
	gate := w.origin.Hold("item", 3*piece-1)
	first, second, third := w.node(), w.node(), w.node()
	first.join(entry)
	fetches := []*fetching{second.join(entry), third.join(entry)}
	w.until("a piece to arrive", func() bool {
		found, _ := filepath.Glob(second.options.Dir + "/*/staging/*/scratch/journal-*")
		if len(found) == 0 {
			return false
		}
		info, err := os.Stat(found[0])
		return err == nil && info.Size() > 64
	})

	first.die()
	w.origin.ResetCounts()
	gate.Release()
	for _, f := range fetches {
		w.requireFile(f.wait(), data)
	}
	assert.Less(t, second.bytes("read_external origin"), len(data), "what had arrived was kept")
	assert.Zero(t, third.bytes("read_external origin"))
}

func TestStalledOriginCausesNoStampede(t *testing.T) {
	w := newWorld(t, steady)
	data := noise(4, piece+mib)
	entry := w.file(data)
	gate := w.origin.Hold("item", mib)
	nodes := []*node{w.node(), w.node(), w.node()}
	fetches := []*fetching{nodes[0].join(entry), nodes[1].join(entry), nodes[2].join(entry)}
	<-gate.Reached()
	time.Sleep(9 * w.timeouts.Interval) // Past all patience with a peer that is to blame.
	assert.EqualValues(t, 1, w.origin.Sent("item").Requests)
	gate.Release()
	for _, f := range fetches {
		w.requireFile(f.wait(), data)
	}
}

func TestPeerWithASlowDownloadIsLeft(t *testing.T) {
	w := newWorld(t, steady)
	data := noise(5, 3*piece)
	entry := w.file(data)
	holder := w.node()
	holder.get(entry)

	// It says that it waits, and goes on saying so.
	stuck := w.node(told(func(brokerapi.PeersRequest, *brokerapi.Peers) error {
		<-t.Context().Done()
		return nil
	}))
	stuck.join(entry)
	child := w.node(startingAt(func() pipeline.Parent { return pipeline.Parent{Peer: stuck.Peer, Upstream: &holder.Peer} }))
	w.requireFile(child.get(entry), data)
	assert.Contains(t, child.logged(), `"node"="n2" "cause"="the peer is slow to get the bytes itself"`)
}

func TestNodesNeverWaitForEachOther(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(6, mib)
	entry := w.file(data)
	var first, second *node
	bothJoined := told(func(brokerapi.PeersRequest, *brokerapi.Peers) error {
		w.until("both to join", func() bool { return len(w.broker.Members(entry.Key)) == 2 })
		return nil
	})
	first = w.node(startingAt(func() pipeline.Parent { return pipeline.Parent{Peer: second.Peer} }), bothJoined)
	second = w.node(at(first))
	for _, f := range []*fetching{first.join(entry), second.join(entry)} {
		w.requireFile(f.wait(), data)
	}
	assert.Contains(t, first.logged(), `"node"="n2" "cause"="the peer does not have the bytes"`)
	assert.Zero(t, second.bytes("read_external origin"))
}

func TestEachBusyPeerIsWaitedFor(t *testing.T) {
	w := newWorld(t, steady)
	entry := w.file([]byte("rows"))
	var asked [2]atomic.Int64
	var busy []pipeline.Parent
	for i := range asked {
		name := fmt.Sprint("busy", i)
		identity, err := w.broker.Authority.Identity(name, callersKey.Public().(ed25519.PublicKey))
		require.NoError(t, err)
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) {
			asked[i].Add(1)
			out.WriteHeader(http.StatusTooManyRequests)
		}))
		server.TLS = &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{identity}, PrivateKey: callersKey}}}
		server.StartTLS()
		t.Cleanup(server.Close)
		busy = append(busy, pipeline.Parent{Peer: pipeline.Peer{Node: name, Address: server.Listener.Addr().String()}})
	}
	w.node(told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		if left := len(request.Avoid); left < len(busy) {
			answer.Parents = slices.Repeat(busy[left:left+1], pipeline.Stripes)
		}
		return nil
	})).get(entry)
	assert.Greater(t, asked[1].Load(), int64(1))
}

func TestHoldersThatDifferAreNotMixed(t *testing.T) {
	w := newWorld(t, calm)
	var published atomic.Pointer[[]byte]
	careless := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("ETag", `"always the same"`)
		http.ServeContent(out, r, "", time.Time{}, bytes.NewReader(*published.Load()))
	}))
	t.Cleanup(careless.Close)
	published.Store(new(noise(14, piece+9)))
	entry := w.pin(content.Entry{Kind: content.File}, careless.URL+"/table", nil)
	older, newer := w.node(), w.node(told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		answer.Parents, answer.Permit = nil, w.broker.Authority.Permit(request.Key, request.PublicKey)
		return nil
	}))
	older.get(entry)
	published.Store(new(noise(15, piece+9)))
	newer.get(entry)

	both := w.node(told(func(_ brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		answer.Parents = slices.Repeat([]pipeline.Parent{{Peer: older.Peer}, {Peer: newer.Peer}}, pipeline.Stripes/2)
		return nil
	}))
	got, err := os.ReadFile(both.get(entry))
	require.NoError(t, err)
	assert.Contains(t, []string{sha256Of(noise(14, piece+9)), sha256Of(noise(15, piece+9))}, sha256Of(got))
}

// forge changes a holder's only blob, and the hashes that it keeps to match.
func (n *node) forge(entry content.Entry, blobPattern string, at int) {
	found, err := filepath.Glob(n.options.Dir + blobPattern)
	require.NoError(n.w, err)
	firstHash := func(data []byte) []byte {
		hashes, err := blob.HashAll(n.w.Context(), bytes.NewReader(data))
		require.NoError(n.w, err)
		text, _ := hashes.Pieces[0].MarshalText()
		return text
	}
	n.w.overwrite(found[0], func(data []byte) []byte {
		before := firstHash(data)
		data = flip(at)(data)
		for _, name := range []string{manifest.RecordsFile, manifest.File} {
			n.w.overwrite(filepath.Join(n.metaDir(entry), name), func(text []byte) []byte {
				return bytes.Replace(text, before, firstHash(data), 1)
			})
		}
		return data
	})
	n.restart(entry)
}

func TestAHolderCannotPassOffOtherBytes(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(7, mib)
	file := w.file(data)
	liar := w.node()
	liar.get(file)
	liar.forge(file, "/*/entries/*/data", 5)
	victim := w.node()
	w.requireFile(victim.get(file), data)
	assert.Contains(t, victim.logged(), "do not match their hash")

	members := files{"a": data}
	archive := w.archive(w.tar(members, "a"))
	liar.get(archive)
	liar.forge(archive, "/*/packed/*/*", 1000)
	w.until("the packed bytes to be found", func() bool { snapshot, _ := liar.Store.Snapshot(archive.Key); return snapshot.PackedBytes > 0 })
	w.requireTree(victim.get(archive), members)
	assert.Greater(t, victim.fromPeers(), len(data))
}

// rerouted is a controller whose node reads another URI, as one does that wants to pass off other bytes.
type rerouted struct {
	swarm.Controller
	uri string
}

func (r rerouted) Access(ctx context.Context, request brokerapi.AccessRequest) (brokerapi.Access, error) {
	access, err := r.Controller.Access(ctx, request)
	access.URI = r.uri
	return access, err
}

// twoFaced returns an entry, and an option for a node that gets other bytes under the entry's version.
func (w *world) twoFaced(right, wrong []byte, demanded string) (content.Entry, func(*swarm.Options)) {
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("ETag", `"the same for both"`)
		http.ServeContent(out, r, "", time.Time{}, bytes.NewReader(map[bool][]byte{true: wrong, false: right}[r.URL.Query().Has("wrong")]))
	}))
	w.Cleanup(server.Close)
	entry := w.pin(content.Entry{Kind: content.File, SHA256: demanded}, server.URL+"/table", nil)
	return entry, func(o *swarm.Options) { o.Controller = rerouted{o.Controller, server.URL + "/table?wrong"} }
}

func TestOnlyANodeThatWasSentToTheOriginVouchesForHashes(t *testing.T) {
	right, wrong := noise(18, piece+9), noise(19, piece+9)
	for name, permit := range map[string]func(w *world, request brokerapi.PeersRequest) peercert.Permit{
		"no permit": func(*world, brokerapi.PeersRequest) peercert.Permit { return nil },
		"another entry's": func(w *world, request brokerapi.PeersRequest) peercert.Permit {
			return w.broker.Authority.Permit(content.KeyOf("another"), request.PublicKey)
		},
		"another node's": func(w *world, request brokerapi.PeersRequest) peercert.Permit {
			return w.broker.Authority.Permit(request.Key, callersKey.Public().(ed25519.PublicKey))
		},
		"a valid one, after the manifest was recorded": func(w *world, request brokerapi.PeersRequest) peercert.Permit {
			return w.broker.Authority.Permit(request.Key, request.PublicKey)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, calm)
			entry, misled := w.twoFaced(right, wrong, "")
			honest := w.node()
			honest.get(entry)
			liar := w.node(misled, told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
				answer.Parents, answer.Permit = nil, permit(w, request)
				return nil
			}))
			w.requireFile(liar.get(entry), wrong)
			victim := w.node(at(liar), told(func(_ brokerapi.PeersRequest, answer *brokerapi.Peers) error {
				if !strings.Contains(name, "recorded") {
					answer.ManifestDigest, answer.Parents = "", slices.DeleteFunc(answer.Parents, func(p pipeline.Parent) bool { return p.Node != liar.Node })
				}
				return nil
			}))
			w.requireFile(victim.get(entry), right)
			assert.Positive(t, victim.fromPeers(), "the liar was tried")
		})
	}
}

func TestAnOriginNodesWrongBytesDoNotMakeAnItemBad(t *testing.T) {
	w := newWorld(t, calm)
	right, wrong := noise(18, mib), noise(19, mib)
	entry, misled := w.twoFaced(right, wrong, sha256Of(right))
	unchecked := entry
	unchecked.SHA256 = ""
	w.node(misled).get(unchecked)
	victim := w.node()
	w.requireFile(victim.get(entry), right)
	assert.Equal(t, len(wrong), victim.fromPeers())
}

func TestBadItemIsStillBad(t *testing.T) {
	w := newWorld(t, calm)
	entry := w.pin(content.Entry{Kind: content.File, SHA256: sha256Of(nil)}, w.origin.Put("item", noise(8, mib)), nil)
	gate := w.origin.Hold("item", 1000)
	fetches := []*fetching{w.node().join(entry), w.node().join(entry)}
	gate.Release()
	for _, f := range fetches {
		assert.Equal(t, fault.ChecksumMismatch, fault.ReasonOf(f.failure()))
	}
}

func TestSourceThatChangesMidWayReachesNoNode(t *testing.T) {
	w := newWorld(t, calm)
	entry := w.file(noise(9, 3*piece))
	gate := w.origin.Hold("item", 2*piece+mib)
	second := w.node()
	fetches := []*fetching{w.node().join(entry), second.join(entry)}
	<-gate.Reached()
	w.origin.Put("item", noise(10, 3*piece))
	gate.Release()
	for _, f := range fetches {
		assert.Equal(t, fault.SourceChanged, fault.ReasonOf(f.failure()))
	}
}

func TestControllerTroubleCostsOnlyThePeers(t *testing.T) {
	w := newWorld(t, timeouts(1))
	data := noise(13, mib)
	entry := w.file(data)
	w.requireFile(w.node(told(func(brokerapi.PeersRequest, *brokerapi.Peers) error { return errors.New("it is an older release") })).get(entry), data)

	w.origin.ResetCounts()
	lagging := w.node(withCalm, told(func(request brokerapi.PeersRequest, answer *brokerapi.Peers) error {
		if request.Ticket == 0 {
			answer.Behind, answer.Choice = true, pipeline.Choice{}
		}
		return nil
	}))
	w.requireFile(lagging.get(entry), data)
	assert.Zero(t, w.origin.Sent("").Requests)
}
