package fusemount

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// The kernel numbers a connection's requests in steps of two, and sets the top bit of one that it sends again.
	idStep = 2
	resent = 1 << 63
	// A lost request is looked for among this many before the last one that was marked, and after it.
	searchBack, searchOn = 1 << 21, 1 << 10
)

// notifyResend is a variable so that a test can meet the refusal of an older kernel.
var notifyResend int32 = 7

// recoverRequests has the kernel send again the requests that the last server had read and not answered.
// The processes that made them cannot even be killed until they get an answer.
func (s *server) recoverRequests() error {
	if err := answer(s.fd, 0, notifyResend, nil); !errors.Is(err, unix.EINVAL) {
		return err
	}
	// Before Linux 6.9 the kernel cannot do that, so each id that may be waiting is answered with an error.
	// The kernel refuses the answer for an id that is not waiting, and repeats a read-ahead that has failed.
	last := s.reached.id.Load()
	for id := last + searchOn*idStep; id > 0 && id+searchBack*idStep > last; id -= idStep {
		if err := answer(s.fd, id, -int32(unix.EINTR), nil); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}

// marker is memory that outlives the process.
type marker struct {
	// id is that of a recent request.
	id *atomic.Uint64
	// nodes has their states, by id, if the mount was made for passthrough. No node has the id 0, so nodes[0] is used
	// to say that the kernel has agreed to it.
	nodes  []atomic.Int32
	memory []byte
}

const idSize, stateSize = 8, 4

func newMarker(passthrough bool) (*os.File, error) {
	fd, err := unix.MemfdCreate("jobcache-marker", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "marker")
	if passthrough {
		return file, file.Truncate(idSize + maxNodes*stateSize)
	}
	return file, file.Truncate(idSize)
}

func mapMarker(file *os.File) (*marker, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	m := &marker{id: (*atomic.Uint64)(unsafe.Pointer(&memory[0])), memory: memory}
	if len(memory) == idSize+maxNodes*stateSize {
		m.nodes = unsafe.Slice((*atomic.Int32)(unsafe.Pointer(&memory[idSize])), maxNodes)
	}
	return m, nil
}

func (m *marker) passthrough() bool { return m.nodes != nil && m.nodes[0].Load() != 0 }

func (m *marker) unmap() { _ = unix.Munmap(m.memory) }
