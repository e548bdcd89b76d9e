package peer_test

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/swarm"
)

func scrubbing(o *swarm.Options) { o.ScrubInterval = time.Millisecond }

// rot changes a file's bytes in place, as a failing disk does.
func (w *world) rot(path string, at int64) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(w, err)
	_, err = file.WriteAt([]byte("rot"), at)
	require.NoError(w, errors.Join(err, file.Close()))
}

// untilRepaired waits until the entry's pod has been told of the damage, and of its repair.
func (w *world) untilRepaired() {
	w.until("the pod to be told twice", func() bool { return len(w.broker.Damage()) >= 2 })
	told := w.broker.Damage()
	assert.NotEqual(w, told[0].Repaired, told[1].Repaired, told)
}

func TestADamagedPieceIsRepairedInPlaceFromTheOrigin(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(21, 3*piece)
	entry := w.file(data)
	path := w.node(scrubbing).get(entry)
	w.origin.ResetCounts()
	w.rot(path, piece+5)
	w.untilRepaired()
	w.requireFile(path, data)
	assert.Equal(t, piece, w.fromOrigin())
}

func TestAnUnpackedFileIsRepairedFromAPeerOrElseANewCopy(t *testing.T) {
	members := files{"a": noise(22, piece+9), "b": noise(23, mib)}
	for _, withPeer := range []bool{true, false} {
		t.Run(fmt.Sprint("with a peer: ", withPeer), func(t *testing.T) {
			w := newWorld(t, calm)
			entry, n := w.archive(w.tar(members, "a", "b")), w.node(scrubbing)
			path := n.get(entry)
			if withPeer {
				w.node().get(entry)
				w.origin.Down()
			}
			w.rot(path+"/b", 5)
			w.untilRepaired()
			w.requireTree(path, members)
			w.requireTree(n.get(entry), members)
		})
	}
}

func TestNoNewPodGetsAnEntryThatCannotBeRepaired(t *testing.T) {
	w := newWorld(t, calm)
	entry, n := w.file(noise(24, mib)), w.node(scrubbing)
	path := n.get(entry)
	w.origin.Put("item", noise(25, mib))
	w.rot(path, 5)
	w.until("the pod to be told twice", func() bool { return len(w.broker.Damage()) == 2 })
	assert.Contains(t, fmt.Sprint(w.broker.Damage()), "stays damaged")
	assert.Equal(t, fault.SourceChanged, fault.ReasonOf(n.begin(entry).failure()))
}

func TestAMissingFileIsNoticedWithNoPodAskingForIt(t *testing.T) {
	w := newWorld(t, calm)
	members := files{"a": []byte("1"), "b": []byte("2")}
	entry, n := w.archive(w.tar(members, "a", "b")), w.node(scrubbing)
	require.NoError(t, os.Remove(n.get(entry)+"/b"))
	w.until("the pod to be told twice", func() bool { return len(w.broker.Damage()) == 2 })
	w.requireTree(n.get(entry), members)
}

func TestATokenThatExpiresCostsNoSecondDownload(t *testing.T) {
	w := newWorld(t, calm)
	data := noise(26, 20*piece)
	w.origin.RequireToken("old")
	entry := w.pin(content.Entry{Kind: content.File}, w.origin.Put("item", data), source.Secret{"token": []byte("old")})
	gate := w.origin.Hold("item", 8*piece)
	f := w.node().begin(entry)
	<-gate.Reached()
	w.origin.RequireToken("new")
	w.broker.SetSecret(entry.Key, source.Secret{"token": []byte("new")})
	gate.Release()
	w.requireFile(f.wait(), data)
	assert.Equal(t, len(data), w.fromOrigin())
}
