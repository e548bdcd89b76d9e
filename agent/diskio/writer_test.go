package diskio

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const part, block = 4 << 20, 256 << 10

// onDisk returns a file of that size. /var/tmp is on a disk even where /tmp is in memory.
func onDisk(t *testing.T, size int) *os.File {
	dir, err := os.MkdirTemp("/var/tmp", "diskio") //nolint:usetesting // TempDir may be in memory.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	file, err := os.Create(filepath.Join(dir, "file"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	require.NoError(t, unix.Fallocate(int(file.Fd()), 0, 0, int64(size)))
	return file
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestReadersBehindAnyMixOfWritesGetTheRightBytes(t *testing.T) {
	data := noise(6*part + 777)
	for _, caching := range []Caching{Always, IfDiskIsSlow, Never} {
		file := onDisk(t, len(data))
		w, err := NewDisks(part).NewWriter(file, caching)
		require.NoError(t, err)
		var group errgroup.Group
		for start := 0; start < len(data); start += part {
			group.Go(func() error {
				random, end := rand.New(rand.NewPCG(uint64(start), 0)), min(start+part, len(data))
				for at := start; at < end; {
					length := min([]int{block, block, Alignment, block - at%Alignment, 1000}[random.IntN(5)], end-at)
					if _, err := w.WriteAt(data[at:at+length], int64(at)); err != nil {
						return err
					}
					// The kernel reads ahead of this, into what has yet to be written.
					got := make([]byte, length)
					if _, err := file.ReadAt(got, int64(at)); err != nil {
						return err
					}
					assert.True(t, bytes.Equal(data[at:at+length], got), "caching %d, at %d", caching, at)
					at += length
				}
				w.Finish(int64(start), part)
				return nil
			})
		}
		require.NoError(t, group.Wait())
		require.NoError(t, w.Close())
		got, err := os.ReadFile(file.Name())
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data, got), "caching %d", caching)
	}
}

func cachedBytes(t *testing.T, file *os.File, size int) int {
	mapped, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(mapped)) }()
	pages := make([]byte, size/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(size), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	return bytes.Count(pages, []byte{1}) * os.Getpagesize()
}

func TestWhatStaysInThePageCache(t *testing.T) {
	data := noise(part)
	for name, c := range map[string]struct {
		caching Caching
		fast    bool
		// step is so small for a slow disk that no real one can seem fast.
		step, cached int
	}{
		"read again at once":  {Always, true, block, part},
		"too large":           {Never, false, Alignment, 0},
		"later, on fast disk": {IfDiskIsSlow, true, block, 0},
		"later, on slow disk": {IfDiskIsSlow, false, Alignment, part - trialWrites*Alignment},
	} {
		file := onDisk(t, len(data))
		w, err := NewDisks(part).NewWriter(file, c.caching)
		require.NoError(t, err)
		for at := 0; at < len(data); at += c.step {
			w.disk.fast.Store(c.fast)
			_, err := w.WriteAt(data[at:at+c.step], int64(at))
			require.NoError(t, err)
		}
		w.Finish(0, part)
		require.NoError(t, w.Close())
		assert.InDelta(t, c.cached, cachedBytes(t, file, len(data)), block, name)
	}
}

func TestFitsInMemory(t *testing.T) {
	assert.True(t, FitsInMemory(1<<20))
	assert.False(t, FitsInMemory(1<<50))
}
