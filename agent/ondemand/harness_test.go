package ondemand_test

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/agent/localize"
	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/schemes"
	"github.com/jobcache/jobcache/internal/source/sourcetest"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/origin"
)

const (
	mib      = 1 << 20
	deadline = time.Minute
)

// node is an agent and a keeper, each a process that can be killed, with an origin and a stand-in for the controller.
type node struct {
	t      *testing.T
	config agentConfig
	origin *origin.Server

	agent, keeper *exec.Cmd
	commands      *json.Encoder
	answers       *bufio.Reader

	mu sync.Mutex
	// items are by JobCache, and tokens are the Secrets by namespace, or by pod for one with a revision of its own.
	items    map[string]item
	tokens   map[string]string
	ended    map[string]bool
	down     bool
	failures []brokerapi.ReadFailure
}

type item struct {
	content.Item
	uri   string
	blobs []content.Blob
}

func newNode(t *testing.T, options ...func(*agentConfig)) *node {
	t.Helper()
	need.Root(t)
	t.Parallel()
	n := &node{t: t, items: map[string]item{}, tokens: map[string]string{}, ended: map[string]bool{}}
	var err error
	n.origin, err = origin.Start("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(n.origin.Down)
	broker := httptest.NewTLSServer(http.HandlerFunc(n.broker))
	t.Cleanup(broker.Close)
	dir, err := os.MkdirTemp("", "od") // t.TempDir is too long for a socket, and closed to other users
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, errors.Join(os.Chmod(dir, 0o755), os.Mkdir(dir+"/keeper", 0o700), os.Mkdir(dir+"/disk", 0o700), os.WriteFile(dir+"/token", nil, 0o600)))
	n.config = agentConfig{
		Dir: dir, BrokerURL: broker.URL, CA: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: broker.Certificate().Raw}),
		Capacity: 1 << 30, Patience: deadline,
	}
	for _, option := range options {
		option(&n.config)
	}
	t.Cleanup(func() {
		points, _ := filepath.Glob(dir + "/keeper/mounts/*")
		for _, point := range points {
			require.NoError(t, mount.Detach(point))
		}
	})
	n.startKeeper()
	n.startAgent()
	return n
}

func (n *node) spawn(role string) *exec.Cmd {
	config, err := json.Marshal(n.config)
	require.NoError(n.t, err)
	cmd := exec.Command("/proc/self/exe", string(config))
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role, "GORACE=halt_on_error=1 atexit_sleep_ms=0"), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	n.t.Cleanup(func() { kill(cmd) })
	return cmd
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

func (n *node) startKeeper() {
	n.keeper = n.spawn("keeper")
	require.NoError(n.t, n.keeper.Start())
}

func (n *node) startAgent() {
	n.agent = n.spawn("agent")
	in, inErr := n.agent.StdinPipe()
	out, outErr := n.agent.StdoutPipe()
	require.NoError(n.t, errors.Join(inErr, outErr, n.agent.Start()))
	n.commands, n.answers = json.NewEncoder(in), bufio.NewReader(out)
}

// restartAgent kills the agent once the keeper has its one mount.
func (n *node) restartAgent() {
	n.waitHolds(n.keeper, 1)
	kill(n.agent)
	n.startAgent()
}

// waitHolds waits until a process has this many descriptors of /dev/fuse.
func (n *node) waitHolds(process *exec.Cmd, count int) {
	n.t.Helper()
	require.Eventually(n.t, func() bool {
		open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", process.Process.Pid))
		return count == len(slices.DeleteFunc(open, func(fd string) bool {
			target, _ := os.Readlink(fd)
			return target != "/dev/fuse"
		}))
	}, deadline, 10*time.Millisecond)
}

func (n *node) call(c command) answer {
	n.t.Helper()
	a := n.try(c)
	require.Empty(n.t, a.Error)
	return a
}

// try is call for a command that may fail.
func (n *node) try(c command) (a answer) {
	n.t.Helper()
	require.NoError(n.t, n.commands.Encode(c))
	line, err := n.answers.ReadBytes('\n')
	require.NoError(n.t, err)
	require.NoError(n.t, json.Unmarshal(line, &a))
	return a
}

// waitCalls waits until the agent is in this many calls of a function.
func (n *node) waitCalls(function string, count int) {
	n.t.Helper()
	require.Eventually(n.t, func() bool { return n.call(command{Function: function}).Calls == count }, deadline, 20*time.Millisecond)
}

func (n *node) locked(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
}

func (n *node) broker(w http.ResponseWriter, r *http.Request) {
	var request brokerapi.ReadFailure // the other requests' claim and key fit it too
	_ = json.NewDecoder(r.Body).Decode(&request)
	n.mu.Lock()
	defer n.mu.Unlock()
	claim := request.Claim
	it := n.items[claim.JobCache]
	var reply any = struct{}{}
	switch {
	case n.down:
		w.WriteHeader(http.StatusServiceUnavailable)
	case n.ended[claim.Pod]:
		w.WriteHeader(http.StatusConflict)
		reply = brokerapi.Error{Reason: brokerapi.ClaimEnded}
	case r.URL.Path == brokerapi.PathAssign:
		reply = brokerapi.Assignment{
			Job:      content.Job{ID: claim.Pod, Namespace: claim.Namespace},
			Revision: content.Revision{ID: string(it.Key) + n.tokens[claim.Pod], Items: []content.Item{it.Item}, Retention: time.Hour},
		}
	case r.URL.Path == brokerapi.PathAccess:
		packed, _, _ := listing.Pack(it.blobs)
		reply = brokerapi.Access{URI: it.uri, Secret: source.Secret{"token": []byte(cmp.Or(n.tokens[claim.Pod], n.tokens[claim.Namespace]))}, Listing: packed}
	case r.URL.Path == brokerapi.PathReadFailed:
		n.failures = append(n.failures, request)
	}
	_ = json.NewEncoder(w).Encode(reply)
}

// waitTold waits until a pod has been told of a failed read, and returns the message.
func (n *node) waitTold(pod string, reason fault.Reason) (message string) {
	n.t.Helper()
	require.Eventually(n.t, func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		at := slices.IndexFunc(n.failures, func(f brokerapi.ReadFailure) bool { return f.Claim.Pod == pod && f.Reason == reason })
		if at >= 0 {
			message = n.failures[at].Message
		}
		return at >= 0
	}, deadline, 10*time.Millisecond)
	return message
}

// pin makes a JobCache of one on-demand item, named data.
func (n *node) pin(jobCache, uri string) {
	n.t.Helper()
	network, err := source.NewNetwork(source.Policy{})
	require.NoError(n.t, err)
	from, err := schemes.Opener(network)(brokerapi.Access{URI: uri})
	require.NoError(n.t, err)
	defer from.Close()
	found, err := sourcetest.Resolve(context.Background(), from, func(string) bool { return true })
	require.NoError(n.t, err)
	it := item{uri: uri, blobs: found.Blobs}
	it.Item = content.Item{Name: "data", Entry: content.Entry{Key: content.KeyOf(uri, found.Version), Kind: content.File, Size: found.Blobs[0].Size, OnDemand: true}}
	n.locked(func() { n.items[jobCache] = it })
	n.origin.ResetCounts()
}

// serve pins the JobCache "table" to size seeded bytes on the origin, and returns them.
func (n *node) serve(size int) []byte {
	data := noise(1, size)
	n.pin("table", n.origin.Put("table", data))
	return data
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// publish mounts a pod's volume, and returns the item's path. The pod is "NAMESPACE.NAME", or in the namespace of its own name.
func (n *node) publish(pod, jobCache string) string {
	n.t.Helper()
	volume := n.newVolume(pod, jobCache)
	n.call(command{Publish: volume})
	return volume.Target + "/data"
}

func (n *node) newVolume(pod, jobCache string) *localize.Volume {
	n.t.Helper()
	namespace, _, _ := strings.Cut(pod, ".")
	volume := n.volume(pod)
	volume.Claim = brokerapi.Claim{Namespace: namespace, JobCache: jobCache, Pod: pod}
	require.NoError(n.t, os.MkdirAll(filepath.Dir(volume.Target), 0o755))
	n.t.Cleanup(func() { require.NoError(n.t, mount.Detach(volume.Target)) })
	return &volume
}

func (n *node) volume(pod string) localize.Volume {
	return localize.Volume{ID: pod, Target: filepath.Join(n.config.Dir, "pods", pod, "mount")}
}

func (n *node) unpublish(pod string) {
	n.t.Helper()
	n.call(command{Unpublish: new(n.volume(pod))})
}

// waitPages waits until at least this many pages are whole on the disk, and returns their files.
func (n *node) waitPages(count int) (pages []string) {
	n.t.Helper()
	require.Eventually(n.t, func() bool { return n.call(command{}).Stored >= int64(count)*mib }, deadline, 10*time.Millisecond)
	pages, _ = filepath.Glob(n.config.Dir + "/disk/*/entries/*/pages/*")
	return pages
}

// readAt reads past the kernel's cache, which also gives no read-ahead of its own.
func readAt(path string, offset int64, length int) ([]byte, error) {
	return readWith(unix.O_DIRECT, path, offset, length)
}

// readWith avoids package os, whose poller would hold up the runtime while the agent is away.
func readWith(flags int, path string, offset int64, length int) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|flags, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	data := make([]byte, length)
	n, err := unix.Pread(fd, data, offset)
	return data[:max(n, 0)], errors.Join(err, unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED))
}

func (n *node) requireRead(path string, want []byte, offset, length int) {
	n.t.Helper()
	got, err := readAt(path, int64(offset), length)
	require.NoError(n.t, err)
	require.True(n.t, slices.Equal(want[offset:offset+length], got), "wrong bytes at %d", offset)
}
