package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

// abandon starts a pod's download, and deletes the pod while the returned gate holds the download up.
func (n *node) abandon(item content.Item) (*gate, *Staging) {
	n.t.Helper()
	g, h := newGate(), holdOf("deleted "+item.Name, item)
	n.begin(h, g.after(n.write))
	staging := <-g.arrived
	require.NoError(n.t, n.Release(h.ID))
	return g, staging
}

func TestDownloadFinishesWithoutItsPod(t *testing.T) {
	for _, kind := range []content.Kind{content.File, content.Archive, content.Directory} {
		n, item := newNode(t, mib), itemOf(kind, "model", 100*kib)
		g, _ := n.abandon(item)
		shot := n.shot(item)
		assert.Equal(t, Fetching, shot.State)
		assert.Empty(t, shot.Jobs)
		assert.Equal(t, n.config.now().Add(time.Hour), shot.EvictionTime)
		n.pass(59 * time.Minute)
		g.open()
		n.requireAccounted()

		n.restart()
		assert.Equal(t, shot.EvictionTime.Unix(), n.shot(item).EvictionTime.Unix())
		assert.True(t, n.get(holdOf("retry", item)).Entries[0].Hit)
		assert.EqualValues(t, 1, n.fetches.Load())
	}
}

func TestNextPodTakesTheDownloadOver(t *testing.T) {
	n, item := newNode(t, mib), file("model", 100*kib)
	g, _ := n.abandon(item)
	// Not even a pod that is refused for its other items ends it.
	n.get(holdOf("other", file("other", 500*kib)))
	_ = n.fails(holdOf("greedy", item, file("more", 500*kib)), n.write, fault.NoSpace)
	n.begin(holdOf("retry", item), n.write)
	n.pass(2 * time.Hour)
	g.open()
	n.get(holdOf("retry", item))
	assert.EqualValues(t, 2, n.fetches.Load())
}

func TestDownloadWithoutAPodEndsWithTheRetentionOrAPurge(t *testing.T) {
	n, item := newNode(t, mib), file("model", 100*kib)
	for _, end := range []func(){func() { n.pass(time.Hour) }, func() { n.Purge(item.Key) }} {
		n.abandon(item)
		require.True(t, n.has(item))
		end()
		n.requireAccounted()
		assert.False(t, n.has(item))
		assert.Empty(t, n.list(stagingDir))
	}
}

func TestDownloadWithoutAPodGivesItsRoomOnlyToAPod(t *testing.T) {
	for _, finished := range []bool{false, true} {
		n := newNode(t, mib)
		item, unused := file("model", 500*kib), file("unused", 200*kib)
		g, _ := n.abandon(item)
		if finished {
			g.open()
			n.settle()
		}
		n.cache(unused)
		assert.Equal(t, fault.NoSpace, fault.ReasonOf(n.prefetch(file("prefetched", 600*kib), n.write)))
		n.get(holdOf("small", file("small", 300*kib)))
		assert.False(t, n.has(unused))
		assert.True(t, n.has(item))
		n.get(holdOf("large", file("large", 600*kib)))
		assert.False(t, n.has(item))
		n.requireAccounted()
	}
}

func TestDownloadsWithoutPodsHoldNoSlot(t *testing.T) {
	n := newNode(t, 4*mib)
	for i := range 3 * maxFills {
		n.abandon(file(fmt.Sprint(i), kib))
	}
	n.get(holdOf("pod", file("wanted", kib)))
	n.until(func() bool { return len(n.fills) == maxFills })
	assert.Len(t, n.list(stagingDir), 3*maxFills, "those that were stopped can be resumed")
}

// resuming fails unless an earlier try has left its data.
func (n *node) resuming(ctx context.Context, e content.Entry, staging *Staging) error {
	_, err := os.Stat(staging.DataPath())
	return errors.Join(err, n.write(ctx, e, staging))
}

func TestNextPodResumesWhenTheFirstOnesAccessHasLapsed(t *testing.T) {
	for _, lapse := range []error{fault.New(fault.AccessDenied, "the token has expired"), errAbandoned} {
		n, item, g := newNode(t, mib), file("model", 100*kib), newGate()
		n.begin(holdOf("first", item), func(ctx context.Context, e content.Entry, staging *Staging) error {
			return errors.Join(g.after(n.write)(ctx, e, staging), lapse)
		})
		<-g.arrived
		require.NoError(t, n.Release("first"))
		n.begin(holdOf("second", item), n.resuming)
		g.open()
		_, err := n.try(holdOf("second", item), n.resuming)
		require.NoError(t, err)
	}
}

func TestDownloadCutByARestartWaitsForTheRetention(t *testing.T) {
	n, resumed, forgotten := newNode(t, mib), file("resumed", 100*kib), file("forgotten", 100*kib)
	n.abandon(resumed)
	n.abandon(forgotten)
	n.restart()
	n.pass(59 * time.Minute)
	_, err := n.try(holdOf("retry", resumed), n.resuming)
	require.NoError(t, err)
	n.pass(time.Minute)
	n.requireAccounted()
	assert.Empty(t, n.list(stagingDir))
}

func TestArchiveWithoutAPodStopsRatherThanEvictAPrefetch(t *testing.T) {
	n, item, g := newNode(t, mib), itemOf(content.Archive, "env", 100*kib), newGate()
	prefetched := file("prefetched", 500*kib)
	require.NoError(t, n.prefetch(prefetched, n.write))
	unpack := func(ctx context.Context, e content.Entry, staging *Staging) error {
		return errors.Join(g.after(n.write)(ctx, e, staging), staging.Reserve(700*kib))
	}
	n.begin(holdOf("first", item), unpack)
	<-g.arrived
	require.NoError(t, n.Release("first"))
	g.open()
	n.requireAccounted()
	assert.Equal(t, Ready, n.shot(prefetched).State)
	_, err := n.try(holdOf("second", item), n.resuming)
	require.NoError(t, err)
}
