package spill_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/spill"
)

func filesIn(t *testing.T, path string) int {
	entries, err := os.ReadDir(path)
	require.NoError(t, err)
	return len(entries)
}

func TestABufferActsLikeASlice(t *testing.T) {
	path := t.TempDir()
	dir := spill.NewDir(path, 1<<30)
	source := rand.NewChaCha8([32]byte{1})
	random, buffer := rand.New(source), dir.NewBuffer()
	var want []byte
	for range 300 {
		data := make([]byte, 1+random.IntN(20_000))
		_, _ = source.Read(data)
		_, err := buffer.Write(data)
		require.NoError(t, err)
		want = append(want, data...)

		at := max(0, len(want)-len(data)-random.IntN(spill.MemoryLimit))
		require.NoError(t, buffer.Overwrite(data, int64(at)))
		copy(want[at:], data)

		at = max(0, at-random.IntN(len(data)))
		_, err = buffer.ReadAt(data, int64(at))
		require.NoError(t, err)
		require.Equal(t, want[at:at+len(data)], data)
	}
	assert.Less(t, buffer.Memory(), 2*spill.MemoryLimit)
	require.NoError(t, buffer.Trim())
	got, err := io.ReadAll(buffer.Reader())
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.EqualValues(t, len(want), dir.Used())

	buffer.Close()
	buffer.Close()
	assert.Zero(t, dir.Used())
	assert.Zero(t, filesIn(t, path))
}

func TestADirKeepsToItsLimit(t *testing.T) {
	path, chunk := t.TempDir(), make([]byte, 2*spill.MemoryLimit)
	dir := spill.NewDir(path, int64(len(chunk)))
	first, second := dir.NewBuffer(), dir.NewBuffer()
	_, err := first.Write(chunk)
	require.NoError(t, err)
	_, err = second.Write(chunk)
	require.ErrorIs(t, err, spill.ErrFull)
	assert.Zero(t, second.Size())

	dir.Reclaim = func() bool { first.Close(); return true }
	_, err = second.Write(chunk)
	require.NoError(t, err)
	assert.Equal(t, 1, filesIn(t, path))

	spill.NewDir(path, 1)
	assert.Zero(t, filesIn(t, path), "the next process removes what is left")
}

func TestAMapActsLikeAMap(t *testing.T) {
	path := t.TempDir()
	random, table, want := rand.New(rand.NewPCG(1, 2)), spill.Unnamed(path).NewMap(), map[string]string{}
	defer table.Close()
	const keys = 100_000
	for i := range keys {
		key, value := fmt.Sprint(random.IntN(keys)), fmt.Sprint(i)[1:]
		require.NoError(t, table.Put(key, []byte(value)))
		want[key] = value
	}
	for i := 0; i < keys; i += 7 {
		value, found, err := table.Get(fmt.Sprint(i))
		require.NoError(t, err)
		wanted, there := want[fmt.Sprint(i)]
		require.Equal(t, there, found)
		require.Equal(t, wanted, string(value))
	}
	assert.Zero(t, filesIn(t, path))
}
