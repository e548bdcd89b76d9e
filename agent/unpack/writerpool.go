package unpack

import (
	"context"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	bufferSize = 256 << 10
	// A batch of neighbours costs one hand-over, and tends to keep workers out of each other's directories.
	batchFiles = 64
	// maxPendingBytes bounds the memory spent on the names of files that were handed over.
	maxPendingBytes = 1 << 20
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
	// buf has the bytes of files that came from a stream. It may be nil.
	buf *buffer
}

// writerPool writes regular files in parallel. One goroutine calls its methods, and keeps the
// archive's order by calling waitFor before it touches a name.
type writerPool struct {
	ctx context.Context
	// fail must end ctx.
	fail    context.CancelCauseFunc
	disk    *disk
	workers errgroup.Group

	next         batch
	pending      map[string]struct{}
	pendingBytes int
}

func newWriterPool(ctx context.Context, fail context.CancelCauseFunc, d *disk) *writerPool {
	p := &writerPool{ctx: ctx, fail: fail, disk: d, pending: map[string]struct{}{}}
	p.workers.SetLimit(runtime.GOMAXPROCS(0))
	return p
}

// allocate returns room for the bytes of the file that is added next. Its size is at most bufferSize.
func (p *writerPool) allocate(size int64) []byte {
	if p.next.bytes+size > bufferSize {
		p.send()
	}
	if p.next.buf == nil {
		p.next.buf = buffers.Get().(*buffer)
	}
	return p.next.buf[p.next.bytes:][:size]
}

func (p *writerPool) add(f file) error {
	p.next.files = append(p.next.files, f)
	p.next.bytes += f.size
	p.pending[f.name] = struct{}{}
	p.pendingBytes += len(f.name) + mapEntryBytes
	if p.pendingBytes > maxPendingBytes {
		return p.flush()
	}
	if len(p.next.files) == batchFiles || p.next.bytes >= bufferSize {
		p.send()
	}
	return nil
}

// send hands the next batch to a worker, once one is free.
func (p *writerPool) send() {
	b := p.next
	p.next = batch{}
	p.workers.Go(func() error {
		for i := 0; i < len(b.files) && p.ctx.Err() == nil; i++ {
			if err := p.disk.writeFile(b.files[i].name, b.files[i].mtime, b.files[i].fill); err != nil {
				p.fail(err)
			}
		}
		if b.buf != nil {
			buffers.Put(b.buf)
		}
		return nil
	})
}

// waitFor returns once any file that was added under name is written.
func (p *writerPool) waitFor(name string) error {
	if _, found := p.pending[name]; found {
		return p.flush()
	}
	return nil
}

// flush returns once every file that was added is written.
func (p *writerPool) flush() error {
	p.send()
	_ = p.workers.Wait() // Workers report to fail.
	clear(p.pending)
	p.pendingBytes = 0
	return context.Cause(p.ctx)
}
