package peer_test

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/fill"
	"github.com/jobcache/jobcache/internal/content"
)

// readEarly waits for a range of a file that the node is fetching, and compares it.
func (n *node) readEarly(ctx context.Context, entry content.Entry, want []byte, offset, length int) error {
	var progress *fill.Progress
	n.w.until("the download to begin", func() bool {
		progress = n.Filler.Progress(entry.Key)
		return progress != nil
	})
	file, err := progress.Open(ctx, fill.File{}, int64(offset), int64(length))
	if err != nil {
		return err
	}
	defer file.Close()
	got := make([]byte, length)
	_, err = file.ReadAt(got, int64(offset))
	require.NoError(n.w, err)
	require.True(n.w, bytes.Equal(want[offset:][:length], got))
	return nil
}

func TestAFollowerReadsAPieceBeforeTheFirstNodeHasAll(t *testing.T) {
	w, data := newWorld(t, calm), noise(1, 6*piece)
	entry, first, follower := w.file(data), w.node(), w.node()
	gate := w.origin.HoldFrom("item", 5*piece)
	fetches := []*fetching{first.join(entry), follower.join(entry)}
	require.NoError(t, follower.readEarly(t.Context(), entry, data, 0, mib))
	gate.Release()
	for _, f := range fetches {
		w.requireFile(f.wait(), data)
	}
	require.Equal(t, len(data), w.fromOrigin())
}

func TestAFileWithADigestIsReadEarlyOnlyWithAManifest(t *testing.T) {
	w, data := newWorld(t, calm), noise(1, 24*piece)
	entry := w.pin(content.Entry{Kind: content.File, SHA256: sha256Of(data)}, w.origin.Put("item", data), nil)
	first, follower, late := w.node(), w.node(), w.node()
	gate := w.origin.Hold("item", int64(len(data)-1))
	fetches := []*fetching{first.join(entry), follower.join(entry)}
	w.until("the follower to have most of it", func() bool { return follower.fromPeers() > len(data)-2*piece })
	brief, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, follower.readEarly(brief, entry, data, 0, 1), context.DeadlineExceeded)
	gate.Release()
	for _, f := range fetches {
		f.wait()
	}

	follower.stop()
	first.allowance.Store(int64(len(data)) * 3 / 4)
	first.pause.Store(int64(time.Millisecond))
	late.Filler.Budget.Connections = budget.NewPool(4) // With more, all pieces could come at once.
	late.begin(entry)
	require.NoError(t, late.readEarly(t.Context(), entry, data, len(data)-10, 10), "the last piece comes before the others")
}

func TestReadersAreToldOfBadBytesFromPeers(t *testing.T) {
	w, right := newWorld(t, calm), noise(2, 3*piece)
	entry, misled := w.twoFaced(right, noise(3, 3*piece), sha256Of(right))
	unchecked := entry
	unchecked.SHA256 = ""
	w.node(misled).get(unchecked)

	victim, rejected := w.node(), make(chan error, 1)
	victim.Filler.Rejected = func(_ content.Key, cause error) { rejected <- cause }
	w.requireFile(victim.get(entry), right)
	require.Len(t, rejected, 1)
}
