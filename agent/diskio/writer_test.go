package diskio

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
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

func setLimited(w *Writer) {
	w.disk.pageCache.mu.Lock()
	defer w.disk.pageCache.mu.Unlock()
	w.disk.pageCache.limitedAt = time.Now().Add(time.Hour)
}

func TestReadersBehindAnyMixOfWritesGetTheRightBytes(t *testing.T) {
	data := noise(6*part + 777)
	for _, caching := range []Caching{CacheAlways, CacheWhileItKeepsUp, CacheNever} {
		file := onDisk(t, len(data))
		w, err := NewDisks(part).NewWriter(file, caching)
		require.NoError(t, err)
		var group errgroup.Group
		for start := 0; start < len(data); start += part {
			group.Go(func() error {
				random, end := rand.New(rand.NewPCG(uint64(start), 0)), min(start+part, len(data))
				for at := start; at < end; {
					length := min([]int{block, block, alignment, block - at%alignment, 1000}[random.IntN(5)], end-at)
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
				defer setLimited(w)
				return w.Finish(int64(start), part)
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
	data := noise(2 * part)
	for name, c := range map[string]struct {
		caching Caching
		// limited is whether the page cache becomes the limit half-way.
		limited bool
		cached  int
	}{
		"read again at once": {CacheAlways, true, 2 * part},
		"too large":          {CacheNever, false, 0},
		"a slow download":    {CacheWhileItKeepsUp, false, 2 * part},
		"a fast download":    {CacheWhileItKeepsUp, true, part},
	} {
		file := onDisk(t, len(data))
		w, err := NewDisks(part).NewWriter(file, c.caching)
		require.NoError(t, err)
		for at := 0; at < len(data); at += part {
			_, err := w.WriteAt(data[at:at+part], int64(at))
			require.NoError(t, err)
			require.NoError(t, w.Finish(int64(at), part))
			if c.limited {
				setLimited(w)
			}
		}
		require.NoError(t, w.Close())
		assert.InDelta(t, c.cached, cachedBytes(t, file, len(data)), block, name)
	}
}

func TestThePageCacheIsTheLimitOnlyWhileWritesMostlyCopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var load pageCacheLoad
		write := func(waiting time.Duration) bool {
			for range 2 * sampleBytes / block {
				time.Sleep(waiting)
				load.enter()
				time.Sleep(100 * time.Microsecond)
				load.leave(block)
			}
			return load.isLimit()
		}
		assert.False(t, write(time.Millisecond))
		time.Sleep(time.Hour)
		assert.True(t, write(time.Microsecond))
		assert.False(t, write(10*time.Millisecond))
	})
}

func TestFitsInMemory(t *testing.T) {
	assert.True(t, FitsInMemory(1<<20))
	assert.False(t, FitsInMemory(1<<50))
}
