package peer_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/test/origin"
)

func TestDownloadWithoutAPodDoesNotPauseWhileAPeerFollowsIt(t *testing.T) {
	w := newWorld(t, calm)
	slow, err := origin.Start("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(slow.Down)
	other := w.pin(content.Entry{Kind: content.File}, slow.Put("other", noise(1, 2*piece)), nil)
	slow.SetRate(128 << 10)
	data := noise(2, 18*piece) // more ranges than are open at once
	entry, gate := w.file(data), w.origin.Hold("item", mib)

	first, second := w.node(), w.node()
	deleted := first.join(entry)
	<-gate.Reached()
	require.NoError(t, first.Store.Release(string(entry.Key)))
	require.ErrorIs(t, deleted.failure(), store.ErrReleased)
	waiting := first.join(other)
	retry := second.join(entry)
	gate.Release()

	w.requireFile(retry.wait(), data)
	assert.Equal(t, len(data), second.fromPeers())
	snapshot, _ := first.Store.Snapshot(other.Key)
	assert.Equal(t, store.Fetching, snapshot.State, "the retry waited for the other pod's download")
	first.stop()
	require.Error(t, waiting.failure())
}
