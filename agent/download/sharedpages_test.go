package download

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/jobcache/jobcache/agent/budget"
	"github.com/jobcache/jobcache/agent/store/pages"
	"github.com/jobcache/jobcache/internal/content"
)

type memoryCache struct{ sync.Map }

func (c *memoryCache) Has(number int64) bool { return c.Read(number) != nil }

func (c *memoryCache) Put(number int64, data []byte) bool { c.Store(number, data); return true }

func (c *memoryCache) Read(number int64) []byte {
	value, _ := c.Load(number)
	data, _ := value.([]byte)
	return data
}

// network stands in for peer.PageClient, and delays each message at random.
type network struct {
	nodes []*Pages
	self  int
	delay func()
	// broken fails each transfer after the peer has offered the page.
	broken bool
}

func (n network) Find(first int64, count int) []func([]byte) error {
	getters := make([]func([]byte) error, count)
	for index, node := range n.nodes {
		n.delay()
		for i := range getters {
			number := first + int64(i)
			if index == n.self || getters[i] != nil || !node.HasPage(context.Background(), "", number, index < n.self) {
				continue
			}
			getters[i] = func(into []byte) error {
				n.delay()
				if copy(into, node.Page(context.Background(), "", number)()) < len(into) || n.broken {
					clear(into)
					return errors.New("broken")
				}
				return nil
			}
		}
	}
	return getters
}

func TestNodesThatReadTheSamePagesFetchEachOnce(t *testing.T) {
	const count = 9
	file := File{Blob: content.Blob{Version: "1", Size: count*pages.Size - 5}, FirstPage: 3}
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			random, broken := rand.New(rand.NewPCG(seed, 0)), seed == 0
			delay := func() {
				mu.Lock()
				pause := time.Duration(random.IntN(5)) * time.Millisecond
				mu.Unlock()
				time.Sleep(pause)
			}
			var fetched atomic.Int64
			from := func(_ context.Context, offset, length int64) (io.Reader, error) {
				delay()
				fetched.Add(length)
				return part(data, offset, length), nil
			}
			nodes := make([]*Pages, 4)
			for i := range nodes {
				cache := &memoryCache{}
				nodes[i] = &Pages{Cache: func(content.Key) PageCache { return cache }}
			}
			var reading sync.WaitGroup
			for i, node := range nodes {
				r := readerOf(t, node, budget.New(budget.Machine{}, 0), "", from)
				r.Cache, r.Peers = node.Cache(""), network{nodes, i, delay, broken}
				reading.Go(func() {
					delay()
					r.Prefetch(file, int64(i), count)
					for index, want := range slices.Collect(slices.Chunk(data[:file.Blob.Size], pages.Size)) {
						got, err := r.Await(file, r.Demand(file, int64(index)))
						assert.NoError(t, err)
						assert.True(t, bytes.Equal(want, got), "seed %d, page %d", seed, index)
					}
				})
			}
			reading.Wait()
			if !broken {
				assert.Equal(t, file.Blob.Size, fetched.Load(), "seed %d", seed)
			}
			time.Sleep(time.Minute) // Pages linger.
		})
	}
}
