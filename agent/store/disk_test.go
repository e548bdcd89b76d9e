package store

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

func tmpfs(t *testing.T, options string) string {
	need.Root(t)
	dir := t.TempDir()
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, options); err != nil {
		need.Missing(t, "the right to mount: "+err.Error())
	}
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func ampleDisks(paths ...string) []Disk {
	var disks []Disk
	for _, path := range paths {
		disks = append(disks, Disk{Path: path, Capacity: amount.Bytes(100 * mib)})
	}
	return disks
}

func fillUp(t *testing.T, dir string) string {
	path := filepath.Join(dir, "other writer")
	require.ErrorIs(t, os.WriteFile(path, make([]byte, 8*mib), 0o600), unix.ENOSPC)
	return path
}

func TestMissingDiskIsLeftOutAndTakenBack(t *testing.T) {
	dir := t.TempDir()
	n := openNode(t, Config{Disks: []Disk{{Path: dir + "/disk", Name: "/mnt/ssd", Capacity: amount.Bytes(mib)}}})
	h := holdOf("h", file("a", kib))
	assert.ErrorContains(t, n.fails(h, n.write, fault.NoSpace), "/mnt/ssd is left out: the directory does not exist")
	n.sweep()
	assert.NoDirExists(t, dir+"/disk")

	require.NoError(t, os.Mkdir(dir+"/disk", 0o755))
	n.sweep()
	require.NoError(t, n.Stats().Disks[0].Err)
	n.get(h)

	// Someone clears the disk under a running agent.
	require.NoError(t, os.RemoveAll(n.disks[0].root))
	n.settle()
	n.sweep()
	n.get(h)
	n.requireAccounted()
}

func TestAnotherUsersDirectoryIsNotTrusted(t *testing.T) {
	need.Root(t)
	root := filepath.Join(t.TempDir(), rootName)
	require.NoError(t, os.Mkdir(root, 0o700))
	require.NoError(t, os.Chown(root, 1234, 1234))
	n := openNode(t, Config{Disks: ampleDisks(filepath.Dir(root))})
	assert.ErrorContains(t, n.Stats().Disks[0].Err, "belongs to user 1234")
}

func TestLosingADiskUnprotectsNothingOnAnother(t *testing.T) {
	for lost := range 2 {
		n := newNode(t, mib, mib)
		h := holdOf("h", file("a", 600*kib), file("b", 600*kib))
		lease := n.get(h)
		path := n.disks[lost].Path
		require.NoError(t, n.Close())
		require.NoError(t, os.Rename(path, path+".away"))
		n.open()
		n.pass(2 * h.Revision.Retention)
		_ = n.fails(holdOf("other", file("c", 600*kib)), n.write, fault.NoSpace)
		_ = n.fails(h, n.write, fault.NoSpace)

		require.NoError(t, os.Rename(path+".away", path))
		n.sweep()
		assert.Equal(t, lease.ViewDir, n.get(h).ViewDir)
		assert.EqualValues(t, 2, n.fetches.Load())
	}
}

func TestFillThatHitsABadDiskMovesOn(t *testing.T) {
	n := newNode(t, 2*mib, mib)
	item := file("a", kib)
	_, err := n.try(holdOf("h", item), func(ctx context.Context, e content.Entry, staging *Staging) error {
		if staging.fill.dir.disk == n.disks[0] {
			return &fs.PathError{Op: "write", Path: staging.DataPath(), Err: unix.EIO}
		}
		return n.write(ctx, e, staging)
	})
	require.NoError(t, err)
	n.settle()
	n.sweep()
	require.ErrorIs(t, n.Stats().Disks[0].Err, unix.EIO)
	n.pass(offlinePeriod)
	require.NoError(t, n.Stats().Disks[0].Err)
	n.requireAccounted()
	assert.Empty(t, n.list(stagingDir))
}

func TestReadOnlyDisk(t *testing.T) {
	first := tmpfs(t, "size=4m")
	n := openNode(t, Config{Disks: ampleDisks(first, tmpfs(t, "size=2m"))})
	item, kept := file("a", 100*kib), file("kept", 100*kib)
	n.cache(kept)
	running, ended := n.get(holdOf("running", item)), n.get(holdOf("ended", item))
	require.NoError(t, unix.Mount("", first, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))

	assert.Contains(t, n.get(holdOf("new", item)).Entries[0].Path, n.disks[1].Path)
	require.ErrorIs(t, n.Stats().Disks[0].Err, unix.EROFS)
	require.NoError(t, n.Release("ended"))
	n.sweep()
	require.ErrorIs(t, n.Stats().Disks[0].Err, unix.EROFS)

	require.NoError(t, unix.Mount("", first, "", unix.MS_REMOUNT, ""))
	n.settle()
	n.sweep()
	n.requireAccounted()
	assert.True(t, n.has(kept))
	assert.NoDirExists(t, ended.ViewDir)
	assert.Len(t, n.Holds(), 2)
	requireWhole(t, item.Entry, running.Entries[0].Path)
	require.NoError(t, n.Release("running"))
	n.requireAccounted()
	assert.NoFileExists(t, running.Entries[0].Path)
}

func TestFullDisk(t *testing.T) {
	dir := tmpfs(t, "size=2m")
	n := openNode(t, Config{Disks: ampleDisks(dir)})
	warm, unused := file("warm", 100*kib), file("unused", 20*kib)
	n.cache(warm)
	n.cache(unused)
	h := holdOf("h", file("a", mib))
	var other string
	err := n.fails(h, func(ctx context.Context, e content.Entry, staging *Staging) error {
		other = fillUp(t, dir)
		return n.write(ctx, e, staging)
	}, fault.NoSpace)
	require.ErrorIs(t, err, unix.ENOSPC)
	assert.Empty(t, n.Holds())
	assert.ErrorContains(t, n.Stats().Disks[0].Err, "is full")

	// Even a hit needs a block, for its record.
	assert.True(t, n.get(holdOf("warm", warm)).Entries[0].Hit)
	assert.False(t, n.has(unused))
	require.NoError(t, os.Remove(other))
	n.get(h)
	assert.NoError(t, n.Stats().Disks[0].Err)
}

func TestFilesystemWithoutInodes(t *testing.T) {
	n := openNode(t, Config{Disks: ampleDisks(tmpfs(t, "size=8m,nr_inodes=60"))})
	for i := range 30 {
		n.cache(file(fmt.Sprint(i), kib))
	}
	assert.Positive(t, n.Stats().EvictedBytes)
}

func TestMinFreeCountsReservationsAcrossOneFilesystem(t *testing.T) {
	dir := tmpfs(t, "size=4m")
	require.NoError(t, os.Mkdir(dir+"/second", 0o755))
	n := openNode(t, Config{Disks: ampleDisks(dir, dir+"/second"), MinFree: amount.Percent(25)})
	written, idle := newGate(), newGate()
	n.begin(holdOf("written", file("written", 1200*kib)), written.after(n.write))
	<-written.arrived
	// This fits only if what the first has written does not count twice.
	ended := make(chan error)
	go func() {
		_, err := n.try(holdOf("idle", file("idle", 1200*kib)), idle.after(failWith(nil)))
		ended <- err
	}()
	select {
	case <-idle.arrived:
	case err := <-ended:
		require.NoError(t, err)
	}
	third := holdOf("third", file("third", 1200*kib))
	assert.ErrorContains(t, n.fails(third, n.write, fault.NoSpace), "minFree of 1.0 MiB")
	require.NoError(t, n.Release("idle"))
	require.ErrorIs(t, <-ended, ErrReleased)
	n.get(third)
}

func TestOtherWritersPushOutUnusedEntries(t *testing.T) {
	dir := tmpfs(t, "size=4m")
	n := openNode(t, Config{Disks: ampleDisks(dir), MinFree: amount.Bytes(mib)})
	held, older, newer := file("held", 500*kib), file("older", 500*kib), file("newer", 500*kib)
	n.get(holdOf("h", held))
	n.cache(older)
	n.cache(newer)
	require.NoError(t, os.WriteFile(dir+"/log", make([]byte, 1800*kib), 0o600))
	for range 2 {
		n.sweep()
		n.settle()
	}
	assert.ElementsMatch(t, []content.Key{held.Key, newer.Key}, n.Keys())
}

func TestReleaseNeverDeletesThroughAMount(t *testing.T) {
	n := openNode(t, Config{Disks: ampleDisks(tmpfs(t, "size=2m"))})
	item := itemOf(content.Archive, "env", kib)
	lease := n.get(holdOf("h", item))
	target := lease.ViewDir + "/env"
	require.NoError(t, os.Mkdir(target, 0o755))
	require.NoError(t, unix.Mount(lease.Entries[0].Path, target, "", unix.MS_BIND, ""))
	require.ErrorIs(t, n.Release("h"), unix.EBUSY)
	requireWhole(t, item.Entry, lease.Entries[0].Path)
	assert.True(t, n.shot(item).Held)
	require.NoError(t, unix.Unmount(target, 0))
	require.NoError(t, n.Release("h"))
}

func command(t *testing.T, program string, args ...string) {
	output, err := exec.Command(need.Program(t, program), args...).CombinedOutput()
	assert.NoError(t, err, "%s", output)
}

func mountImage(t *testing.T, image string) string {
	dir := t.TempDir()
	// With no commits of its own, the filesystem writes only what it is told to.
	if output, err := exec.Command(need.Program(t, "mount"), "-o", "loop,commit=600,noinit_itable", image, dir).CombinedOutput(); err != nil {
		need.Missing(t, "a loop device: "+string(output))
	}
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// A copy of a mounted ext4 image has only what reached the device, as after a power loss.
func TestPowerLoss(t *testing.T) {
	need.Root(t)
	for _, kind := range []content.Kind{content.File, content.Archive} {
		t.Run(string(kind), func(t *testing.T) {
			images := t.TempDir()
			image := images + "/live"
			command(t, "mkfs.ext4", "-q", "-b4096", "-Elazy_journal_init=0", image, "16M")
			dir := mountImage(t, image)
			var cuts []string
			cut := func(string) {
				// Another writer's fsync commits the journal, with all our names and sizes, but not our data.
				assert.NoError(t, os.WriteFile(fmt.Sprint(dir, "/log", len(cuts)), nil, 0o600))
				assert.NoError(t, fsync(fmt.Sprint(dir, "/log", len(cuts))))
				cuts = append(cuts, fmt.Sprint(images, "/", len(cuts)))
				command(t, "cp", "--sparse=always", image, cuts[len(cuts)-1])
			}
			n := openNode(t, Config{Disks: ampleDisks(dir), beforeWrite: func(step string) {
				if step == "flush" || step == "rename entry" || step == "flush parent" || step == "make view" {
					cut(step)
				}
			}})
			item := itemOf(kind, "a", 300*kib)
			_, err := n.try(holdOf("h", item), func(ctx context.Context, e content.Entry, staging *Staging) error {
				for i := 0; kind == content.Archive && i < fewFiles; i++ {
					assert.NoError(t, os.MkdirAll(fmt.Sprint(staging.DataPath(), "/", i), 0o755))
				}
				return n.write(ctx, e, staging)
			})
			require.NoError(t, err)

			var present []int
			for _, image := range cuts {
				after := openNode(t, Config{Disks: ampleDisks(mountImage(t, image))})
				present = append(present, len(after.Keys()))
				assert.Equal(t, after.has(item), after.get(holdOf("after", item)).Entries[0].Hit)
			}
			assert.Equal(t, []int{0, 0, 1, 1}, present)
		})
	}
}
