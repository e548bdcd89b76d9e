package fill

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	testorigin "github.com/jobcache/jobcache/test/origin"
)

func TestInodesAreReserved(t *testing.T) {
	members := files{}
	for i := range 300 {
		members[fmt.Sprint("d", i%30, "/", i)] = ""
	}
	const used = 300 + 30
	for name, fill := range map[string]func(*testStaging) error{
		"a directory": func(s *testStaging) error { return newBucket(t).put(members).fill(t.Context(), s) },
		"a layer":     func(s *testStaging) error { return newBucket(t).layer("l", members).fill(t.Context(), s) },
		"an archive": func(s *testStaging) error {
			return newSite(t, nil).publish(t, tarGzOf(t, members)).fill(t.Context(), s, anArchive)
		},
	} {
		s := newStage(t)
		require.NoError(t, fill(s))
		assert.GreaterOrEqual(t, s.inodes.Load(), int64(used), name)
		assert.Less(t, s.inodes.Load(), int64(used*1.1), name)
	}
}

func TestLayerWithAVeryLongPath(t *testing.T) {
	name := strings.Repeat(strings.Repeat("d", 200)+"/", 20) + strings.Repeat("f", 30)
	dir, first, next := newBucket(t).layer("l", files{name: "found"}), newStage(t), newStage(t)
	next.predecessor = first
	for _, s := range []*testStaging{first, first, next} { // anew, over its own remains, and by linking
		require.NoError(t, dir.fill(t.Context(), s))
		root, err := os.OpenRoot(s.DataPath())
		require.NoError(t, err)
		data, err := root.ReadFile(name)
		require.NoError(t, err)
		require.NoError(t, root.Close())
		assert.Equal(t, "found", string(data))
	}
}

func TestPauseClosesTheConnectionsAndLosesNothing(t *testing.T) {
	var open atomic.Int64
	site := newSite(t, func(w http.ResponseWriter, r *http.Request, _ int64, plain *testorigin.Server) {
		open.Add(1)
		defer open.Add(-1)
		plain.ServeHTTP(w, r)
	})
	file, s := site.publish(t, large), newStage(t)
	gate := site.Hold("file", int64(len(large)/2))
	done := make(chan error, 1)
	// No stall ends a request here.
	go func() { done <- file.fillWithin(t.Context(), s, time.Hour, time.Hour) }()
	<-gate.Reached()

	s.paused.Store(true)
	require.Eventually(t, func() bool { return open.Load() == 0 }, time.Minute, 10*time.Millisecond)
	gate.Release()
	requests := site.Sent("file").Requests
	assert.Never(t, func() bool { return site.Sent("file").Requests > requests }, 500*time.Millisecond, 50*time.Millisecond)

	s.paused.Store(false)
	require.NoError(t, <-done)
	s.requireFile(t, large)
	assert.InDelta(t, len(large), s.fetched.Load(), 16)
}

func TestPauseSlowsAStreamThatCannotBeResumed(t *testing.T) {
	site := newSite(t, nil)
	site.SetValidators(false)
	file, s := site.publish(t, large), newStage(t)
	site.SetRate(int64(len(large)) / 2)
	done := make(chan error, 1)
	go func() { done <- file.fill(t.Context(), s, aFile) }()
	require.Eventually(t, func() bool { return s.fetched.Load() > 0 }, time.Minute, time.Millisecond)

	s.paused.Store(true)
	assert.Never(t, func() bool { return len(done) > 0 }, 3*time.Second, 50*time.Millisecond)
	s.paused.Store(false)
	require.NoError(t, <-done)
	s.requireFile(t, large)
	assert.EqualValues(t, len(large), s.fetched.Load())
}
