package scrub

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/internal/clock"
)

// useIdlePriority gives the calling goroutine a thread of its own, whose reads the disk serves only when it is idle.
// The thread ends with the goroutine, and the runtime starts no other thread from it.
func useIdlePriority() error {
	runtime.LockOSThread()
	const whoThread, classIdle = 1, 3 << 13
	if _, _, errno := unix.Syscall(unix.SYS_IOPRIO_SET, whoThread, 0, classIdle); errno != 0 {
		return os.NewSyscallError("ioprio_set", errno)
	}
	return nil
}

// openDirect opens a file to be read from the disk itself. The page cache could hide damage, and pods need its room.
func openDirect(dir *os.Root, name string) (io.ReadSeekCloser, error) {
	file, err := dir.OpenFile(name, os.O_RDONLY|unix.O_DIRECT|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.EINVAL) { // Some filesystems have no direct reads.
		return dir.Open(name)
	}
	return file, err
}

// Most disks have no scheduler that knows priorities, so a check also rests for restFactor times as long as it works.
const (
	restFactor = 19
	burst      = 2 * time.Millisecond
	maxRest    = 5 * time.Second
)

// pacer keeps a check to a twentieth of the time of one core and of the disk.
type pacer struct {
	ctx context.Context
	// since is when the last rest ended.
	since time.Time
	read  func(bytes int64)
}

func (p *pacer) open(dir *os.Root, name string) (io.ReadSeekCloser, error) {
	file, err := openDirect(dir, name)
	return &pacedFile{ReadSeekCloser: file, pacer: p}, err
}

func (p *pacer) readFile(path string) ([]byte, error) {
	dir, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	file, err := p.open(dir, filepath.Base(path))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var data bytes.Buffer
	_, err = blob.Copy(&data, file)
	return data.Bytes(), err
}

type pacedFile struct {
	io.ReadSeekCloser
	*pacer
}

func (f *pacedFile) Read(p []byte) (int, error) {
	if worked := time.Since(f.since); worked >= burst {
		if err := clock.Sleep(f.ctx, min(restFactor*worked, maxRest)); err != nil {
			return 0, err
		}
		f.since = time.Now()
	}
	n, err := f.ReadSeekCloser.Read(p)
	f.read(int64(n))
	return n, err
}
