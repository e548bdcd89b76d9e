package peer_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/blob"
	"github.com/jobcache/jobcache/agent/peer"
	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/pipeline"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/test/origin"
	"github.com/jobcache/jobcache/test/swarm"
)

const (
	mib      = 1 << 20
	piece    = blob.PieceSize
	patience = 2 * time.Minute
)

// timeouts returns the defaults, each multiplied by a factor.
func timeouts(factor float64) *peer.Timeouts {
	t := peer.DefaultTimeouts()
	for _, d := range []*time.Duration{&t.Interval, &t.Busy, &t.Silent, &t.Slow, &t.Lagging, &t.Stuck, &t.StuckPerHop, &t.SlowOrigin} {
		*d = time.Duration(float64(*d) * factor)
	}
	return &t
}

// With calm timeouts no peer is ever left for being slow, however loaded the machine is.
// A test that a peer is left takes hasty ones, and a test of why takes steady ones.
var calm, hasty, steady = timeouts(60), timeouts(0.2), timeouts(0.5)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "4") // several tests mostly wait; the command line still wins
	m.Run()
}

// world is an origin and some nodes, on loopback.
type world struct {
	// callers counts the client certificates that a test has made.
	callers int
	testing.TB
	broker   *swarm.Broker
	origin   *origin.Server
	timeouts *peer.Timeouts
	nodes    int
}

func newWorld(t *testing.T, timeouts *peer.Timeouts) *world {
	t.Parallel()
	return worldIn(t, timeouts)
}

func worldIn(t testing.TB, timeouts *peer.Timeouts) *world {
	broker, err := swarm.NewBroker(1)
	require.NoError(t, err)
	server, err := origin.Start("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(server.Down)
	return &world{TB: t, broker: broker, origin: server, timeouts: timeouts}
}

func (w *world) pin(entry content.Entry, uri string, secret source.Secret) content.Entry {
	entry, err := w.broker.Pin(w.Context(), entry, uri, secret)
	require.NoError(w, err)
	w.origin.ResetCounts()
	return entry
}

func (w *world) file(data []byte) content.Entry {
	return w.pin(content.Entry{Kind: content.File}, w.origin.Put("item", data), nil)
}

func (w *world) archive(data []byte) content.Entry {
	return w.pin(content.Entry{Kind: content.Archive}, w.origin.Put("item", data), nil)
}

// fromOrigin leaves out the probes of one byte.
func (w *world) fromOrigin() int { return int(w.origin.Sent("").Bytes) &^ 1023 }

func (w *world) until(what string, holds func() bool) {
	w.Helper()
	require.Eventually(w, holds, patience, 5*time.Millisecond, what)
}

// node is an agent whose uplink can be tampered with.
type node struct {
	// accepted counts the connections to it.
	accepted atomic.Int64
	*swarm.Agent
	pipeline.Peer
	w       *world
	options swarm.Options
	die     func()
	// allowance is how many more bytes it sends before it falls silent, and pause its rest after each write.
	allowance, pause atomic.Int64

	logMu sync.Mutex
	lines strings.Builder
}

func (n *node) log(_, line string) {
	n.logMu.Lock()
	defer n.logMu.Unlock()
	n.lines.WriteString(line + "\n")
}

func (n *node) logged() string {
	n.logMu.Lock()
	defer n.logMu.Unlock()
	return n.lines.String()
}

func (w *world) node(changes ...func(*swarm.Options)) *node {
	w.nodes++
	n := &node{w: w, Peer: pipeline.Peer{Node: fmt.Sprint("n", w.nodes), Address: "127.0.0.1:0"}}
	n.options = swarm.Options{Dir: w.TempDir(), Capacity: 256 * mib, Timeouts: w.timeouts}
	n.allowance.Store(1 << 60)
	n.start(changes...)
	w.Cleanup(func() { w.Logf("%s:\n%s", n.Node, n.logged()) })
	return n
}

func (n *node) start(changes ...func(*swarm.Options)) {
	listener, err := net.Listen("tcp", n.Address)
	require.NoError(n.w, err)
	n.Address = listener.Addr().String()
	n.options.Listener, n.options.Controller = uplink{listener, n}, n.w.broker.For(n.Peer)
	for _, change := range changes {
		change(&n.options)
	}
	agent, err := swarm.Start(n.options)
	require.NoError(n.w, err)
	n.Agent, n.die = agent, sync.OnceFunc(func() { require.NoError(n.w, agent.Close()) })
	n.w.Cleanup(n.die)
	n.w.broker.SetAway(n.Node, false)
}

// stop is a death that the controller knows of.
func (n *node) stop() {
	n.w.broker.SetAway(n.Node, true)
	n.die()
}

// restart makes the node forget all but its disk.
func (n *node) restart(entry content.Entry) {
	n.stop()
	n.start()
	n.get(entry)
}

type uplink struct {
	net.Listener
	node *node
}

func (u uplink) Accept() (net.Conn, error) {
	conn, err := u.Listener.Accept()
	u.node.accepted.Add(1)
	return &tampered{Conn: conn, node: u.node}, err
}

type tampered struct {
	net.Conn
	node *node
}

// Write pauses before each TLS record.
func (c *tampered) Write(p []byte) (int, error) {
	for record := range slices.Chunk(p, 16<<10) {
		time.Sleep(time.Duration(c.node.pause.Load()))
		if c.node.allowance.Add(-int64(len(record))) < 0 {
			continue
		}
		if _, err := c.Conn.Write(record); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// fetching is a Get under way.
type fetching struct {
	w    *world
	done chan struct{}
	path string
	err  error
}

func (n *node) begin(entry content.Entry) *fetching {
	ctx, cancel := context.WithTimeout(log.IntoContext(n.w.Context(), funcr.New(n.log, funcr.Options{})), patience)
	f, agent := &fetching{w: n.w, done: make(chan struct{})}, n.Agent
	go func() {
		defer close(f.done)
		defer cancel()
		f.path, f.err = agent.Get(ctx, entry)
	}()
	return f
}

// join begins, and waits until the node has its place in line.
func (n *node) join(entry content.Entry) *fetching {
	before := len(n.w.broker.Members(entry.Key))
	f := n.begin(entry)
	n.w.until("the node to join", func() bool { return len(n.w.broker.Members(entry.Key)) > before })
	return f
}

func (f *fetching) wait() string {
	f.w.Helper()
	require.NoError(f.w, f.failure())
	return f.path
}

func (f *fetching) failure() error {
	<-f.done
	return f.err
}

func (n *node) get(entry content.Entry) string {
	n.w.Helper()
	return n.begin(entry).wait()
}

// bytes reads a counter, such as "sent_peer" or "read_external peer".
func (n *node) bytes(series string) int {
	name, label, _ := strings.Cut(series, " ")
	families, err := n.Metrics.Gather()
	require.NoError(n.w, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			labels := metric.GetLabel()
			if family.GetName() == "jobcache_"+name+"_bytes_total" && (label == "" || labels[len(labels)-1].GetValue() == label) {
				return int(metric.GetCounter().GetValue())
			}
		}
	}
	n.w.Fatalf("there is no series %q", series)
	return 0
}

func (n *node) fromPeers() int { return n.bytes("read_external peer") }

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

type files = map[string][]byte

func (w *world) tar(members files, order ...string) []byte {
	var out bytes.Buffer
	packer := tar.NewWriter(&out)
	for _, name := range order {
		require.NoError(w, packer.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(members[name]))}))
		_, err := packer.Write(members[name])
		require.NoError(w, err)
	}
	require.NoError(w, packer.Close())
	return out.Bytes()
}

func (w *world) requireFile(path string, want []byte) {
	w.Helper()
	got, err := os.ReadFile(path)
	require.NoError(w, err)
	require.True(w, bytes.Equal(want, got), "%s has other bytes", path)
}

func (w *world) requireTree(top string, want files) {
	w.Helper()
	count := 0
	require.NoError(w, filepath.WalkDir(top, func(path string, item fs.DirEntry, err error) error {
		if err == nil && !item.IsDir() {
			count++
			w.requireFile(path, want[path[len(top)+1:]])
		}
		return err
	}))
	require.Equal(w, len(want), count)
}

// overwrite changes a stored file in place.
func (w *world) overwrite(path string, change func(data []byte) []byte) {
	data, err := os.ReadFile(path)
	require.NoError(w, err)
	require.NoError(w, os.Chmod(path, 0o600))
	require.NoError(w, os.WriteFile(path, change(data), 0o600))
}

func flip(at int) func([]byte) []byte {
	return func(data []byte) []byte {
		data[at] ^= 0xff
		return data
	}
}

func sha256Of(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }
