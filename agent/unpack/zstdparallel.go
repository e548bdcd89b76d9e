package unpack

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"runtime"
	"runtime/debug"
	"sync"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/semaphore"
)

// A job is consecutive frames that may decode to between minJob and maxJob bytes. `pzstd -19` writes frames of 32 MiB.
const minJob, maxJob = 2 << 20, 33 << 20

// maxJobMemory bounds the jobs of all archives together, and jobMemory is what they have left of it.
var (
	maxJobMemory = sync.OnceValue(func() int64 {
		const perCore = 12 << 20
		return min(int64(runtime.GOMAXPROCS(0))*perCore, debug.SetMemoryLimit(-1)/2)
	})
	jobMemory = sync.OnceValue(func() *semaphore.Weighted { return semaphore.NewWeighted(maxJobMemory()) })
)

type zstdJob struct {
	packed bytes.Buffer
	// most is an upper bound on what packed decodes to, and memory what the job holds of jobMemory.
	most, memory int64
	// gathered is set once packed has all of its frames.
	gathered bool

	// decoded and err are set before done closes.
	done    chan struct{}
	decoded []byte
	err     error
}

// parallelZstd decodes the frames of a stream on many cores. Only some packers write more than one frame, so the first
// is decoded as it arrives. So is any that is too large for a job.
type parallelZstd struct {
	frames *zstdFrames
	// stream decodes one frame as it arrives, and whole decodes jobs.
	stream, whole *zstd.Decoder

	// current is being read, and holds so much of jobMemory.
	current io.Reader
	memory  int64
	running []*zstdJob
	// next is being gathered. end is what has ended the gathering for good.
	next *zstdJob
	end  error
}

func newParallelZstd(frames *zstdFrames) (io.ReadCloser, error) {
	const stages = 4 // Decoding one frame has no use for more cores.
	stream, streamErr := zstd.NewReader(nil, zstd.WithDecoderConcurrency(stages),
		zstd.WithDecoderLowmem(true), zstd.WithDecoderMaxWindow(maxWindow))
	whole, wholeErr := zstd.NewReader(nil, zstd.WithDecoderConcurrency(0),
		zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderMaxWindow(maxWindow))
	z := &parallelZstd{frames: frames, stream: stream, whole: whole, current: stream}
	if err := errors.Join(streamErr, wholeErr); err != nil {
		return nil, err
	}
	return z, stream.Reset(&restOfFrame{frames: frames})
}

// Read must not be called again after an error.
func (z *parallelZstd) Read(p []byte) (int, error) {
	for {
		n, err := z.current.Read(p)
		if err != io.EOF { // A wrapped EOF is a failure, not the end.
			return n, err
		}
		if n > 0 {
			return n, nil
		}
		if err := z.advance(); err != nil {
			return 0, err
		}
	}
}

// advance replaces current, which has ended.
func (z *parallelZstd) advance() error {
	jobMemory().Release(z.memory)
	z.memory = 0
	z.startJobs()
	if len(z.running) > 0 {
		job := z.running[0]
		z.running[0], z.running = nil, z.running[1:]
		<-job.done
		z.current, z.memory = bytes.NewReader(job.decoded), job.memory
		return job.err
	}
	if z.end != nil || z.frames.ended {
		return cmp.Or(z.end, io.EOF)
	}
	// The next frame is too large for a job, or other archives have the memory.
	job := z.next
	z.current, z.memory, z.next = z.stream, job.memory, nil
	return z.stream.Reset(io.MultiReader(&job.packed, &restOfFrame{frames: z.frames, begun: job.packed.Len() > 0}))
}

// startJobs gathers and starts jobs for as long as there are cores and memory for them.
func (z *parallelZstd) startJobs() {
	for len(z.running) <= runtime.GOMAXPROCS(0) && z.end == nil {
		if z.next == nil {
			z.next = &zstdJob{done: make(chan struct{})}
		}
		job := z.next
		if z.end = z.gather(job); !job.gathered {
			return
		}
		z.running, z.next = append(z.running, job), nil
		go func() {
			defer close(job.done)
			job.decoded, job.err = z.whole.DecodeAll(job.packed.Bytes(), make([]byte, 0, job.most))
		}()
	}
}

// gather adds to a job until it has its frames, or has no room for more. At the end of the stream it returns io.EOF.
func (z *parallelZstd) gather(job *zstdJob) error {
	for job.most < minJob || !z.frames.betweenFrames() {
		// One more block may double the buffer.
		needed := job.most + zstdMaxBlock + 2*int64(job.packed.Len()+zstdMaxBlock)
		if job.most > maxJob || !jobMemory().TryAcquire(needed-job.memory) {
			return nil
		}
		job.memory = needed
		job.packed.Grow(zstdMaxBlock)
		room, before := job.packed.AvailableBuffer()[:zstdMaxBlock], z.frames.blocks
		n, err := z.frames.Read(room)
		if err != nil {
			job.gathered = err == io.EOF //nolint:errorlint // A wrapped EOF is a failure, not the end.
			return err
		}
		job.packed.Write(room[:n])
		job.most = max(job.most+(z.frames.blocks-before)*zstdMaxBlock, int64(job.packed.Len()))
	}
	job.gathered = true
	return nil
}

// Close gives back the jobs' memory.
func (z *parallelZstd) Close() error {
	for _, job := range z.running {
		<-job.done
		jobMemory().Release(job.memory)
	}
	z.stream.Close()
	z.whole.Close()
	if z.next != nil {
		z.memory += z.next.memory
	}
	jobMemory().Release(z.memory)
	return nil
}

// restOfFrame ends where the current frame does or, if none has begun, the next.
type restOfFrame struct {
	frames *zstdFrames
	begun  bool
}

func (r *restOfFrame) Read(p []byte) (int, error) {
	if r.begun && r.frames.betweenFrames() {
		return 0, io.EOF
	}
	r.begun = true
	return r.frames.Read(p)
}
