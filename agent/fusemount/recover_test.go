package fusemount

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/test/need"
)

const greeting = "hello"

// forgetful is one file. It never answers its first read, as if its process had died.
type forgetful struct {
	fuse.RawFileSystem
	reads     atomic.Int64
	lost, end chan struct{}
}

func (*forgetful) GetAttr(_ <-chan struct{}, _ *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Attr = fuse.Attr{Mode: unix.S_IFREG | 0o444, Size: uint64(len(greeting)), Nlink: 1}
	return fuse.OK
}

func (f *forgetful) ReadFile(uint64, int64, []byte, *Reply) ([]byte, fuse.Status) {
	if f.reads.Add(1) == 1 {
		close(f.lost)
		<-f.end
	}
	return []byte(greeting), fuse.OK
}

func (*forgetful) OpenWhole(context.Context, uint64) *os.File { return nil }

func TestALostReadIsRecovered(t *testing.T) {
	need.Root(t)
	defer func(code int32) { notifyResend = code }(notifyResend)
	for name, code := range map[string]int32{"sent again": notifyResend, "answered blind, as before Linux 6.9": 999} {
		t.Run(name, func(t *testing.T) {
			notifyResend = code
			path := filepath.Join(t.TempDir(), "file")
			require.NoError(t, os.WriteFile(path, nil, 0o600))
			files := &forgetful{RawFileSystem: fuse.NewDefaultRawFileSystem(), lost: make(chan struct{}), end: make(chan struct{})}
			session, err := Mount(path, Options{}, files, logr.Discard())
			require.NoError(t, err)
			defer func() { assert.NoError(t, unix.Unmount(path, unix.MNT_DETACH)) }()
			defer close(files.end)

			resumed := make(chan error)
			go func() {
				<-files.lost
				resumed <- session.Resume(files, logr.Discard())
			}()
			read, err := exec.Command("cat", path).Output()
			require.NoError(t, err)
			assert.Equal(t, greeting, string(read))
			assert.NoError(t, <-resumed)
		})
	}
}
