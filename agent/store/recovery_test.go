package store

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
)

func TestDamageIsFetchedAgain(t *testing.T) {
	beside := func(path, name string) string { return filepath.Join(filepath.Dir(path), name) }
	for name, c := range map[string]struct {
		kind    content.Kind
		damage  func(path string) error
		restart bool
	}{
		"short file":          {content.File, func(path string) error { return os.Truncate(path, 1) }, false},
		"missing root":        {content.Archive, os.RemoveAll, false},
		"short file in tree":  {content.Archive, func(path string) error { return os.Truncate(path+"/sub/b", 1) }, true},
		"renamed file":        {content.Directory, func(path string) error { return os.Rename(path+"/a", path+"/c") }, true},
		"torn footprint":      {content.File, func(path string) error { return os.Truncate(beside(path, footprintFile), 20) }, true},
		"missing footprint":   {content.File, func(path string) error { return os.Remove(beside(path, footprintFile)) }, true},
		"missing altogether":  {content.File, func(path string) error { return os.RemoveAll(filepath.Dir(path)) }, true},
		"missing piece lists": {content.File, func(path string) error { return os.Remove(beside(path, metaDir)) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, mib)
			item := itemOf(c.kind, "a", 20*kib)
			require.NoError(t, c.damage(n.cache(item).Path))
			if c.restart {
				n.restart()
			}
			assert.False(t, n.get(holdOf("h", item)).Entries[0].Hit)
			n.requireAccounted()
			assert.Len(t, n.list(entriesDir), 1)
		})
	}
}

func TestDamagedEntryStaysUnderARunningPod(t *testing.T) {
	n := newNode(t, mib)
	item := itemOf(content.Archive, "env", 20*kib)
	running := holdOf("running", item)
	before := n.get(running)
	require.NoError(t, os.Remove(before.Entries[0].Path+"/a"))
	n.restart()
	n.verifyAll(context.Background())
	assert.Equal(t, Failed, n.shot(item).State)

	after := n.get(running)
	assert.NotEqual(t, before.ViewDir, after.ViewDir)
	n.restart()
	n.requireAccounted()
	assert.Equal(t, after, n.get(running))
	assert.FileExists(t, before.Entries[0].Path+"/sub/b")
	assert.DirExists(t, before.ViewDir)

	require.NoError(t, n.Release(running.ID))
	n.requireAccounted()
	assert.Equal(t, []string{filepath.Dir(after.Entries[0].Path)}, n.list(entriesDir))
	assert.Empty(t, n.list(viewsDir))
}

func TestHalfDoneStagingsWaitForARetry(t *testing.T) {
	n := newNode(t, mib)
	unused, g := file("unused", 100*kib), newGate()
	n.cache(unused)
	interrupt := func(h Hold) string {
		n.begin(h, g.after(n.write))
		path := (<-g.arrived).DataPath()
		n.restart()
		n.requireAccounted()
		assert.Empty(t, n.Holds())
		return path
	}
	resumed := holdOf("resumed", file("resumed", 100*kib))
	path := interrupt(resumed)
	_, err := n.try(resumed, func(_ context.Context, _ content.Entry, staging *Staging) error {
		assert.Equal(t, path, staging.DataPath())
		return nil
	})
	require.NoError(t, err)
	require.NoError(t, n.Release(resumed.ID))

	late := holdOf("late", file("late", 100*kib))
	late.Revision.Retention = 0
	path = interrupt(late)
	n.pass(resumeWindow)
	n.settle()
	assert.NoFileExists(t, path)

	path = interrupt(holdOf("evicted", file("evicted", 500*kib)))
	n.get(holdOf("large", file("large", 500*kib)))
	assert.NoFileExists(t, path)
	assert.True(t, n.has(unused))
}

func TestDebrisGoesAndOtherFilesStay(t *testing.T) {
	n := newNode(t, mib)
	n.get(holdOf("torn", file("a", kib)))
	require.NoError(t, os.Truncate(n.list(holdsDir)[0], 30))
	d, newer := n.disks[0], newName(content.KeyOf("newer"))
	stay := []string{d.Path + "/notes.txt", d.Path + "/store-v2/x", d.path(entriesDir, newer, footprintFile), d.path(holdsDir, "newer.json"), d.path(viewsDir, "newer", "x")}
	goes := []string{d.path(trashDir, "x", "y"), d.path(stagingDir, "x"), d.path(entriesDir, "x"), d.path(holdsDir, "x.json.new"), d.path(viewsDir, "x", "y")}
	for _, path := range slices.Concat(stay, goes) {
		text := "x"
		if slices.Contains(stay, path) {
			text = `{"version": 2, "entry": 7}`
		}
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)))
	}
	n.restart()
	n.requireAccounted()
	for _, path := range stay {
		assert.FileExists(t, path)
	}
	for _, path := range goes {
		assert.NoFileExists(t, path)
	}
	assert.Empty(t, n.Holds())
	assert.Equal(t, n.config.now().Add(holdOf("").Revision.Retention), n.shot(file("a", kib)).EvictionTime)
}

// The model crashes at random. This crashes at each step of one entry's life in turn.
func TestCrashAtEveryStep(t *testing.T) {
	h := holdOf("h", itemOf(content.Archive, "a", 20*kib))
	for _, fatal := range []string{
		"stage", "drop scratch", "write footprint", "flush", "rename entry", "flush parent", "write record", "rename record",
		"make view", "erase views", "erase holds", "save usage", "move to trash", "delete",
	} {
		var revived atomic.Bool
		ctx, crash := context.WithCancel(context.Background())
		n := openNode(t, Config{Disks: []Disk{{Path: t.TempDir(), Capacity: amount.Bytes(mib)}}, beforeWrite: func(step string) {
			if !revived.Load() && (step == fatal || ctx.Err() != nil) {
				crash()
				runtime.Goexit()
			}
		}})
		var life sync.WaitGroup
		life.Go(func() {
			if _, err := n.Acquire(ctx, h, writer(n.write).fill); err == nil && n.Release(h.ID) == nil {
				n.Purge(h.Revision.Items[0].Key)
			}
		})
		life.Wait()
		n.until(func() bool { return n.disks[0].workers == 0 })
		require.Error(t, ctx.Err(), "%q was never reached", fatal)
		revived.Store(true)
		n.restart()
		n.requireAccounted()
		for _, path := range n.list(entriesDir) {
			requireWhole(t, h.Revision.Items[0].Entry, path+"/"+dataName)
		}
		assert.Empty(t, n.list(trashDir))
		n.get(h)
	}
}

func TestCrashBetweenTheTwoWritesOfARelease(t *testing.T) {
	n := newNode(t, mib)
	item := file("a", kib)
	dir := filepath.Dir(n.cache(item).Path)
	due := n.shot(item).EvictionTime
	require.NoError(t, os.Chtimes(dir, heldMark, heldMark))
	n.restart()
	assert.Equal(t, due, n.shot(item).EvictionTime)
}
