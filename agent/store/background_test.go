package store

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
)

func TestDownloadWithoutAPodPausesWhileAPodsDownloadAdvances(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, item := newNode(t, mib), file("model", kib)
		_, background := n.abandon(item)
		assert.False(t, background.MustPause())

		g, waiting := newGate(), holdOf("waiting", file("wanted", kib))
		n.begin(waiting, g.after(n.write))
		wanted := <-g.arrived
		assert.True(t, background.MustPause())
		assert.False(t, wanted.MustPause())

		time.Sleep(stalledAfter - 1)
		assert.True(t, background.MustPause())
		time.Sleep(time.Nanosecond)
		assert.False(t, background.MustPause(), "a stalled download needs no bandwidth")
		wanted.Fetched(1)
		assert.True(t, background.MustPause())
		g.open()
		n.get(waiting)
		assert.False(t, background.MustPause())

		n.Pages(n.paged()).Put(0, []byte("read by a pod"))
		assert.True(t, background.MustPause())
		n.begin(holdOf("retry", item), n.write)
		assert.False(t, background.MustPause())
	})
}

func TestRunFindsDamageWithNoPodAsking(t *testing.T) {
	n, item := newNode(t, mib), itemOf(content.Archive, "env", kib)
	require.NoError(t, os.Remove(n.cache(item).Path+"/a"))
	n.restart()
	go func() { assert.NoError(t, n.Run(t.Context())) }()
	require.Eventually(t, func() bool { return !n.has(item) }, patience, time.Millisecond)
}

func TestRunSweepsEverySecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, item := newNode(t, mib), file("a", kib)
		n.cache(item)
		go func() { assert.NoError(t, n.Run(t.Context())) }()
		synctest.Wait()
		n.ahead.Add(int64(time.Hour))
		time.Sleep(sweepInterval - 1)
		assert.True(t, n.has(item))
		time.Sleep(time.Nanosecond)
		synctest.Wait()
		assert.False(t, n.has(item))
	})
}
