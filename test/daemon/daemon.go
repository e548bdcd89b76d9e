// Package daemon runs a server program for the duration of a test.
package daemon

import (
	"bytes"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Run starts cmd and waits until it is ready. It is killed when the test, or its process, ends.
func Run(t testing.TB, cmd *exec.Cmd, ready func() bool) {
	t.Helper()
	var log bytes.Buffer
	cmd.Stderr = &log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread() // Pdeathsig fires when the thread that forked ends.
		defer close(exited)
		started <- cmd.Start()
		_ = cmd.Wait()
	}()
	require.NoError(t, <-started)
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-exited
		if t.Failed() {
			t.Logf("the log of %s:\n%s", cmd.Path, &log)
		}
	})
	for deadline := time.After(3 * time.Minute); !ready(); {
		select {
		case <-exited:
			t.Fatalf("%s ended before it was ready: %v", cmd.Path, cmd.ProcessState)
		case <-deadline:
			t.Fatalf("%s did not come up", cmd.Path)
		case <-time.After(20 * time.Millisecond):
		}
	}
}
