//go:build bench

package swarm

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/internal/brokerapi"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/origin"
)

const (
	nodes    = 8
	fileSize = 256 << 20
	shape    = "root tbf rate 100mbit burst 128kb latency 20ms"
	peerPort = ":7443"
	// isolatedVariable tells the test binary that it has a network namespace of its own, and agentDirVariable makes it an agent.
	isolatedVariable = "SWARM_ISOLATED"
	agentDirVariable = "SWARM_AGENT_DIR"
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	var err error
	switch dir := os.Getenv(agentDirVariable); {
	case dir != "":
		err = runAgent(dir)
	case os.Getenv(isolatedVariable) == "" && os.Geteuid() == 0:
		again := isolated(isolatedVariable+"=yes", os.Args[1:]...)
		again.Stdout = os.Stdout
		err = again.Run()
	default:
		m.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// isolated returns this program, to be run in a new network namespace.
func isolated(variable string, args ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), variable), os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET, Pdeathsig: unix.SIGKILL}
	return cmd
}

// order is what an agent's process is to fetch.
type order struct {
	Entry content.Entry
	Peers bool
}

// runAgent reads an order, prints where the entry is, and serves on until its input ends.
func runAgent(dir string) (err error) {
	var todo order
	if err := json.NewDecoder(os.Stdin).Decode(&todo); err != nil {
		return err
	}
	dial := func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", filepath.Join(dir, "broker"))
	}
	options := Options{Controller: remote{&http.Client{Transport: &http.Transport{DialContext: dial}}}, Dir: dir, Capacity: 2 * fileSize}
	if todo.Peers {
		if options.Listener, err = net.Listen("tcp", peerPort); err != nil {
			return err
		}
	}
	agent, err := Start(options)
	if err != nil {
		return err
	}
	defer agent.Close()
	path, err := agent.Get(context.Background(), todo.Entry)
	if err != nil {
		return err
	}
	fmt.Println(path)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// remote is a Controller in another process.
type remote struct{ *http.Client }

func call[Out any](r remote, name string, in any) (out Out, err error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	response, err := r.Post("http://broker/"+name, "application/json", bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	defer response.Body.Close()
	return out, json.NewDecoder(response.Body).Decode(&out)
}

func (r remote) Access(_ context.Context, in brokerapi.AccessRequest) (brokerapi.Access, error) {
	return call[brokerapi.Access](r, "access", in)
}

func (r remote) Listing(ctx context.Context, in brokerapi.AccessRequest) (io.ReadCloser, error) {
	access, err := r.Access(ctx, in)
	return io.NopCloser(bytes.NewReader(access.Listing)), err
}

func (r remote) Identity(_ context.Context, in brokerapi.IdentityRequest) (brokerapi.Identity, error) {
	return call[brokerapi.Identity](r, "identity", in)
}

func (r remote) Peers(_ context.Context, in brokerapi.PeersRequest) (brokerapi.Peers, error) {
	return call[brokerapi.Peers](r, "peers", in)
}

func (r remote) Report(_ context.Context, in Status) (struct{}, error) {
	return call[struct{}](r, "report", in)
}

func answer[In, Out any](b *testing.B, calls *http.ServeMux, name string, call func(context.Context, In) (Out, error)) {
	calls.HandleFunc("/"+name, func(w http.ResponseWriter, r *http.Request) {
		var in In
		var out Out
		err := json.NewDecoder(r.Body).Decode(&in)
		if err == nil {
			out, err = call(r.Context(), in)
		}
		if err != nil {
			b.Error(err)
		}
		_ = json.NewEncoder(w).Encode(out) // The agent reports a failure.
	})
}

// lan is a switch in the benchmark's network namespace, with an origin plugged in.
type lan struct {
	*testing.B
	origin *origin.Server
	data   []byte
	ports  int
}

func newLAN(b *testing.B) *lan {
	need.Root(b)
	need.Program(b, "tc")
	l := &lan{B: b, data: make([]byte, fileSize)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(l.data)
	shell(l, "ip link set lo up; ip link add switch up type bridge; ip link set switch arp off")
	var err error
	l.origin, err = origin.Start(l.plug(os.Getpid()) + ":0")
	require.NoError(b, err)
	b.Cleanup(l.origin.Down)
	return l
}

func shell(t testing.TB, script string) {
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// plug gives a process's namespace a link to the switch, shaped in both directions, and returns its address.
func (l *lan) plug(pid int) string {
	l.ports++
	address := fmt.Sprintf("192.0.2.%d", l.ports)
	shell(l, strings.NewReplacer("PORT", fmt.Sprint("port", l.ports), "PID", strconv.Itoa(pid), "ADDRESS", address, "SHAPE", shape).Replace(`
		ip link add PORT up master switch type veth peer name eth0 netns PID
		tc qdisc add dev PORT SHAPE
		nsenter --net=/proc/PID/ns/net sh -ec 'ip address add ADDRESS/24 dev eth0; ip link set eth0 up; tc qdisc add dev eth0 SHAPE'`))
	return address
}

// process is an agent in a network namespace of its own.
type process struct {
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func (l *lan) start(broker *Broker) process {
	dir := l.TempDir()
	p := process{cmd: isolated(agentDirVariable + "=" + dir)}
	out, err := p.cmd.StdoutPipe()
	require.NoError(l, err)
	p.out = bufio.NewReader(out)
	p.in, err = p.cmd.StdinPipe()
	require.NoError(l, err)
	require.NoError(l, p.cmd.Start())

	address := l.plug(p.cmd.Process.Pid)
	controller, calls := broker.For(pipeline.Peer{Node: address, Address: address + peerPort}), http.NewServeMux()
	answer(l.B, calls, "access", controller.Access)
	answer(l.B, calls, "identity", controller.Identity)
	answer(l.B, calls, "peers", controller.Peers)
	answer(l.B, calls, "report", controller.Report)
	listener, err := net.Listen("unix", filepath.Join(dir, "broker"))
	require.NoError(l, err)
	l.Cleanup(func() { _ = listener.Close() })
	go func() { _ = http.Serve(listener, calls) }()
	return p
}

// run has so many cold nodes fetch the file at once. It returns when the last had it, and how many copies the origin sent.
func (l *lan) run(count int, peers bool) (took time.Duration, copies float64) {
	broker, err := NewBroker(0)
	require.NoError(l, err)
	entry, err := broker.Pin(l.Context(), content.Entry{Kind: content.File}, l.origin.Put("model", l.data), nil)
	require.NoError(l, err)
	var all []process
	for range count {
		all = append(all, l.start(broker))
	}
	l.origin.ResetCounts()
	began := time.Now()
	for _, p := range all {
		require.NoError(l, json.NewEncoder(p.in).Encode(order{Entry: entry, Peers: peers}))
	}
	paths := make([]string, count)
	for i, p := range all {
		paths[i], err = p.out.ReadString('\n')
		require.NoError(l, err)
	}
	took, copies = time.Since(began), float64(l.origin.Sent("model").Bytes)/fileSize

	var memory int64
	for i, p := range all {
		got, err := os.ReadFile(strings.TrimSpace(paths[i]))
		require.NoError(l, err)
		require.Equal(l, sha256.Sum256(l.data), sha256.Sum256(got))
		memory = max(memory, l.peakMemory(p.cmd.Process.Pid))
		require.NoError(l, p.in.Close())
		require.NoError(l, p.cmd.Wait())
		require.NoError(l, os.Remove(strings.TrimSpace(paths[i])))
	}
	fmt.Printf("%d nodes, peers %-5v  last done in %5.1f s  origin sent %.2f copies  peak memory of an agent %d MiB\n", count, peers, took.Seconds(), copies, memory>>10)
	return took, copies
}

// peakMemory is in KiB.
func (l *lan) peakMemory(pid int) (peak int64) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(l, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	require.NoError(l, err)
	return peak
}

// BenchmarkPeersShaped has every link shaped to 100 Mbit/s.
func BenchmarkPeersShaped(b *testing.B) {
	l := newLAN(b)
	alone, _ := l.run(1, false)
	l.run(1, true)
	for _, peers := range []bool{true, false} {
		b.Run(map[bool]string{true: "on", false: "off"}[peers], func(b *testing.B) {
			l.B = b
			together, copies := l.run(nodes, peers)
			b.ReportMetric(together.Seconds()/alone.Seconds(), "x-one-node")
			b.ReportMetric(copies, "origin-copies")
		})
	}
}

func (remote) Damaged(context.Context, brokerapi.Damage) error { return errors.ErrUnsupported }
