// Package fusemount makes read-only FUSE mounts that another process can take over, given their descriptors.
//
// The process that serves a mount must never send it a request. If it were killed at that moment, it would wait
// for its own answer, and so could neither exit nor be replaced.
package fusemount

import (
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"
)

const (
	// maxRead is the largest read request. With its header it fits a pipe of the default limit, and so can be spliced.
	maxRead = 512 << 10
	// kernelReadAhead is also what a page fault on a mapped file reads, so more would slow random reads.
	kernelReadAhead = 1 << 20
)

// Session is a FUSE connection.
type Session struct {
	// Device is /dev/fuse. Marker is shared memory with what the next process must know.
	Device, Marker *os.File
}

// Options say what a mount is.
type Options struct {
	IsDir bool
	// Passthrough has the kernel read the files that FileSystem.OpenWhole returns by itself, if it can.
	Passthrough bool
}

// Available reports whether this node can make FUSE mounts.
func Available() bool {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	return err == nil && unix.Close(fd) == nil
}

// IDMappable reports whether this kernel lets a FUSE mount be id-mapped, as every volume of a pod with hostUsers: false is.
func IDMappable() bool {
	var system unix.Utsname
	_ = unix.Uname(&system) // It fails only for a bad pointer.
	release, err := version.ParseGeneric(unix.ByteSliceToString(system.Release[:]))
	return err == nil && release.AtLeast(version.MajorMinor(6, 12))
}

// Mount mounts a new connection at path, an existing directory or file, and serves it until its last mount is gone.
func Mount(path string, kind Options, files FileSystem, log logr.Logger) (_ *Session, err error) {
	// os.OpenFile would make the descriptor non-blocking.
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf(
			"this node has no usable /dev/fuse (%w); load the kernel module fuse, or use fetchPolicy Eager", err)
	}
	s := &Session{Device: os.NewFile(uintptr(fd), "/dev/fuse")}
	defer func() {
		if err != nil {
			_, _ = s.Device.Close(), s.Marker.Close()
			_ = unix.Unmount(path, unix.MNT_DETACH)
		}
	}()
	if s.Marker, err = newMarker(kind.Passthrough); err != nil {
		return nil, err
	}
	mode := unix.S_IFREG
	if kind.IsDir {
		mode = unix.S_IFDIR
	}
	const flags = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d",
		fd, mode, maxRead)
	if err := unix.Mount("jobcache", path, "fuse.jobcache", flags, options); err != nil {
		return nil, &fs.PathError{Op: "mount", Path: path, Err: err}
	}
	server, err := s.newServer(files, log)
	if err != nil {
		return nil, err
	}
	if err := server.start(server.answerInit); err != nil {
		return nil, err
	}
	if err := widenReadAhead(path); err != nil {
		log.Error(err, "Sequential on-demand reads will be slower")
	}
	return s, nil
}

// Resume serves a connection whose last server has gone, beginning with the requests that it left unanswered.
func (s *Session) Resume(files FileSystem, log logr.Logger) (err error) {
	if s.Marker == nil {
		if s.Marker, err = newMarker(false); err != nil {
			return err
		}
	}
	server, err := s.newServer(files, log)
	if err != nil {
		return err
	}
	return server.start(server.recoverRequests)
}

// widenReadAhead must be called after INIT is answered, since that answer can only lower the setting.
func widenReadAhead(path string) error {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, 0, &stat); err != nil {
		return err
	}
	setting := fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", stat.Dev_major, stat.Dev_minor)
	return os.WriteFile(setting, []byte(strconv.Itoa(kernelReadAhead>>10)), 0)
}
