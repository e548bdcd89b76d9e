package download

import (
	"bytes"
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/content"
)

// noCache has no pages, and takes all until it is blocked.
type noCache struct{ blocked chan struct{} }

func (noCache) Has(int64) bool { return false }

func (c noCache) Put(int64, []byte) bool {
	if c.blocked != nil {
		<-c.blocked
	}
	return true
}

var huge = File{Blob: content.Blob{Version: "1", Size: 1 << 40}}

func zeros(_ context.Context, _, length int64) (io.Reader, error) {
	return bytes.NewReader(make([]byte, length)), nil
}

func stalled(ctx context.Context, _, _ int64) (io.Reader, error) { return waiting{ctx: ctx}, nil }

func readerOf(t *testing.T, node *Pages, shared *budget.Budget, key content.Key, from opener) *PageReader {
	return &PageReader{
		Lifetime: t.Context(), Pages: node, Key: key, Cache: noCache{}, Origin: from.origin(shared), ReadAhead: shared.ReadAhead.Share(&budget.User{}), Patience: time.Minute,
	}
}

func TestAStalledReaderLeavesReadAheadToOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, shared := &Pages{}, budget.New(budget.Machine{}, 0)
		hogged, _ := readerOf(t, node, shared, "a", stalled).Prefetch(huge, 0, 1000)
		assert.Len(t, hogged, 60)
		started, _ := readerOf(t, node, shared, "b", zeros).Prefetch(huge, 0, 1000)
		assert.Len(t, started, 12)
	})
}

func TestOneTenantsStalledSourceDelaysAnothersReadOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, shared, start := &Pages{}, budget.New(budget.Machine{}, 0), time.Now()
		readerOf(t, node, shared, "public", stalled).Demand(huge, 7)
		other := readerOf(t, node, shared, "public", zeros)
		got, err := other.Await(huge, other.Demand(huge, 7))
		require.NoError(t, err)
		assert.Len(t, got, pages.Size)
		assert.Equal(t, sharedWait, time.Since(start))
	})
}

func TestPagesDoNotPileUpBehindASlowDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, blocked := &Pages{}, make(chan struct{})
		reader := readerOf(t, node, budget.New(budget.Machine{}, 0), "a", zeros)
		reader.Cache = noCache{blocked}
		for index := range int64(2 * maxUnstored) {
			_, err := reader.Await(huge, reader.Demand(huge, index))
			require.NoError(t, err)
		}
		time.Sleep(2 * linger)
		node.mu.Lock()
		assert.Len(t, node.byID, maxUnstored)
		node.mu.Unlock()
		close(blocked)
	})
}

func (noCache) Read(int64) []byte { return nil }
