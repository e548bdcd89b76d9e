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

// marker is the id of a recent request, in memory that outlives the process.
type marker struct {
	id     *atomic.Uint64
	memory []byte
}

const markerSize = 8

func newMarker() (*os.File, error) {
	fd, err := unix.MemfdCreate("jobcache-marker", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "marker")
	return file, file.Truncate(markerSize)
}

func mapMarker(file *os.File) (*marker, error) {
	memory, err := unix.Mmap(int(file.Fd()), 0, markerSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return &marker{id: (*atomic.Uint64)(unsafe.Pointer(&memory[0])), memory: memory}, nil
}

func (m *marker) unmap() { _ = unix.Munmap(m.memory) }
