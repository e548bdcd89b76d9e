package unpack

import (
	"bytes"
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
	// partial is set if packed ends within a frame, which is too large for a job.
	partial bool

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

	// current is being read. If it is a job's, that is running[0].
	current io.Reader
	running []*zstdJob
	// next has been gathered, and has not started. end is what ended the gathering for good.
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
		if err != io.EOF { //nolint:errorlint // A wrapped EOF is a failure, not the end.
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
	if _, wasJob := z.current.(*bytes.Reader); wasJob {
		jobMemory().Release(z.running[0].memory)
		z.running[0], z.running = nil, z.running[1:]
	}
	z.startJobs()
	switch job := z.next; {
	case len(z.running) > 0:
		<-z.running[0].done
		z.current = bytes.NewReader(z.running[0].decoded)
		return z.running[0].err
	case job == nil:
		return z.end
	default: // It is partial, or other archives have the memory.
		z.current, z.next = z.stream, nil
		return z.stream.Reset(io.MultiReader(&job.packed, &restOfFrame{frames: z.frames, begun: true}))
	}
}

// startJobs gathers and starts jobs for as long as there are cores and memory for them.
func (z *parallelZstd) startJobs() {
	for len(z.running) <= runtime.GOMAXPROCS(0) {
		if z.next == nil && z.end == nil {
			z.next, z.end = z.gather()
		}
		job := z.next
		if job == nil || job.partial {
			return
		}
		if job.memory = job.most + int64(job.packed.Cap()); !jobMemory().TryAcquire(job.memory) {
			return
		}
		z.running, z.next = append(z.running, job), nil
		go func() {
			defer close(job.done)
			job.decoded, job.err = z.whole.DecodeAll(job.packed.Bytes(), make([]byte, 0, job.most))
		}()
	}
}

// gather reads the next job. At the end of the stream it returns io.EOF, with or without a job.
func (z *parallelZstd) gather() (*zstdJob, error) {
	job, frames := &zstdJob{done: make(chan struct{})}, z.frames
	for before := frames.blocks; !job.partial && (job.most < minJob || !frames.betweenFrames()); {
		job.packed.Grow(zstdMaxBlock)
		room := job.packed.AvailableBuffer()[:zstdMaxBlock]
		n, err := frames.Read(room)
		if err == io.EOF && job.packed.Len() > 0 { //nolint:errorlint // A wrapped EOF is a failure, not the end.
			return job, err
		} else if err != nil {
			return nil, err
		}
		job.packed.Write(room[:n])
		job.most = max((frames.blocks-before)*zstdMaxBlock, int64(job.packed.Len()))
		job.partial = job.most > maxJob
	}
	return job, nil
}

// Close gives back the jobs' memory.
func (z *parallelZstd) Close() error {
	for _, job := range z.running {
		<-job.done
		jobMemory().Release(job.memory)
	}
	z.stream.Close()
	z.whole.Close()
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
