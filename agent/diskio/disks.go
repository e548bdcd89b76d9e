// Package diskio writes large downloads at the speed of the disk, and leaves the node's pods their memory and a short
// queue at that disk.
package diskio

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/semaphore"
)

// Disks is what a node knows of its disks. It is safe for concurrent use.
type Disks struct {
	queueBytes int64
	// byDevice has a *disk for each device number.
	byDevice sync.Map
}

// NewDisks returns Disks that each have at most queueBytes on their way to them.
func NewDisks(queueBytes int64) *Disks { return &Disks{queueBytes: queueBytes} }

type disk struct {
	queue      *semaphore.Weighted
	queueBytes int64
	pageCache  pageCacheLoad
}

func (d *Disks) of(device uint64) *disk {
	found, _ := d.byDevice.LoadOrStore(device, &disk{queue: semaphore.NewWeighted(d.queueBytes), queueBytes: d.queueBytes})
	return found.(*disk)
}

// enqueue waits until that many more bytes may be on their way to the disk. The caller then calls done.
func (d *disk) enqueue(bytes int64) (done func()) {
	bytes = min(bytes, d.queueBytes)
	_ = d.queue.Acquire(context.Background(), bytes) // Like a write, it cannot be cancelled.
	return func() { d.queue.Release(bytes) }
}

const (
	// A sample is of sampleBytes, and counts only if those come within maxSample. It is long enough to outlast
	// a burst, such as many connections delivering at once.
	sampleBytes, maxSample = 128 << 20, time.Second
	// maxBusy is the share of the time above which the page cache is the limit.
	maxBusy = 0.9
)

// pageCacheLoad tells whether copying into the page cache is what limits the writes to one disk.
// It is not while they mostly wait for the network, or for the disk to take earlier writes.
type pageCacheLoad struct {
	mu sync.Mutex
	// writers have been copying without a break since busySince.
	writers   int
	busySince time.Time
	// The current sample began at began, and has so many bytes and so much busy time.
	began time.Time
	bytes int
	busy  time.Duration
	// limitedAt is when the last sample ended that was mostly busy.
	limitedAt time.Time
}

func (l *pageCacheLoad) enter() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.writers++; l.writers == 1 {
		l.busySince = time.Now()
	}
	if l.writers == 1 && (l.bytes == 0 || time.Since(l.began) > maxSample) {
		l.began, l.bytes, l.busy = l.busySince, 0, 0
	}
}

func (l *pageCacheLoad) leave(bytes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	l.writers, l.bytes, l.busy, l.busySince = l.writers-1, l.bytes+bytes, l.busy+now.Sub(l.busySince), now
	if l.bytes >= sampleBytes {
		if l.busy.Seconds() > maxBusy*now.Sub(l.began).Seconds() {
			l.limitedAt = now
		}
		l.began, l.bytes, l.busy = now, 0, 0
	}
}

func (l *pageCacheLoad) isLimit() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.limitedAt) < maxSample
}

// FitsInMemory reports whether that many bytes can stay in the page cache and leave most of it to others.
func FitsInMemory(bytes int64) bool {
	const share = 4
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return false
	}
	memory, err := proc.Meminfo()
	return err == nil && memory.MemAvailableBytes != nil && uint64(max(bytes, 0)) <= *memory.MemAvailableBytes/share
}
