package fusemount

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/go-logr/logr"
	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/hanwen/go-fuse/v2/splice"
	"golang.org/x/sys/unix"
)

const (
	opOpen, opRead, opRelease, opInterrupt = 14, 15, 18, 36
	headerSize                             = 16
	// maxWrite only sets the least size of a request's buffer, as nothing is ever written.
	maxWrite, requestSize = 4 << 10, 8 << 10
	maxBackground         = 64
	// maxWorkers bounds the memory that one mount's readers can tie up, and maxIdle the threads that wait for them.
	maxWorkers, maxIdle = 256, 3
)

// FileSystem is what a mount shows. Its node ids must be the same in every process, and it may hand out no file handles.
type FileSystem interface {
	fuse.RawFileSystem
	// ReadFile takes the place of Read. It returns the bytes, which may be a part of buf, unless reply.Splice has sent them.
	ReadFile(node uint64, offset int64, buf []byte, reply *Reply) ([]byte, fuse.Status)
	// OpenWhole is for passthrough. It returns a local file that has all of a node's bytes, or nil. It may wait for one
	// until the context ends.
	OpenWhole(interrupted context.Context, node uint64) *os.File
}

// server reads a connection's requests. It replaces fuse.Server, which cannot take over a connection after its INIT.
// fuse.Server also reads into memory that it has not touched yet. If the process is killed while the kernel faults that
// memory in, the request fails with EIO and cannot be sent again.
type server struct {
	fd            int
	files         FileSystem
	protocol      *fuse.ProtocolServer
	reached       *marker
	workers, idle atomic.Int32
	ended         sync.Once
	opens
}

var replyBuffers = sync.Pool{New: func() any { return new([maxRead + requestSize]byte) }}

func (s *Session) newServer(files FileSystem, log logr.Logger) (*server, error) {
	reached, err := mapMarker(s.Marker)
	if err != nil {
		return nil, err
	}
	fd, err := unix.FcntlInt(s.Device.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		reached.unmap()
		return nil, err
	}
	var disabled uint64
	if reached.nodes == nil {
		disabled = fuse.CAP_PASSTHROUGH
	}
	return &server{fd: fd, files: files, reached: reached, protocol: fuse.NewProtocolServer(files, &fuse.MountOptions{
		MaxWrite: maxRead, MaxBackground: maxBackground, ExplicitDataCacheControl: true,
		DisabledCapabilities: disabled, MaxStackDepth: 1, IDMappedMount: true,
		Logger: slog.NewLogLogger(logr.ToSlogHandler(log.V(2)), slog.LevelInfo),
	})}, nil
}

// start serves the connection until it ends, if begin succeeds.
func (s *server) start(begin func() error) error {
	if err := begin(); err != nil {
		s.close()
		return err
	}
	s.addWorker()
	return nil
}

func (s *server) close() {
	_ = unix.Close(s.fd)
	s.reached.unmap()
	s.ended.Do(s.files.OnUnmount)
}

// answerInit answers INIT, which is a new connection's first request.
func (s *server) answerInit() error {
	request, reply := make([]byte, requestSize), make([]byte, requestSize)
	n, err := unix.Read(s.fd, request)
	if err != nil {
		return err
	}
	n, status := s.protocol.HandleRequest([][]byte{request[:n]}, [][]byte{reply})
	if !status.Ok() {
		return unix.Errno(status)
	}
	out := (*fuse.InitOut)(unsafe.Pointer(&reply[headerSize]))
	out.MaxWrite = maxWrite
	if out.Flags64()&fuse.CAP_PASSTHROUGH != 0 {
		s.reached.nodes[0].Store(1)
	}
	_, err = unix.Write(s.fd, reply[:n])
	return err
}

func (s *server) addWorker() {
	s.workers.Add(1)
	s.idle.Add(1)
	go func() {
		s.work()
		if s.workers.Add(-1) == 0 {
			s.close()
		}
	}()
}

func (s *server) work() {
	request := make([]byte, requestSize)
	for i := 0; i < len(request); i += 512 { // Touch the memory: the comment on server says why.
		request[i] = 1
	}
	for {
		n, err := unix.Read(s.fd, request)
		if errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ECONNABORTED) {
			s.ended.Do(s.files.OnUnmount) // Other workers may be waiting for the reads that this cancels.
			return
		}
		if err != nil { // A signal came, or the request was withdrawn.
			continue
		}
		if s.idle.Add(-1) == 0 && s.workers.Load() < maxWorkers {
			s.addWorker()
		}
		s.handle(request[:n])
		if s.idle.Load() >= maxIdle {
			return
		}
		s.idle.Add(1)
	}
}

// handle ignores a failure to answer, which only means that the request or the connection is gone.
func (s *server) handle(request []byte) {
	in := (*fuse.ReadIn)(unsafe.Pointer(&request[0]))
	passthrough := s.reached.passthrough()
	if in.Opcode == opInterrupt && passthrough {
		s.interrupt((*fuse.InterruptIn)(unsafe.Pointer(in)).Unique)
		return
	}
	if in.Opcode == opInterrupt {
		// Any signal causes an interrupt, and a page fault that is answered with EINTR becomes SIGBUS.
		// After ENOSYS, the kernel sends no more interrupts.
		_ = answer(s.fd, in.Unique, -int32(fuse.ENOSYS), nil)
		return
	}
	s.reached.id.Store(in.Unique &^ resent)
	buf := replyBuffers.Get().(*[maxRead + requestSize]byte)
	defer replyBuffers.Put(buf)
	if passthrough && in.Opcode == opOpen {
		s.open(&in.InHeader)
	} else if passthrough && in.Opcode == opRelease {
		s.release(&in.InHeader)
	} else if in.Opcode == opRead {
		reply := Reply{fd: s.fd, id: in.Unique}
		data, status := s.files.ReadFile(in.NodeId, int64(in.Offset), buf[:in.Size], &reply)
		if !reply.sent {
			_ = answer(s.fd, in.Unique, -int32(status), data)
		}
	} else if n, status := s.protocol.HandleRequest([][]byte{request}, [][]byte{buf[:]}); !status.Ok() {
		_ = answer(s.fd, in.Unique, -int32(status), nil)
	} else if n > 0 {
		_, _ = unix.Write(s.fd, buf[:n])
	}
}

func header(id uint64, code int32, dataSize int) []byte {
	header := make([]byte, headerSize)
	binary.NativeEndian.PutUint32(header[0:], uint32(headerSize+dataSize))
	binary.NativeEndian.PutUint32(header[4:], uint32(code))
	binary.NativeEndian.PutUint64(header[8:], id)
	return header
}

// answer writes a request's result, or with the id 0 a notification.
func answer(fd int, id uint64, code int32, data []byte) error {
	_, err := unix.Writev(fd, [][]byte{header(id, code, len(data)), data})
	return err
}

// Reply lets a FileSystem answer one read with the contents of files.
type Reply struct {
	fd   int
	id   uint64
	sent bool
}

// Extent is a part of an open file.
type Extent struct {
	FD, Length int
	Offset     int64
}

// Splice answers with extents, with no copy through this process, and reports whether it did.
// It does not if a file is short, which the kernel would take for the end of the data.
func (r *Reply) Splice(extents []Extent) bool {
	pipe, err := splice.Get()
	if err != nil {
		return false
	}
	defer splice.Done(pipe)
	size := 0
	for _, e := range extents {
		size += e.Length
	}
	if pipe.Grow(2*maxRead) != nil { // Each piece takes a page of the pipe, however small.
		return false
	}
	if n, _ := pipe.Write(header(r.id, 0, size)); n != headerSize {
		return false
	}
	for _, e := range extents {
		if n, _ := pipe.LoadFromAt(uintptr(e.FD), e.Length, e.Offset); n != e.Length {
			return false
		}
	}
	_, err = pipe.WriteTo(uintptr(r.fd), headerSize+size)
	r.sent = err == nil
	return r.sent
}
