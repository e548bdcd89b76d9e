package store

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

var errRot = errors.New("a piece has rotted")

func (n *node) files(item content.Item) Files {
	n.t.Helper()
	files, ok := n.Files(item.Key)
	require.True(n.t, ok)
	return files
}

func writeManifest(path string) (string, error) {
	return "blake3:manifest", os.WriteFile(path, make([]byte, 10*kib), 0o600)
}

func TestAFillsManifestDigestIsStored(t *testing.T) {
	n, item := newNode(t, mib), itemOf(content.Directory, "a", kib)
	_, err := n.Acquire(t.Context(), holdOf("h", item), func(ctx context.Context, e content.Entry, staging *Staging) (Result, error) {
		digest, err := writeManifest(filepath.Join(staging.MetaDir(), ManifestFile))
		return Result{Size: 7, ManifestDigest: digest}, errors.Join(err, n.write(ctx, e, staging))
	})
	require.NoError(t, err)
	n.restart()
	assert.Equal(t, "blake3:manifest", n.files(item).ManifestDigest)
	assert.Equal(t, "blake3:manifest", n.shot(item).ManifestDigest)
	assert.Equal(t, kib, n.get(holdOf("h", item)).Entries[0].Size)
}

func TestAddManifestKeepsTheEntryAndItsTimes(t *testing.T) {
	var changes atomic.Int64
	n := openNode(t, Config{Disks: ampleDisks(t.TempDir()), Changed: func(content.Key) { changes.Add(1) }})
	item := itemOf(content.Archive, "env", 20*kib)
	n.cache(item)
	n.restart()
	before, changesBefore := n.shot(item), changes.Load()
	require.ErrorIs(t, n.AddManifest(n.files(item), func(path string) (string, error) {
		_, err := writeManifest(path)
		return "", errors.Join(err, errRot)
	}), errRot)
	require.NoError(t, n.AddManifest(n.files(item), writeManifest))
	assert.Greater(t, changes.Load(), changesBefore)
	for range 2 {
		n.requireChargedAsDuSays()
		assert.Equal(t, "blake3:manifest", n.files(item).ManifestDigest)
		assert.FileExists(t, filepath.Join(n.files(item).MetaDir, ManifestFile))
		assert.Equal(t, before.EvictionTime, n.shot(item).EvictionTime)
		assert.Greater(t, n.shot(item).DiskBytes, before.DiskBytes)
		n.restart()
	}
	assert.True(t, n.get(holdOf("h", item)).Entries[0].Hit)
}

func TestAddManifestDoesNotApproveDamage(t *testing.T) {
	for _, restart := range []bool{false, true} {
		n, item := newNode(t, mib), itemOf(content.Archive, "env", 20*kib)
		require.NoError(t, os.Remove(n.cache(item).Path+"/a"))
		if restart {
			n.restart()
		}
		require.ErrorIs(t, n.AddManifest(n.files(item), writeManifest), errFingerprint)
		assert.False(t, n.get(holdOf("h", item)).Entries[0].Hit)
		n.requireAccounted()
	}
}

func TestACrashInAddManifestDoesNotCostTheEntry(t *testing.T) {
	for _, fatal := range []string{"rename manifest", "replace footprint"} {
		var crashed atomic.Bool
		n := openNode(t, Config{Disks: ampleDisks(t.TempDir()), beforeWrite: func(step string) {
			if step == fatal && !crashed.Swap(true) {
				runtime.Goexit()
			}
		}})
		item := file("a", kib)
		n.cache(item)
		var adding sync.WaitGroup
		adding.Go(func() { _ = n.AddManifest(n.files(item), writeManifest) })
		adding.Wait()
		require.True(t, crashed.Load())
		n.restart()
		assert.True(t, n.get(holdOf("h", item)).Entries[0].Hit)
		n.requireAccounted()
		assert.Empty(t, n.files(item).ManifestDigest)
		require.NoError(t, n.AddManifest(n.files(item), writeManifest))
		assert.NotEmpty(t, n.files(item).ManifestDigest)
	}
}

func TestAddManifestStaysAboveMinFree(t *testing.T) {
	n, dir := smallNode(t)
	item := file("a", kib)
	n.get(holdOf("h", item))
	leaveFree(t, dir, 18)
	err := n.AddManifest(n.files(item), func(path string) (string, error) {
		return "large", os.WriteFile(path, make([]byte, mib), 0o600)
	})
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(err))
	assert.Empty(t, n.list(trashDir))

	leaveFree(t, dir, 16)
	err = n.AddManifest(n.files(item), func(string) (string, error) { return "", errors.New("not to be run") })
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(err))
}

func TestAWithheldEntryServesOnlyTheHoldsThatHaveIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, item, mirror := newNode(t, mib), version("v1", kib), version("mirror", kib)
		item.DigestKey, mirror.DigestKey = content.KeyOf("digest"), content.KeyOf("digest")
		running := n.get(holdOf("running", item))
		files := n.files(item)
		release, releaseAgain := n.Withhold(files, errRot), n.Withhold(files, errRot)

		assert.Equal(t, running, n.get(holdOf("running", item)))
		assert.Equal(t, Failed, n.shot(item).State)
		assert.Equal(t, errRot, n.shot(item).Err)
		_, offered := n.Files(item.Key)
		assert.False(t, offered)
		_, err := n.try(holdOf("mirror", mirror), func(ctx context.Context, e content.Entry, staging *Staging) error {
			_, _, linked := staging.Predecessor()
			assert.False(t, linked)
			return n.write(ctx, e, staging)
		})
		require.NoError(t, err)
		assert.EqualValues(t, 2, n.fetches.Load(), "it is not found by its digest")

		release()
		release()
		start := time.Now()
		_, err = n.try(holdOf("new", item), n.write)
		assert.Equal(t, &EntryError{Item: item, Err: errRot}, err)
		assert.Equal(t, patience, time.Since(start))

		time.AfterFunc(time.Second, releaseAgain)
		assert.Equal(t, running.Entries[0].Path, n.get(holdOf("new", item)).Entries[0].Path)
		assert.Equal(t, Ready, n.shot(item).State)
	})
}

func TestAWithheldEntrySurvivesARestartOnlyIfItWasReleased(t *testing.T) {
	for _, released := range []bool{false, true} {
		n, item := newNode(t, mib), file("a", kib)
		n.cache(item)
		due := n.shot(item).EvictionTime
		release := n.Withhold(n.files(item), errRot)
		if released {
			release()
		}
		n.restart()
		require.Equal(t, released, n.has(item))
		if released {
			assert.Equal(t, due, n.shot(item).EvictionTime)
		}
		assert.Equal(t, released, n.get(holdOf("h", item)).Entries[0].Hit)
		n.requireAccounted()
	}
}

func TestQuarantineReplacesACopyAndLeavesItToItsPods(t *testing.T) {
	n, item, mirror := newNode(t, mib), file("a", kib), file("mirror", kib)
	item.DigestKey, mirror.DigestKey = content.KeyOf("digest"), content.KeyOf("digest")
	direct, byDigest := holdOf("direct", item), holdOf("mirrored", mirror)
	old := n.get(direct).Entries[0].Path
	n.get(byDigest)
	files := n.files(item)
	n.begin(holdOf("pending", item, file("slow", kib)), newGate().after(n.write))
	release := n.Withhold(files, errRot)
	n.Quarantine(files, errRot)
	release()
	assert.ErrorIs(t, n.shot(item).Err, errRot)
	assert.Equal(t, []Hold{direct, byDigest}, n.Holders(item.Key))
	require.NoError(t, n.Release("pending"))
	n.Purge(content.KeyOf("slow"))
	n.requireAccounted()

	fresh := n.get(direct).Entries[0].Path
	assert.NotEqual(t, old, fresh)
	// The old Files does not stand for the new copy.
	n.Quarantine(files, errRot)
	n.Withhold(files, errRot)
	require.NoError(t, n.AddManifest(files, writeManifest))
	assert.Equal(t, Files{Entry: item.Entry, DataPath: fresh, MetaDir: filepath.Dir(fresh) + "/meta"}, n.files(item))

	n.restart()
	assert.FileExists(t, old)
	require.NoError(t, errors.Join(n.Release(direct.ID), n.Release(byDigest.ID)))
	n.requireAccounted()
	assert.NoFileExists(t, old)
}
