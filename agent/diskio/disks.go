// Package diskio writes large downloads at the speed of the disk, and leaves the node's pods their memory and a short
// queue at that disk.
package diskio

import (
	"context"
	"sync"
	"sync/atomic"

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
	// fast is set once the disk has taken a write at fastRate.
	fast atomic.Bool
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
