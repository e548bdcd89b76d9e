package store

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestDownloadWithoutAPodPausesWhileAPodsDownloadAdvances(t *testing.T) {
	n, item := newNode(t, mib), file("model", kib)
	_, background := n.abandon(item)
	assert.False(t, background.MustPause())

	g, waiting := newGate(), holdOf("waiting", file("wanted", kib))
	n.begin(waiting, g.after(n.write))
	wanted := <-g.arrived
	assert.True(t, background.MustPause())
	assert.False(t, wanted.MustPause())

	wanted.fill.lastProgress.Add(-int64(stalledAfter + time.Second))
	assert.False(t, background.MustPause(), "a stalled download needs no bandwidth")
	wanted.Fetched(1)
	assert.True(t, background.MustPause())
	g.open()
	n.get(waiting)
	assert.False(t, background.MustPause())

	n.PutPage(n.paged(), 0, []byte("read by a pod"))
	assert.True(t, background.MustPause())
	n.begin(holdOf("retry", item), n.write)
	assert.False(t, background.MustPause())
}
