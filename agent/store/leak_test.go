package store

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/amount"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

var longPath = strings.Repeat(strings.Repeat("d", 200)+"/", 20) + strings.Repeat("f", 30)

// writeBelow makes a file under a fill's data, however long its path is.
func writeBelow(staging *Staging, name string, size int64) error {
	if err := os.MkdirAll(staging.DataPath(), 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(staging.DataPath())
	if err != nil {
		return err
	}
	defer root.Close()
	return errors.Join(root.MkdirAll(path.Dir(name), 0o755), root.WriteFile(name, make([]byte, size), 0o644))
}

func TestEntryWithAVeryLongPath(t *testing.T) {
	for _, name := range []string{longPath, strings.Repeat("d/", 2040) + "f"} {
		n, item := newNode(t, 20*mib), itemOf(content.Archive, "deep", kib)
		_, err := n.try(holdOf("pod", item), func(_ context.Context, _ content.Entry, staging *Staging) error {
			return writeBelow(staging, name, kib)
		})
		require.NoError(t, err)
		n.restart()
		_, err = n.try(holdOf("pod", item), failWith(errors.New("the copy was taken for damaged")))
		require.NoError(t, errors.Join(err, n.Release("pod")))
		n.pass(time.Hour)
		n.requireChargedAsDuSays()
		assert.Empty(t, append(n.list(entriesDir), n.list(trashDir)...))
	}
}

// requireChargedAsDuSays compares the first disk's charge with a count that shares no code with the store.
func (n *node) requireChargedAsDuSays() {
	n.t.Helper()
	n.settle()
	var directories []string
	for _, area := range []string{entriesDir, stagingDir, packedDir, trashDir} {
		directories = append(directories, n.list(area)...)
	}
	du := func(unit string) (total int64) {
		if len(directories) > 0 {
			output, err := exec.CommandContext(n.t.Context(), "du", append([]string{"-sc", unit}, directories...)...).Output()
			require.NoError(n.t, err)
			fields := strings.Fields(string(output))
			_, err = fmt.Sscan(fields[len(fields)-2], &total)
			require.NoError(n.t, err)
		}
		return total
	}
	require.Equal(n.t, du("--block-size=1"), n.Stats().Disks[0].UsedBytes)
	var inodes int64
	for dir := range n.disks[0].directories {
		inodes += dir.size.Inodes
	}
	require.Equal(n.t, du("--inodes"), inodes)
}

// faultyFills makes fills that reserve, write and end at random.
type faultyFills struct {
	random *rand.Rand
	// mounts are those that fills have left in their data, so that it cannot be deleted.
	mounts []*os.File
}

func (f *faultyFills) next() writer {
	pick := f.random.IntN
	names := []string{"a", "b/c", longPath, strings.Repeat("x/", 40) + "y"}
	endings := []error{
		nil, nil, nil, errAbandoned, unix.ENOSPC, unix.EDQUOT, unix.ENAMETOOLONG, context.Canceled,
		fault.New(fault.SourceUnavailable, "injected"), fault.New(fault.AccessDenied, "injected"),
		fault.New(fault.BadArchive, "injected"), fault.New(fault.SourceChanged, "injected"),
	}
	reserved, name, size := int64(pick(900))*kib, names[pick(len(names))], int64(pick(300))*kib
	ending, packed, stuck := endings[pick(len(endings))], pick(3) == 0, pick(8) == 0
	return func(_ context.Context, _ content.Entry, staging *Staging) error {
		err := errors.Join(staging.Reserve(reserved), writeBelow(staging, name, size))
		if err == nil && packed {
			err = errors.Join(os.MkdirAll(staging.PackedDir(), 0o700), os.WriteFile(staging.PackedDir()+"/spool", make([]byte, size), 0o600))
		}
		if point := staging.ScratchDir() + "/busy"; err == nil && stuck && os.Mkdir(point, 0o700) == nil {
			err = unix.Mount(point, point, "", unix.MS_BIND, "")
			mount, openErr := os.Open(point)
			f.mounts, err = append(f.mounts, mount), errors.Join(err, openErr)
		}
		return errors.Join(err, ending)
	}
}

func (f *faultyFills) unmount(t *testing.T) {
	for _, mount := range f.mounts {
		require.NoError(t, errors.Join(unix.Unmount(fmt.Sprint("/proc/self/fd/", mount.Fd()), unix.MNT_DETACH), mount.Close()))
	}
	f.mounts = nil
}

func TestChargeEqualsWhatIsOnDiskAfterAnyFailure(t *testing.T) {
	for seed := range *modelSeeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			n := openNode(t, Config{Disks: []Disk{{Path: tmpfs(t, "size=2m"), Capacity: amount.Bytes(1500 * kib)}}})
			random := rand.New(rand.NewPCG(uint64(seed), 1))
			fills := &faultyFills{random: random}
			defer fills.unmount(t)
			for range 80 {
				id := fmt.Sprint("pod ", random.IntN(3))
				item := itemOf(content.Archive, fmt.Sprint(random.IntN(6)), 50*kib)
				switch roll := random.IntN(20); {
				case roll < 9:
					_, _ = n.try(holdOf(id, item), fills.next()) // Any outcome will do.
				case roll < 12:
					g := newGate()
					deleted, cancel := context.WithCancel(t.Context())
					cancel()
					_, _ = n.Acquire(deleted, holdOf(id, item), g.after(fills.next()).fill)
					n.until(func() bool { return len(g.arrived) > 0 || n.idleLocked() })
					require.NoError(t, n.Release(id))
					g.open()
				case roll < 15:
					require.NoError(t, n.Release(id))
				case roll < 16:
					n.Purge(item.Key)
				case roll < 17:
					n.restart()
				case roll < 18:
					fills.unmount(t)
				default:
					n.pass(time.Duration(random.IntN(40)) * time.Minute)
				}
				n.requireChargedAsDuSays()
			}
			fills.unmount(t)
			for _, h := range n.Holds() {
				require.NoError(t, n.Release(h.ID))
			}
			n.pass(2 * time.Hour)
			n.requireChargedAsDuSays()
			assert.Zero(t, n.Stats().Disks[0].UsedBytes)
		})
	}
}
