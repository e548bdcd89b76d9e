package unpack

import (
	"context"
	"runtime"
	"sync"
	"time"
)

const (
	bufferSize = 256 << 10
	maxWorkers = 4
	// A batch of neighbours costs one hand-over, and tends to keep workers out of each other's directories.
	batchFiles = 64
	// maxUnsettledBytes bounds the memory spent on the names of files that were handed over.
	maxUnsettledBytes = 1 << 20
	// mapEntryBytes is about what a name costs in a map, beyond its text.
	mapEntryBytes = 64
)

type buffer = [bufferSize]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// file is a regular file for a worker to write.
type file struct {
	name  string
	mtime time.Time
	size  int64
	fill  func(*output) error
}

type batch struct {
	files []file
	bytes int64
	// held has the bytes of files that came from a stream. It may be nil.
	held *buffer
}

// crew writes regular files in parallel. One goroutine calls its methods, and keeps the
// archive's order by calling settle before it touches a name.
type crew struct {
	ctx      context.Context
	queue    chan batch
	workers  sync.WaitGroup
	inFlight sync.WaitGroup

	next           batch
	unsettled      map[string]struct{}
	unsettledBytes int
}

// startCrew starts the workers. One that fails calls fail, which must end ctx.
func startCrew(ctx context.Context, fail context.CancelCauseFunc, d *disk) *crew {
	workers := min(runtime.GOMAXPROCS(0), maxWorkers)
	c := &crew{ctx: ctx, queue: make(chan batch, workers), unsettled: map[string]struct{}{}}
	for range workers {
		c.workers.Go(func() {
			for b := range c.queue {
				for _, f := range b.files {
					if ctx.Err() != nil {
						break
					}
					if err := d.writeFile(f.name, f.mtime, f.fill); err != nil {
						fail(err)
					}
				}
				if b.held != nil {
					buffers.Put(b.held)
				}
				c.inFlight.Done()
			}
		})
	}
	return c
}

// hold returns room for the bytes of the file that is added next. Its size is at most bufferSize.
func (c *crew) hold(size int64) []byte {
	if c.next.bytes+size > bufferSize {
		c.send()
	}
	if c.next.held == nil {
		c.next.held = buffers.Get().(*buffer)
	}
	return c.next.held[c.next.bytes:][:size]
}

func (c *crew) add(f file) error {
	c.next.files = append(c.next.files, f)
	c.next.bytes += f.size
	c.unsettled[f.name] = struct{}{}
	c.unsettledBytes += len(f.name) + mapEntryBytes
	if c.unsettledBytes > maxUnsettledBytes {
		return c.drain()
	}
	if len(c.next.files) == batchFiles || c.next.bytes >= bufferSize {
		c.send()
	}
	return nil
}

func (c *crew) send() {
	if len(c.next.files) > 0 {
		c.inFlight.Add(1)
		c.queue <- c.next
		c.next = batch{}
	}
}

// settle returns once no worker has name still to write.
func (c *crew) settle(name string) error {
	if _, found := c.unsettled[name]; found {
		return c.drain()
	}
	return nil
}

// drain returns once every file that was added is written.
func (c *crew) drain() error {
	c.send()
	c.inFlight.Wait()
	clear(c.unsettled)
	c.unsettledBytes = 0
	return context.Cause(c.ctx)
}

func (c *crew) stop() {
	close(c.queue)
	c.workers.Wait()
}
