package fusemount

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// With passthrough, the kernel reads a local file in place of ours, and sends no read requests for it.
// It fails an open if a node's open files would then differ in that, or in their local file. So each node has a state,
// which outlives the process in the marker: the number of its open files that we serve, or minus its backing id.

const (
	backingOpen, backingClose = 0x4010e501, 0x4004e502
	// maxBackings bounds the local files that the kernel keeps open for one mount.
	maxBackings = 1 << 16
	// maxNodes have a state. The memory is sparse.
	maxNodes = 1 << 24
)

// opens is the part of a server that handles OPEN and RELEASE.
type opens struct {
	// noMoreBackings is set once the kernel has refused one, or has maxBackings.
	noMoreBackings atomic.Bool
	// interrupts has an *interrupt by request id.
	interrupts sync.Map
}

type interrupt struct {
	ctx    context.Context
	cancel context.CancelFunc
}

// interruptOf serves both the request and its interrupt, since either may be handled first.
func (o *opens) interruptOf(id uint64) *interrupt {
	fresh := &interrupt{}
	fresh.ctx, fresh.cancel = context.WithCancel(context.Background())
	found, _ := o.interrupts.LoadOrStore(id&^resent, fresh)
	return found.(*interrupt)
}

// interrupt ends the wait of an open, which then succeeds without passthrough. Other requests go on.
func (o *opens) interrupt(id uint64) {
	o.interruptOf(id).cancel()
	time.AfterFunc(time.Second, func() { o.interrupts.Delete(id &^ resent) })
}

func (s *server) open(in *fuse.InHeader) {
	// With NOFLUSH, closing a file does not wait for this process, which may be down.
	out := fuse.OpenOut{OpenFlags: fuse.FOPEN_NOFLUSH | fuse.FOPEN_KEEP_CACHE}
	if in.NodeId < maxNodes {
		state := &s.reached.nodes[in.NodeId]
		if state.Load() == 0 && !s.noMoreBackings.Load() {
			s.back(state, s.files.OpenWhole(s.interruptOf(in.Unique).ctx, in.NodeId))
			s.interrupts.Delete(in.Unique &^ resent)
		}
		if backing := countOpen(state); backing > 0 {
			out = fuse.OpenOut{OpenFlags: fuse.FOPEN_NOFLUSH | fuse.FOPEN_PASSTHROUGH, BackingID: backing}
		}
	}
	_ = answer(s.fd, in.Unique, 0, unsafe.Slice((*byte)(unsafe.Pointer(&out)), unsafe.Sizeof(out)))
}

// countOpen returns the node's backing id, or counts one more open file and returns 0.
func countOpen(state *atomic.Int32) (backing int32) {
	for {
		if now := state.Load(); now < 0 {
			return -now
		} else if state.CompareAndSwap(now, now+1) {
			return 0
		}
	}
}

// back gives a node a local file, which may be nil, unless the node has been opened meanwhile.
func (s *server) back(state *atomic.Int32, whole *os.File) {
	if whole == nil {
		return
	}
	defer whole.Close()
	backing := fuse.BackingMap{Fd: int32(whole.Fd())}
	id, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(s.fd), backingOpen, uintptr(unsafe.Pointer(&backing)))
	if errno != 0 || id >= maxBackings {
		s.noMoreBackings.Store(true)
	}
	if errno == 0 && !state.CompareAndSwap(0, -int32(id)) {
		_ = unix.IoctlSetPointerInt(s.fd, backingClose, int(id))
	}
}

// release does not count a request that is sent again, as the last server may have. A count that is too high only
// costs passthrough.
func (s *server) release(in *fuse.InHeader) {
	if in.NodeId < maxNodes && in.Unique&resent == 0 && s.reached.nodes[in.NodeId].Load() > 0 {
		s.reached.nodes[in.NodeId].Add(-1)
	}
	_ = answer(s.fd, in.Unique, 0, nil)
}
