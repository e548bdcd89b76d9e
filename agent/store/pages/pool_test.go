package pages

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/store/room"
)

// fixture is a set with unlimited room, and a clock that advances at each reading.
type fixture struct {
	Handle
	set     *Set
	clock   int64
	writers sync.WaitGroup
}

func load(t *testing.T, dir string) *fixture {
	f := &fixture{Handle: new(Index).Handle("key")}
	pool := &Pool{
		Dropped: func(error) {},
		Now: func() time.Time {
			f.clock++
			return time.Unix(0, f.clock)
		},
		Admit: func(_ *Set, _ room.Space, add func() bool) func() {
			require.True(t, add())
			f.writers.Add(1)
			return f.writers.Done
		},
	}
	var err error
	f.set, err = pool.Load(dir, "")
	require.NoError(t, err)
	f.set.Assign("tenant")
	f.index.Publish(f.key, f.set)
	t.Cleanup(f.writers.Wait)
	return f
}

func TestCandidatesAreAlwaysInTheOrderOfLastUse(t *testing.T) {
	f, random, lastUse := load(t, t.TempDir()), rand.New(rand.NewPCG(1, 2)), map[int64]int{}
	for step := range 1000 {
		number := random.Int64N(60)
		if file := f.Open(number); file != nil {
			file.Close(nil)
		} else {
			require.True(t, f.Put(number, []byte("data")))
		}
		lastUse[number] = step
		order := slices.SortedFunc(maps.Keys(lastUse), func(a, b int64) int { return cmp.Compare(lastUse[a], lastUse[b]) })
		order = order[:1+random.IntN(len(order))]
		var got []int64
		for c := range f.set.group.Candidates {
			for _, p := range c.ID.(Batch) {
				got = append(got, p.number)
			}
			if len(got) >= len(order) {
				break
			}
		}
		require.Equal(t, order, got[:len(order)])
		require.LessOrEqual(t, len(got), len(order)+len(order)/batchShare)
		if random.IntN(4) == 0 {
			Batch{f.find(order[0])}.Unlist().Delete()
			delete(lastUse, order[0])
		}
		bytes, _ := f.set.pool.Usage()
		require.EqualValues(t, len(lastUse)*(4096+nameBytes), bytes)
	}
}

func TestLoadKeepsOneCopyOfAPageAndChecksItOnce(t *testing.T) {
	dir := t.TempDir()
	first, second := load(t, dir), load(t, dir)
	second.clock = 100
	require.True(t, first.Put(1, []byte("data")) && second.Put(1, []byte("data")) && first.Put(2, []byte("torn")))
	require.NoError(t, os.WriteFile(first.find(2).path(), []byte("t\x00\x00\x00"), 0o600))

	f := load(t, dir)
	assert.Nil(t, f.Open(2))
	for _, want := range []string{"data", ""} {
		file := f.Open(1)
		assert.Equal(t, want, string(file.Data))
		file.Close(nil)
	}
	files, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, files, 1)
}
